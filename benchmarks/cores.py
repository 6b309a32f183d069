"""Times stepping and training on two cores beside the peers, and prints Markdown tables.

All figures are steps per second, with 16 envs.
"""

import argparse
import multiprocessing
import re
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import ale_py
import gymnasium as gym
import torch
from stable_baselines3.common.atari_wrappers import AtariWrapper
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack

from benchmarks import machine
from benchmarks.cases import US, Cases, Options, Result
from benchmarks.contenders import algorithm, learning, stepping
from benchmarks.speed import report
from benchmarks.timing import Work, paced, rates
from pg_plugins import ParallelVecEnv

gym.register_envs(ale_py)

N_ENVS = 16
PONG = "PongNoFrameskip-v4"
_MUJOCO = {"n_steps": 256, "batch_size": 512, "n_epochs": 4}
_WIDE = _MUJOCO | {"policy_kwargs": {"net_arch": [256, 256]}}
_ATARI = {"n_steps": 32, "batch_size": 256, "n_epochs": 4}  # a quarter of the usual rollout
_TRAINING = {
    "Ant-v5": ("Ant-v5", _MUJOCO, 2.5),
    "HalfCheetah-v5": ("HalfCheetah-v5", _MUJOCO, 2.5),
    "Hopper-v5": ("Hopper-v5", _MUJOCO, 2.5),
    "Ant-v5, 256x256": ("Ant-v5", _WIDE, 2),
    "Pong, NatureCNN": (PONG, _ATARI, 2),
}
_STEPPING_TARGET = 1.8
_CROWDED_TARGET = 0.8


def single(task: str) -> gym.Env:
    return AtariWrapper(gym.make(task)) if task == PONG else gym.make(task)


def copies(task: str, kind: type, **options: Any) -> Any:
    return make_vec_env(partial(single, task), N_ENVS, 0, vec_env_cls=kind, vec_env_kwargs=options)


def subprocesses(task: str) -> Any:
    return copies(task, SubprocVecEnv, start_method="fork")  # Otherwise each one imports torch.


def envpool(task: str) -> Any:
    """Its envs are its own, in C++. Its Pong is set to the same frames as the others'."""
    name, options = ("Pong-v5", {"stack_num": 1}) if task == PONG else (task, {})
    return import_module("envpool").make_gymnasium(name, num_envs=N_ENVS, num_threads=2, **options)


def speeds(
    makers: dict[str, Callable[[], Any]], work: Callable[[str, Any], Work], options: Options
) -> dict[str, float]:
    """Makes each side's env, and times the `work` on each in turns."""
    with ExitStack() as stack:
        envs = {name: stack.enter_context(closing(make())) for name, make in makers.items()}
        runs = {name: paced(work(name, env), options.seconds) for name, env in envs.items()}
        return rates(runs, options.rounds)


def judged(figures: dict[str, float], ratio: float, target: float) -> Result:
    cells = {name: f"{speed:,.0f}" for name, speed in figures.items()} | {"Ratio": f"{ratio:.2f}x"}
    return Result(cells, {"per_second": figures, "ratio": ratio}, f"{target}x", ratio >= target)


def measure_stepping(task: str, options: Options) -> Result:
    makers = {
        "1 worker": partial(copies, task, ParallelVecEnv, workers=1),
        "2 workers": partial(copies, task, ParallelVecEnv, workers=2),
        "SubprocVecEnv": partial(subprocesses, task),
        "AsyncVectorEnv": partial(gym.vector.AsyncVectorEnv, [partial(single, task)] * N_ENVS),
    }
    if find_spec("envpool"):
        makers["EnvPool"] = partial(envpool, task)
    figures = speeds(makers, lambda _, env: stepping(env), options)
    return judged(figures, figures["2 workers"] / figures["1 worker"], _STEPPING_TARGET)


def measure_crowded(task: str, workers: int, cores: int, options: Options) -> Result:
    counts = {"1 worker": 1, "Too many workers": workers}
    makers = {name: partial(copies, task, ParallelVecEnv, workers=n) for name, n in counts.items()}
    with machine.pinned(set(sorted(machine.CORES)[:cores])):
        figures = speeds(makers, lambda _, env: stepping(env), options)
    return judged(figures, figures["Too many workers"] / figures["1 worker"], _CROWDED_TARGET)


def measure_training(task: str, settings: dict, target: float, options: Options) -> Result:
    def work(name: str, env: Any) -> Work:
        policy, env = ("CnnPolicy", VecFrameStack(env, 4)) if task == PONG else ("MlpPolicy", env)
        kind = algorithm(US if name == US else "SB3", "PPO")
        return learning(kind(policy, env, seed=0, device="cpu", **settings), None)

    makers = {
        US: partial(copies, task, ParallelVecEnv, workers=2),
        "SB3, DummyVecEnv": partial(copies, task, DummyVecEnv),
        "SB3, SubprocVecEnv": partial(subprocesses, task),
    }
    figures = speeds(makers, work, options)
    ours, *peers = figures.values()
    return judged(figures, ours / max(peers), target)


def cases(options: Options) -> Cases:
    rows = {
        f"stepping: {task}": partial(measure_stepping, task)
        for task in ("HalfCheetah-v5", "Ant-v5", "Humanoid-v5", PONG)
    }
    for workers, cores in (2, 1), (8, 2):
        name = f"oversubscribed: Ant-v5, {workers} workers on {cores} of the cores"
        rows[name] = partial(measure_crowded, "Ant-v5", workers, cores)
    rows |= {f"PPO: {name}": partial(measure_training, *row) for name, row in _TRAINING.items()}
    return {name: partial(measure, options) for name, measure in rows.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("only", nargs="?", default="", help="a regular expression for the rows to run")
    add("--rounds", type=int, default=5, help="each figure is the median of these")
    add("--seconds", type=float, default=0.5, help="the least time of one turn")
    add("--out", type=Path, help="a JSON file for the figures")
    given = parser.parse_args()
    machine.prepare()
    torch.set_num_threads(2)
    multiprocessing.set_start_method("fork")  # for the AsyncVectorEnv
    rows = cases(Options(rounds=given.rounds, seconds=given.seconds))
    with machine.pinned(set(sorted(machine.CORES)[:2])):
        report({name: row for name, row in rows.items() if re.search(given.only, name)}, given.out)


if __name__ == "__main__":
    main()
