"""The report's figures."""

import math
import warnings

import numpy as np
import optuna
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, NullFormatter
from optuna.importance import PedAnovaImportanceEvaluator, get_param_importances
from optuna.trial import FrozenTrial, TrialState

from pg_plugins.tuning.finals import Curves
from pg_plugins.tuning.plan import StudyPlan
from pg_plugins.tuning.verdict import interquartile_mean

_BLUE, _ORANGE, _GREY = "#2166ac", "#d95f02", "#a0a0a0"


def held_out_curves(curves: dict[str, Curves], plan: StudyPlan) -> Figure:
    figure, [axes] = _figure()
    x = np.linspace(0, plan.seconds or plan.settings.steps, plan.evaluations + 1)[1:]
    for (name, runs), colour in zip(curves.items(), (_BLUE, _ORANGE), strict=True):
        if finished := [curve for curve in runs if curve]:
            returns = np.transpose(finished)
            axes.plot(x, returns, color=colour, alpha=0.25, linewidth=0.8)
            axes.plot(x, interquartile_mean(returns), "o-", color=colour, linewidth=2.5, label=name)
    axes.set(xlabel="Seconds of training" if plan.seconds else "Environment steps", ylabel="Return")
    axes.set_xlim(left=0)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.legend(frameon=False)
    return figure


def history(trials: list[FrozenTrial]) -> Figure:
    figure, [axes] = _figure()
    _scatter(axes, trials, [trial.number for trial in trials])
    complete = [trial for trial in trials if trial.state == TrialState.COMPLETE]
    best = np.maximum.accumulate([trial.values[0] for trial in complete])
    axes.step([t.number for t in complete], best, where="post", color=_ORANGE, label="best so far")
    axes.set(xlabel="Trial", ylabel="Score")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(frameon=False, loc="outside upper center", ncols=3)
    return figure


def trial_curves(trials: list[FrozenTrial], winner: int) -> Figure:
    figure, [axes] = _figure()
    for trial in sorted(trials, key=lambda trial: trial.number == winner):
        colour = _BLUE if trial.state == TrialState.COMPLETE else _GREY
        points = np.reshape(sorted(trial.intermediate_values.items()), (-1, 2)).T
        if trial.number == winner:
            axes.plot(*points, "o-", color=_ORANGE, linewidth=2.5)
        else:
            axes.plot(*points, ".-", color=colour, alpha=0.45, linewidth=1)
    axes.set(xlabel="Evaluation, one seed after another", ylabel="Mean score of the seeds so far")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return figure


def importances(study: optuna.Study) -> Figure | None:
    """None if the trials are too few or too alike to tell."""
    complete = study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])
    if len({trial.value for trial in complete}) < 3:
        return None
    with warnings.catch_warnings(action="ignore"):
        shares = get_param_importances(study, evaluator=PedAnovaImportanceEvaluator())
    figure, [axes] = _figure(height=0.8 + 0.25 * len(shares))
    axes.barh(range(len(shares)), list(shares.values()), color=_BLUE)
    axes.set_yticks(range(len(shares)), list(shares), parse_math=False)
    axes.set(xlabel="Share of importance")
    axes.invert_yaxis()
    return figure


def slices(trials: list[FrozenTrial]) -> Figure:
    distributions = sorted(trials[0].distributions.items())
    count = max(len(distributions), 1)
    figure, panels = _figure(count, height=2 * math.ceil(count / 3))
    for axes, (name, given) in zip(panels, distributions, strict=False):
        _scatter(axes, trials, [given.to_internal_repr(trial.params[name]) for trial in trials])
        axes.set_xlabel(name, parse_math=False)
        if choices := getattr(given, "choices", None):
            axes.set_xticks(range(len(choices)), [f"{c!s:.20}" for c in choices], parse_math=False)
            axes.set_xlim(-0.5, len(choices) - 0.5)
        elif getattr(given, "log", False):
            axes.set_xscale("log")
            axes.xaxis.set_minor_formatter(NullFormatter())
        else:
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=vars(given)["step"] == 1))
    return figure


def _scatter(axes: Axes, trials: list[FrozenTrial], x: list[float]) -> None:
    styles = {TrialState.PRUNED: ("x", _GREY), TrialState.COMPLETE: ("o", _BLUE)}
    for state, (marker, colour) in styles.items():
        points = [(at, t.value) for at, t in zip(x, trials, strict=True) if t.state == state]
        xs, ys = np.array(points, dtype=float).reshape(-1, 2).T
        axes.plot(xs, ys, marker, color=colour, markersize=4, label=state.name.lower())


def _figure(panels: int = 1, height: float = 3.4) -> tuple[Figure, list[Axes]]:
    figure, columns = Figure(figsize=(8.5, height), layout="constrained"), min(panels, 3)
    rows = math.ceil(panels / columns)
    all_axes = [figure.add_subplot(rows, columns, i + 1) for i in range(panels)]
    for axes in all_axes:
        axes.grid(alpha=0.25)
        axes.set_axisbelow(True)
        axes.spines[["top", "right"]].set_visible(False)
    return figure, all_axes
