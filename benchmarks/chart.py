"""Draws the README's chart from the results that `benchmarks.speed --out` saved."""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib as mpl
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from benchmarks.cases import US

ROWS = {
    "headline: PPO, CartPole-v1, defaults": "PPO, CartPole",
    "headline: PPO, HalfCheetah-v5, defaults": "PPO, HalfCheetah",
    "small: A2C, CartPole-v1, defaults": "A2C, CartPole",
    "small: TRPO, CartPole-v1, defaults": "TRPO, CartPole",
    "masks: MaskablePPO, masked, defaults": "MaskablePPO",
    "recurrent: RecurrentPPO, cartpole_without_velocities, defaults": "RecurrentPPO",
    "many: PPO, CartPole-v1, 64 envs": "PPO, 64 CartPoles",
    "large: PPO, pixels, NatureCNN": "PPO, NatureCNN",
}
# The background is clear, so every colour is a mid-tone that shows on both white and near-black.
_INK = "#737d89"
_BARS = {
    US: (US, "#2f81f7"),
    "SBX": ("SBX", "#d4890b"),
    "SB3": ("SB3 or sb3-contrib", "#8b949e"),
}


def chart(results: dict[str, Any]) -> Figure:
    """Bars are relative to SB3, since the rows' speeds are orders of magnitude apart."""
    figure = Figure(figsize=(8, 5.6), layout="constrained")
    axes = figure.subplots()
    top, centres = 0.0, []
    for name in ROWS:
        speeds = results[name]["per_second"]
        libraries = [library for library in _BARS if library in speeds]
        for place, library in enumerate(libraries):
            ratio, colour = speeds[library] / speeds["SB3"], _BARS[library][1]
            bar = axes.barh(top + place, ratio, height=0.86, color=colour)
            text, ink, weight = f"{speeds[library]:,.0f}", _INK, "normal"
            if library == US:
                text, ink, weight = f"{text}  ({ratio:.1f}x)", colour, "bold"
            axes.bar_label(bar, [text], padding=4, fontsize=9.5, color=ink, weight=weight)
        centres.append(top + (len(libraries) - 1) / 2)
        top += len(libraries) + 0.9

    axes.set_yticks(centres, list(ROWS.values()), color=_INK, fontsize=11)
    axes.set(xticks=[], ylim=(top - 1.2, -0.8))
    axes.margins(x=0.25)
    axes.tick_params(length=0, pad=8)
    axes.spines[:].set_visible(False)
    title = "Training steps per second on one CPU core, with bars relative to SB3"
    figure.suptitle(title, color=_INK, fontsize=12, weight="bold")
    keys = [Patch(label=label, color=colour) for label, colour in _BARS.values()]
    figure.legend(handles=keys, loc="outside lower center", ncols=3, frameon=False, labelcolor=_INK)
    return figure


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("image", type=Path, help="such as docs/speed.svg")
    given = parser.parse_args(arguments)
    results = json.loads(given.results.read_text())
    if missing := [x for x in ROWS if "SB3" not in results.get(x, {}).get("per_second", {})]:
        parser.error(f"{given.results} lacks these rows, or SB3's side of them: {missing}")
    with mpl.rc_context({"svg.hashsalt": US}):  # the same results give the same file
        chart(results).savefig(given.image, transparent=True, metadata={"Date": None})


if __name__ == "__main__":
    main()
