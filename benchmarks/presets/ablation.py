"""What one of PPO's options gains, with a preset's other settings held fixed."""

import re
from pathlib import Path

import numpy as np

from benchmarks.presets.jobs import held_out_seeds, results
from benchmarks.presets.scores import curve, settings_from
from benchmarks.timing import header, row
from pg_plugins.tuning.verdict import Verdict

ENVS = ("CartPole-v1", "Pendulum-v1")


def ablation(
    pattern: str,
    out: Path,
    workers: int,
    seeds: int,
    steps: int | None,
    option: str,
    **scoring: int,
) -> None:
    """Score the PPO presets' learning curves with an option on and off."""
    header("Env", "Steps", f"With `{option}`", "Without", "Gain")
    for env in (env for env in ENVS if re.search(pattern, env, re.IGNORECASE)):
        areas = []
        for value in (True, False):
            given = {"algo": "ppo", "env": env, option: value} | ({"steps": steps} if steps else {})
            run = settings_from("preset", given)
            jobs = [{"run": run | {"seed": seed}} | scoring for seed in held_out_seeds(seeds)]
            areas.append(np.mean(results(curve, jobs, out, workers), 1))
        verdict = Verdict.from_scores(*areas)
        row([env, f"{run['steps']:,}", verdict.tuned, verdict.defaults, verdict.gain])
