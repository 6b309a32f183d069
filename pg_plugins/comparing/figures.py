"""The figures of a comparison. A group has the same colour in each."""

import math
from dataclasses import astuple
from textwrap import fill
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from pg_plugins.comparing.groups import Group
from pg_plugins.comparing.runs import TRAINING
from pg_plugins.reports.plots import BLUE, ORANGE, label_progress, new_figure
from pg_plugins.reports.statistics import typical_score

_COLOURS = (BLUE, ORANGE, "#1b9e77", "#c51b7d", "#e6ab02", "#7570b3", "#56b4e9", "#444444")
_DASHES = ("-", "--", ":", "-.")
_POINTS = 100
_NAME_WIDTH = 44  # characters


def scores(groups: list[Group]) -> Figure:
    """Each group's interquartile mean and its interval, above a dot for each seed."""
    scored = [group for group in groups if group.scores]
    names, row_height = _labels(scored)
    figure, [axes] = new_figure(height=0.7 + (0.18 + row_height) * len(scored))
    for row, group in enumerate(scored):
        value, low, high = astuple(typical_score(group.scores))
        colour = _style(row)["color"]
        axes.hlines(row, low, high, colour, linewidth=12, alpha=0.35)
        axes.plot(value, row, "|", color=colour, markersize=16, markeredgewidth=2.5)
        axes.plot(group.scores, [row] * len(group.scores), "o", color=colour, markersize=3.5)
    axes.set_yticks(range(len(scored)), names, parse_math=False)
    axes.set(xlabel="Return", ylim=(len(scored) - 0.5, -0.5))
    return figure


def learning_curves(groups: list[Group], kind: str) -> Figure | None:
    """Against steps and against time. None if no run has a curve of this kind."""
    columns = 3 if max(len(group.name) for group in groups) < 26 else 2
    names, row_height = _labels(groups)
    figure, panels = new_figure(2, height=3.2 + row_height * math.ceil(len(groups) / columns))
    panels[1].sharey(panels[0])
    legend = {}
    for index, group in enumerate(groups):
        for column, axes in enumerate(panels):
            if (band := band_of(group, kind, column)) is not None:
                x, middle, low, high = band
                style = _style(index)
                axes.plot(x, middle, linewidth=1.8, marker="o" if len(x) == 1 else "", **style)
                axes.fill_between(x, low, high, color=style["color"], alpha=0.18, linewidth=0)
                legend[names[index]] = Line2D([], [], **style)
    if not legend:
        return None
    for column, axes in enumerate(panels):
        label_progress(axes, in_seconds=column == 1)
    panels[0].set_ylabel(f"Return in {kind}")
    box = figure.legend(
        legend.values(), legend, loc="outside upper center", ncols=columns, frameon=False
    )
    for text in box.get_texts():
        text.set_parse_math(False)
    return figure


def band_of(group: Group, kind: str, column: int) -> np.ndarray | None:
    """Steps (column 0) or seconds (1), with the interquartile mean there and its interval.

    Every seed counts at every point, or the curve would jump wherever one began or ended. Seeds
    differ in pace, so one that has finished keeps its last return. Its first return in training
    is the untrained policy's, and stands for the time before too. Unfinished runs count only if
    no run has a score, and only as far as all of them go.
    """
    scored = [run for run in group.runs if run.is_scored]
    curves = [_points(run.curves[kind], column) for run in scored or group.runs]
    if not (curves := [(x, y) for x, y in curves if len(x)]):
        return None
    start = (min if kind == TRAINING else max)(x[0] for x, _ in curves)
    end = (max if scored else min)(x[-1] for x, _ in curves)
    grid = np.linspace(start, end, _POINTS) if start < end else np.array([start])
    returns = np.transpose([np.interp(grid, x, y) for x, y in curves])
    return np.array([grid, *zip(*(astuple(typical_score(at)) for at in returns), strict=True)])


def _points(curve: np.ndarray, column: int) -> tuple[np.ndarray, np.ndarray]:
    x, y = curve[np.isfinite(curve[:, column])].T[[column, 2]]
    if (x % 1 == 0).all():  # A log that counts whole seconds has its rows spread over each.
        first, end = (np.searchsorted(x, x, side) for side in ("left", "right"))
        x = x + (np.arange(len(x)) - first) / np.maximum(end - first, 1)
    return x, y


def _labels(groups: list[Group]) -> tuple[list[str], float]:
    """The names, broken into lines, and the height of the tallest in inches."""
    names = [fill(group.name, _NAME_WIDTH) for group in groups]
    return names, 0.22 + 0.17 * max(name.count("\n") for name in names)


def _style(index: int) -> dict[str, Any]:
    turn, colour = divmod(index, len(_COLOURS))
    return {"color": _COLOURS[colour], "linestyle": _DASHES[turn % len(_DASHES)]}
