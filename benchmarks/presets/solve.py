"""Training time to a solved env: our PPO preset beside SB3's PPO with the Zoo's settings."""

import argparse
import contextlib
import io
import math
import re
import tempfile
import time
from functools import cache
from pathlib import Path
from statistics import median
from typing import Any

import stable_baselines3 as sb3
from stable_baselines3.common.vec_env import VecNormalize

from benchmarks.cases import US
from benchmarks.presets.dependable import SOLVED_AT
from benchmarks.presets.jobs import held_out_seeds, results
from benchmarks.presets.scores import settings_from
from benchmarks.timing import header, row
from pg_plugins import PPO
from pg_plugins.runs.envs import make_envs
from pg_plugins.runs.models import build_model
from pg_plugins.runs.settings import Settings
from pg_plugins.tuning.callbacks import CurveCallback
from pg_plugins.tuning.envs import Envs
from pg_plugins.tuning.plan import EVALUATION_OFFSET

ZOO = "SB3 with the Zoo's settings"
# The steps between checks: a small part of what either side needs.
TASKS = {"CartPole-v1": 512, "Acrobot-v1": 1024, "LunarLander-v3": 8192, "Pendulum-v1": 1024}


class UntilSolved(CurveCallback):
    """Checks after the first update past each multiple of `every` steps, with the clock stopped."""

    passive = True

    def __init__(self, env: Any, episodes: int, seed: int, threshold: float, every: int) -> None:
        super().__init__(env, episodes=episodes, seed=seed)
        self._threshold, self._every = threshold, every
        self.result: dict[str, Any] = {"solved": False, "seconds": 0.0, "steps": 0}

    def _on_step(self) -> bool:
        return not self.result["solved"]

    def _on_rollout_start(self) -> None:
        if self.model.num_timesteps // self._every > self.result["steps"] // self._every:
            self._check()

    def _on_rollout_end(self) -> None:
        """The policy has not changed since the rollout began."""

    def _on_training_end(self) -> None:
        if not self.result["solved"]:
            self._check()

    def _check(self) -> None:
        paused, score = time.perf_counter(), self._mean_return()
        self.result = {
            "solved": score >= self._threshold,
            "seconds": paused - self._start_time,
            "steps": self.model.num_timesteps,
            "score": score,
        }
        self._start_time += time.perf_counter() - paused


def zoo_model(env: str, seed: int) -> tuple[sb3.PPO, int]:
    """The model and the steps of the installed Zoo's own set-up, less its logging."""
    from rl_zoo3.exp_manager import ExperimentManager

    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(io.StringIO()):
        manager = ExperimentManager(
            argparse.Namespace(), "ppo", env, out, eval_freq=0, seed=seed, verbose=0, device="cpu"
        )
        model, _ = manager.setup_experiment()
        model.env.close()
        model.set_env(manager.create_envs(manager.n_envs, no_log=True))
    assert type(model) is sb3.PPO
    return model, manager.n_timesteps


@cache
def _warm_up() -> None:
    """Torch's lazy imports are timed for no one."""
    for algorithm in (PPO, sb3.PPO):
        algorithm("MlpPolicy", "CartPole-v1", n_steps=64, n_epochs=1, device="cpu").learn(64)


def race(
    side: str, run: dict[str, Any], threshold: float, every: int, episodes: int
) -> dict[str, Any]:
    _warm_up()
    settings = Settings.from_data(run)
    if side == ZOO:
        model, steps = zoo_model(settings.env, run["seed"])
    else:
        model, steps = build_model(settings, make_envs(settings)), settings.steps
    with contextlib.closing(model.env), Envs(settings, None).for_evaluation(episodes) as own:
        if (normalizer := model.get_vec_normalize_env()) is not None:
            own = VecNormalize(own, norm_obs=normalizer.norm_obs, clip_obs=normalizer.clip_obs)
        callback = UntilSolved(own, episodes, run["seed"] + EVALUATION_OFFSET, threshold, every)
        model.learn(run.get("steps", steps), callback, log_interval=None)
    return callback.result


def median_seconds(runs: list[dict[str, Any]]) -> float:
    return median(run["seconds"] if run["solved"] else math.inf for run in runs)


def solve(
    pattern: str, out: Path, workers: int, seeds: int, steps: int | None, episodes: int
) -> None:
    """Time PPO to each env's solved threshold, beside SB3. Each side stops at its own budget."""
    header("Env", "PPO", "Seconds (steps), by seed", "Median seconds", "Ratio of the medians")
    for env, every in TASKS.items():
        if not re.search(pattern, env, re.IGNORECASE):
            continue
        given = {"algo": "ppo", "env": env, "device": "cpu"} | ({"steps": steps} if steps else {})
        sides = {US: settings_from("preset", given), ZOO: given}
        check = {"threshold": SOLVED_AT[env], "every": every, "episodes": episodes}
        jobs = [
            {"side": side, "run": run | {"seed": seed}} | check
            for seed in held_out_seeds(sides[US], seeds)
            for side, run in sides.items()
        ]
        done = results(race, jobs, out, workers)
        by_side = {US: done[::2], ZOO: done[1::2]}
        for side, runs in by_side.items():
            seconds = median_seconds(runs)
            ratio = median_seconds(by_side[ZOO]) / seconds
            middle = f"{seconds:.2f}" if seconds < math.inf else "unsolved"
            gain = f"{ratio:.1f}x" if 0 < ratio < math.inf else "-"
            row([env, side, ", ".join(map(_cell, runs)), middle, gain])


def _cell(run: dict[str, Any]) -> str:
    return f"{'' if run['solved'] else 'unsolved after '}{run['seconds']:.2f} ({run['steps']:,})"
