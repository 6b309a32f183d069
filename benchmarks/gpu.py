"""Runs the CUDA tests, then times PPO beside Stable-Baselines3's on the same card."""

import argparse
import subprocess
import sys
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import stable_baselines3
import torch
from stable_baselines3.common.env_util import make_vec_env

import pg_plugins
from benchmarks import envs
from benchmarks.gpu_envs import Drift, ForSB3
from benchmarks.timing import Work, header, paced, rates, row

CONTENDERS = {
    "SB3": stable_baselines3.PPO,
    "Ours": pg_plugins.PPO,
    "Ours, trace=False": partial(pg_plugins.PPO, trace=False),
}


def simulated(kind: Callable[..., Any], batch_size: int) -> Work:
    env = Drift(4096, "cuda")
    settings = {"n_steps": 32, "batch_size": batch_size, "n_epochs": 4, "device": "cuda"}
    env = ForSB3(env) if kind is stable_baselines3.PPO else env
    return _training(kind("MlpPolicy", env, policy_kwargs={"net_arch": [256, 256]}, **settings))


def images(kind: Callable[..., Any], update_only: bool) -> Work:
    settings = {"n_steps": 128, "batch_size": 256, "n_epochs": 4, "device": "cuda"}
    model = kind("CnnPolicy", make_vec_env(envs.pixels, 8), **settings)
    return _updating(model.learn(1)) if update_only else _training(model)


CASES: dict[str, tuple[Callable[..., Work], int | None]] = {
    "256x256 MLP, 4,096 envs on the card, batch 16,384": (partial(simulated, batch_size=16384), 5),
    "The same, batch 4,096": (partial(simulated, batch_size=4096), 5),
    "NatureCNN, the update alone": (partial(images, update_only=True), 3),
    "NatureCNN, 8 envs on the CPU": (partial(images, update_only=False), None),
}


def _training(model: Any) -> Work:
    def work(steps: int) -> int:
        before = model.num_timesteps
        model.learn(steps, reset_num_timesteps=False)
        torch.cuda.synchronize()
        return model.num_timesteps - before

    return work


def _updating(model: Any) -> Work:
    size = model.n_steps * model.n_envs

    def work(steps: int) -> int:
        updates = -(-steps // size)
        for _ in range(updates):
            model.train()
        torch.cuda.synchronize()
        return updates * size

    return work


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1.0, help="of each run in each round")
    parser.add_argument("--no-tests", action="store_true")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")
    tests = [sys.executable, "-m", "pytest", "--quiet", "tests/devices", "-k", "cuda"]
    if not options.no_tests and (status := subprocess.call(tests, cwd=Path(__file__).parents[1])):
        return status

    warnings.filterwarnings("ignore", "You are trying to run")  # SB3's, for an MLP on a GPU
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}. Steps per second:")
    header("PPO", *CONTENDERS, "Ours / SB3", "Target")
    for case, (build, target) in CASES.items():
        runs = {name: paced(build(kind), options.seconds) for name, kind in CONTENDERS.items()}
        found = rates(runs, options.rounds)
        ratio, aim = f"{found['Ours'] / found['SB3']:.1f}x", f"{target}x" if target else ""
        row([case, *(f"{rate:,.0f}" for rate in found.values()), ratio, aim])
    return 0


if __name__ == "__main__":
    sys.exit(main())
