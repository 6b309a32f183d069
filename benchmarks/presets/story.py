"""One picture of the policy-gradient family, from REINFORCE to PPO, on one task."""

import re
from pathlib import Path

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from benchmarks.presets.jobs import held_out_seeds
from benchmarks.presets.scores import curves_of, settings_from

STEPS = 100_000
_REINFORCE = {"algo": "reinforce", "normalize_advantage": False}  # Centring is a baseline too.
METHODS = {
    "REINFORCE": _REINFORCE | {"baseline": None},
    "REINFORCE with a baseline": _REINFORCE | {"baseline": "value"},
    "Actor-critic": {"algo": "actorcritic"},
    "Actor-critic with GAE": {"algo": "actorcritic", "gae_lambda": 0.95},
    "TRPO": {"algo": "trpo"},
    "PPO": {"algo": "ppo"},
}
_INK, _LINE = "#737d89", "#2f81f7"  # Mid-tones, which show on both white and near-black.


def picture(curves: dict[str, np.ndarray], steps: int, title: str) -> Figure:
    """A panel for each method's `[seeds, points]` returns, with the others' means behind it."""
    figure = Figure(figsize=(9, 5.2), layout="constrained")
    panels = figure.subplots(2, 3, sharex=True, sharey=True, gridspec_kw={"wspace": 0.08}).ravel()
    for axes, (name, returns) in zip(panels, curves.items(), strict=False):
        x = np.linspace(0, steps, returns.shape[1] + 1)[1:]
        for other in curves.values():
            axes.plot(x, other.mean(0), color=_INK, alpha=0.35, linewidth=0.8)
        band = np.quantile(returns, [0.25, 0.75], axis=0)
        axes.fill_between(x, *band, color=_LINE, alpha=0.25, linewidth=0)
        axes.plot(x, returns.mean(0), color=_LINE, linewidth=2)
        axes.set_title(name, color=_INK, fontsize=11)
        axes.set_xlim(0, steps)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.tick_params(colors=_INK)
        axes.spines[:].set_color(_INK)
        axes.spines[["top", "right"]].set_visible(False)
    for axes in panels[len(curves) :]:
        axes.remove()
    figure.suptitle(title, color=_INK, fontsize=12, weight="bold")
    figure.supxlabel("Environment steps. Grey lines are the other methods", color=_INK, fontsize=10)
    figure.supylabel("Return of deterministic episodes", color=_INK, fontsize=10)
    return figure


def story(
    pattern: str,
    out: Path,
    workers: int,
    seeds: int,
    steps: int | None,
    source: str,
    env: str,
    image: Path,
    **scoring: int,
) -> None:
    """Draw REINFORCE, a baseline, actor-critic, GAE, TRPO and PPO on the same task."""
    steps, curves = steps or STEPS, {}
    for name, method in METHODS.items():
        if re.search(pattern, name, re.IGNORECASE):
            run = settings_from(source, method | {"env": env, "steps": steps})
            found = curves_of(run, held_out_seeds(run, seeds), out, workers, **scoring)
            if None in found:
                raise ValueError(f"{name} diverged on {found.count(None)} of {seeds} seeds")
            curves[name] = np.array(found)
            print(f"{name}: final returns", ", ".join(f"{x:.0f}" for x in curves[name][:, -1]))
    title = f"{env}, {source}: the mean and the middle half of {seeds} seeds"
    with mpl.rc_context({"svg.hashsalt": env}):  # The same results give the same file.
        picture(curves, steps, title).savefig(image, transparent=True, metadata={"Date": None})
