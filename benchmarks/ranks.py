"""The cost of an all-reduce, and two ranks with one core each against one rank on one core.

Run `python -m benchmarks.ranks`. A rank has the same envs and minibatch whether or not it is alone.
"""

import argparse
import os
import statistics
import tempfile
import time
import timeit
from collections.abc import Callable
from functools import partial

import ale_py
import gymnasium as gym
import torch
import torch.distributed as dist
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack

from benchmarks import machine, timing
from pg_plugins import PPO
from pg_plugins.ranks import Ranks, join

SIZES = (9_000, 300_000, 1_700_000)
TARGET = 1.7


def humanoid(**options: bool) -> PPO:
    settings = {"n_steps": 256, "batch_size": 512, "n_epochs": 4, "seed": 0, "device": "cpu"}
    env, network = make_vec_env("Humanoid-v5", 8), {"net_arch": [256, 256]}
    return PPO("MlpPolicy", env, policy_kwargs=network, **settings, **options)


def pong(**options: bool) -> PPO:
    gym.register_envs(ale_py)
    settings = {"n_steps": 64, "batch_size": 256, "n_epochs": 4, "seed": 0, "device": "cpu"}
    env = VecFrameStack(make_atari_env("PongNoFrameskip-v4", 8), 4)
    return PPO("CnnPolicy", env, **settings, **options)


WORKLOADS = {"Humanoid-v5, 256x256": (humanoid, 8), "Pong, NatureCNN": (pong, 2)}  # with rollouts


def rate(model: PPO, steps: int) -> float:
    before, start = model.num_timesteps, time.perf_counter()
    model.learn(steps, reset_num_timesteps=False)
    return (model.num_timesteps - before) / (time.perf_counter() - start)


def compare(ranks: Ranks, build: Callable[..., PPO], rollouts: int, rounds: int) -> list[float]:
    """The median rates of one rank and of all. They take turns, so they share any slow spell."""
    together, alone = build(distributed=True).learn(1), None if ranks.rank else build().learn(1)
    steps, samples = rollouts * together.n_steps * together.n_envs, []
    for _ in range(rounds):
        one = ranks.on_first(partial(rate, alone, steps))
        samples.append((one, rate(together, steps * ranks.size)))
    return list(map(statistics.median, zip(*samples, strict=True)))


def run(rank: int, folder: str, rounds: int) -> None:
    machine.prepare()
    with machine.pinned({sorted(machine.CORES)[rank]}):
        dist.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=rank)
        ranks, costs, speeds = join(), [], []
        for size in SIZES:
            all_reduce = partial(ranks.sum_in_place, torch.zeros(size))
            seconds = statistics.median(timeit.repeat(all_reduce, number=1, repeat=40 * rounds))
            costs.append([f"{size:,}", f"{1000 * seconds:.1f}"])
        for name, (build, rollouts) in WORKLOADS.items():
            one, two = compare(ranks, build, rollouts, rounds)
            verdict = "met" if two / one >= TARGET else "missed"
            speeds.append([name, f"{one:,.0f}", f"{two:,.0f}", f"{two / one:.2f}x", verdict])
        dist.destroy_process_group()
    if rank == 0:
        timing.header("Floats in an all-reduce", "Milliseconds")
        for cells in costs:
            timing.row(cells)
        timing.header("PPO, steps per second", "One rank", "Two ranks", "Ratio", f"{TARGET}x")
        for cells in speeds:
            timing.row(cells)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    if len(machine.CORES) < 2:
        parser.error("two cores are needed")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run, (folder, rounds), nprocs=2)
