"""The picture of a learning curve."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from pg_plugins.sb3.checkpoints.files import writing


def draw_curve(
    path: Path, returns: dict[int, float], evaluations: dict[int, float], title: str
) -> None:
    figure = Figure(figsize=(7, 4), dpi=150, layout="constrained")
    axes = figure.subplots()
    marker = "o" if len(returns) < 30 else ""
    axes.plot(
        list(returns), list(returns.values()), marker=marker, label="Recent training episodes"
    )
    if evaluations:
        axes.plot(list(evaluations), list(evaluations.values()), ".--", label="Evaluations")
    axes.legend(frameon=False)
    if not returns:
        axes.text(0.5, 0.5, "No episode has ended", ha="center", transform=axes.transAxes)
    axes.set_title(title, parse_math=False)
    axes.set(xlabel="Environment steps", ylabel="Mean return")
    axes.set_xlim(left=0)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    with writing(path) as file:
        figure.savefig(file, format="png")
