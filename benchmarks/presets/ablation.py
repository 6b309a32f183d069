"""What an option gains, with a preset's other settings held fixed."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.presets.jobs import held_out_seeds
from benchmarks.presets.scores import curves_of, settings_from
from benchmarks.timing import header, row
from pg_plugins.tuning.verdict import Verdict

ROWS = (
    ("recompute_advantages", "off", "ppo", "CartPole-v1"),
    ("recompute_advantages", "off", "ppo", "Pendulum-v1"),
    ("normalize_rewards", "off", "ppo", "Pendulum-v1"),
    ("target_kl", "its start", "npg", "Pendulum-v1"),
    ("target_kl", "its mean", "npg", "Pendulum-v1"),
)


def on_and_off(value: Any, other: str) -> tuple[Any, Any]:
    """A switch's two states, or a schedule and the constant that `other` names."""
    if other == "off":
        return True, False
    return value, value["start"] if other == "its start" else (value["start"] + value["end"]) / 2


def ablation(
    pattern: str, out: Path, workers: int, seeds: int, steps: int | None, **scoring: int
) -> None:
    """Score presets with an option on and off: along the learning curve, and at its end."""
    header("Option", "Preset", "Curve: with", "Without", "Gain", "Final: with", "Without", "Gain")
    for option, other, algo, env in ROWS:
        if not re.search(pattern, f"{option} {algo} {env}", re.IGNORECASE):
            continue
        run = settings_from(
            "preset", {"algo": algo, "env": env} | ({"steps": steps} if steps else {})
        )
        sides = [
            curves_of(run | {option: value}, held_out_seeds(run, seeds), out, workers, **scoring)
            for value in on_and_off(run.get(option), other)
        ]
        curves, cells = np.array(sides), []
        for scores in (curves.mean(-1), curves[..., -1]):
            verdict = Verdict.from_scores(*scores)
            cells += [verdict.tuned, verdict.defaults, verdict.gain]
        row([f"`{option}`, or {other}", f"{algo}, {env}", *cells])
