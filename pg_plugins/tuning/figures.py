"""The report's figures."""

import math
import warnings

import numpy as np
import optuna
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullFormatter
from optuna.importance import PedAnovaImportanceEvaluator, get_param_importances
from optuna.trial import FrozenTrial, TrialState

from pg_plugins.reports.plots import BLUE, GREY, ORANGE, label_progress, new_figure
from pg_plugins.reports.statistics import interquartile_mean
from pg_plugins.tuning.plan import StudyPlan
from pg_plugins.tuning.verdict import Curves


def held_out_curves(curves: dict[str, Curves], plan: StudyPlan) -> Figure:
    figure, [axes] = new_figure()
    x = np.linspace(0, plan.seconds or plan.settings.steps, plan.evaluations + 1)[1:]
    for (name, runs), colour in zip(curves.items(), (BLUE, ORANGE), strict=True):
        if finished := [curve for curve in runs if curve]:
            returns = np.transpose(finished)
            axes.plot(x, returns, color=colour, alpha=0.25, linewidth=0.8)
            axes.plot(x, interquartile_mean(returns), "o-", color=colour, linewidth=2.5, label=name)
    axes.set_ylabel(plan.metric or "Return", parse_math=False)
    label_progress(axes, in_seconds=bool(plan.seconds))
    axes.legend(frameon=False)
    return figure


def history(trials: list[FrozenTrial]) -> Figure:
    figure, [axes] = new_figure()
    _scatter(axes, trials, [trial.number for trial in trials])
    complete = [trial for trial in trials if trial.state == TrialState.COMPLETE]
    best = np.maximum.accumulate([trial.values[0] for trial in complete])
    axes.step([t.number for t in complete], best, where="post", color=ORANGE, label="best so far")
    axes.set(xlabel="Trial", ylabel="Score")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(frameon=False, loc="outside upper center", ncols=3)
    return figure


def trial_curves(trials: list[FrozenTrial], winner: int) -> Figure:
    figure, [axes] = new_figure()
    for trial in sorted(trials, key=lambda trial: trial.number == winner):
        colour = BLUE if trial.state == TrialState.COMPLETE else GREY
        points = np.reshape(sorted(trial.intermediate_values.items()), (-1, 2)).T
        if trial.number == winner:
            axes.plot(*points, "o-", color=ORANGE, linewidth=2.5)
        else:
            axes.plot(*points, ".-", color=colour, alpha=0.45, linewidth=1)
    axes.set(xlabel="Report, one seed after another", ylabel="Score of the seeds so far")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return figure


def importances(study: optuna.Study) -> Figure | None:
    """None if the trials are too few or too alike to tell."""
    complete = study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])
    if len({trial.value for trial in complete}) < 3:
        return None
    with warnings.catch_warnings(action="ignore"):
        shares = get_param_importances(study, evaluator=PedAnovaImportanceEvaluator())
    figure, [axes] = new_figure(height=0.8 + 0.25 * len(shares))
    axes.barh(range(len(shares)), list(shares.values()), color=BLUE)
    axes.set_yticks(range(len(shares)), list(shares), parse_math=False)
    axes.set(xlabel="Share of importance")
    axes.invert_yaxis()
    return figure


def slices(trials: list[FrozenTrial]) -> Figure:
    distributions = sorted(trials[0].distributions.items())
    count = max(len(distributions), 1)
    figure, panels = new_figure(count, height=2 * math.ceil(count / 3))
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
    styles = {TrialState.PRUNED: ("x", GREY), TrialState.COMPLETE: ("o", BLUE)}
    for state, (marker, colour) in styles.items():
        points = [(at, t.value) for at, t in zip(x, trials, strict=True) if t.state == state]
        xs, ys = np.array(points, dtype=float).reshape(-1, 2).T
        axes.plot(xs, ys, marker, color=colour, markersize=4, label=state.name.lower())
