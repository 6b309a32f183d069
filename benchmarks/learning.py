"""Learning curves at the default settings: PPO beside SB3's, and every algorithm on CartPole."""

import argparse
import json
import os
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.contenders import algorithm
from benchmarks.timing import header, row
from pg_plugins.runs.envs import make_envs
from pg_plugins.runs.evaluation import play
from pg_plugins.runs.settings import Settings
from pg_plugins.runs.workers import Workers

POINTS = 4
PARITY = {"Acrobot-v1": 49_152, "Hopper-v5": 98_304}
CARTPOLE_BUDGETS = {
    "PPO": 100_000,
    "TRPO": 100_000,
    "NPG": 100_000,
    "A2C": 200_000,
    "ActorCritic": 200_000,
    "REINFORCE": 400_000,
}


def curve(folder: Path, library: str, name: str, env: str, steps: int, seed: int) -> list[float]:
    """The mean return of recent training episodes at each point, then of 20 greedy ones."""
    file = folder / f"{library}-{name}-{env}-{steps}-{seed}.json"
    if not file.exists():
        model, points = algorithm(library, name)("MlpPolicy", env, seed=seed, device="cpu"), []
        for point in range(1, POINTS + 1):
            model.learn(steps * point // POINTS - model.num_timesteps, reset_num_timesteps=False)
            points.append(float(np.mean([episode["r"] for episode in model.ep_info_buffer])))
        with closing(make_envs(Settings(name, env), 20, training=False)) as envs:
            score = play(model, envs, 20, seed=1000 + seed)
        file.write_text(json.dumps([*points, score.mean_return]))
    return json.loads(file.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=["parity", "cartpole"])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--out", type=Path, default=Path("runs/learning"), help="finished runs")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    jobs = [("pg_plugins", name, "CartPole-v1", n) for name, n in CARTPOLE_BUDGETS.items()]
    if arguments.study == "parity":
        jobs = [(side, "PPO", *task) for task in PARITY.items() for side in ("pg_plugins", "SB3")]

    header("Run", "Steps", *(f"At {n}/{POINTS}" for n in range(1, POINTS + 1)), "Final, by seed")
    with closing(Workers(os.process_cpu_count() or 1)) as pool:
        seeds = range(arguments.seeds)
        curves = pool.map(partial(curve, arguments.out, *job, s) for job in jobs for s in seeds)
        for *names, steps in jobs:
            *points, finals = np.array([next(curves) for _ in seeds]).T
            cells = [f"{x.mean():.0f} ± {x.std(ddof=1) / len(x) ** 0.5:.0f}" for x in points]
            row([", ".join(names), f"{steps:,}", *cells, ", ".join(f"{x:.0f}" for x in finals)])


if __name__ == "__main__":
    main()
