"""How often the final model of a small task's preset solves that task."""

from pathlib import Path

import numpy as np

from benchmarks.presets.jobs import held_out_seeds
from benchmarks.presets.scores import curves_of, preset_runs
from benchmarks.timing import header, row
from pg_plugins.tuning.verdict import Dependability

SOLVED_AT = {
    "CartPole-v1": 475,
    "Acrobot-v1": -100,
    "Pendulum-v1": -200,
    "LunarLander-v3": 200,
    "LunarLanderContinuous-v3": 200,
}


def dependable(
    pattern: str, out: Path, workers: int, seeds: int | None, steps: int | None, episodes: int
) -> None:
    """Count the seeds whose final model solves its task: of 20, or 40 for PPO on CartPole."""
    header("Preset", "Steps", "Solved", "Worst seed", "Median", "First seed")
    for name, run in preset_runs(pattern, steps):
        if run["env"] not in SOLVED_AT:
            continue
        fresh = held_out_seeds(run, seeds or (40 if name == "ppo-cartpole" else 20))
        curves = curves_of(run, fresh, out, workers, evaluations=1, episodes=episodes)
        ends = Dependability.from_curves(curves, SOLVED_AT[run["env"]])
        median = np.median([curve[-1] if curve else -np.inf for curve in curves])
        worst, solved = ends.texts(len(fresh))
        row([name, f"{run['steps']:,}", solved, worst, f"{median:.5g}", fresh[0]])
