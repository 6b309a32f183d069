"""How every figure of a report looks."""

import math

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

BLUE, ORANGE, GREY = "#2166ac", "#d95f02", "#a0a0a0"


def new_figure(panels: int = 1, height: float = 3.4) -> tuple[Figure, list[Axes]]:
    """A figure as wide as the page, with up to three panels in a row."""
    figure, columns = Figure(figsize=(8.5, height), layout="constrained"), min(panels, 3)
    rows = math.ceil(panels / columns)
    all_axes = [figure.add_subplot(rows, columns, i + 1) for i in range(panels)]
    for axes in all_axes:
        axes.grid(alpha=0.25)
        axes.set_axisbelow(True)
        axes.spines[["top", "right"]].set_visible(False)
    return figure, all_axes


def label_progress(axes: Axes, in_seconds: bool) -> None:
    """Give a learning curve its horizontal axis, once it has been drawn."""
    axes.set_xlabel("Seconds of training" if in_seconds else "Environment steps")
    axes.set_xlim(left=0)
    if not in_seconds:
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
