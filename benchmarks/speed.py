"""Times training, `predict` and whole processes beside the peers, on one core."""

import argparse
import os
import re
import statistics
import subprocess
import sys
import time
import warnings
from functools import partial
from typing import Any

import torch
from threadpoolctl import threadpool_limits

from benchmarks.contenders import contender, model
from benchmarks.timing import header, rates, row
from benchmarks.workloads import WORKLOADS, Workload

_COLUMNS = ("pg_plugins", "SB3", "SBX", "TorchRL", "env alone")
_SCRIPT = "from {} import PPO; PPO('MlpPolicy', 'CartPole-v1', seed=0).learn(100_000)"


def training(workloads: list[Workload], rounds: int) -> None:
    header("Steps per second", *_COLUMNS, "Ratio", "Set-up, s")
    for workload in workloads:
        names = ("pg_plugins", *workload.peers, "env alone")
        runs = {name: contender(name, workload) for name in names}
        first = rates({name: partial(run, 2048 * workload.n_envs) for name, run in runs.items()}, 1)
        steady = rates({name: partial(run, workload.steps) for name, run in runs.items()}, rounds)
        setup = 2048 * workload.n_envs * (1 / first["pg_plugins"] - 1 / steady["pg_plugins"])
        cells = [f"{steady[name]:,.0f}" if name in steady else "" for name in _COLUMNS]
        ratio = steady["pg_plugins"] / steady[workload.peers[0]]
        row([workload, *cells, f"{ratio:.1f}x", f"{setup:.2f}"])


def prediction(rounds: int) -> None:
    def repeat(agent: Any, observation: Any, deterministic: bool) -> int:
        for _ in range(2000):
            agent.predict(observation, deterministic=deterministic)
        return 2000

    header("`predict` on one observation, µs", "pg_plugins", "SB3", "Ratio")
    for env in ("CartPole-v1", "HalfCheetah-v5"):
        agents = {name: model(name, Workload("PPO", env)) for name in ("pg_plugins", "SB3")}
        observation = agents["SB3"].get_env().reset()[0]
        for deterministic in (True, False):
            runs = {k: partial(repeat, x, observation, deterministic) for k, x in agents.items()}
            ours, theirs = rates(runs, 2 * rounds + 1).values()
            name = f"{env}, {'deterministic' if deterministic else 'sampled'}"
            row([name, f"{1e6 / ours:.1f}", f"{1e6 / theirs:.1f}", f"{ours / theirs:.1f}x"])


def processes(rounds: int) -> None:
    packages = ("pg_plugins", "stable_baselines3")
    samples = [[_process(_SCRIPT.format(name)) for name in packages] for _ in range(rounds)]
    header("A 100k-step CartPole script", "pg_plugins", "SB3", "Ours over SB3's")
    for index, name in enumerate(("Seconds, imports included", "Peak memory, MB")):
        ours, theirs = (statistics.median(s[side][index] for s in samples) for side in (0, 1))
        row([name, f"{ours:.1f}", f"{theirs:.1f}", f"{ours / theirs:.3f}"])


def _process(script: str) -> tuple[float, float]:
    """The seconds that a script takes, and its peak memory as Linux reports it."""
    script += "; print(open('/proc/self/status').read())"
    environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    start = time.perf_counter()
    status = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    return time.perf_counter() - start, int(status.split("VmHWM:")[1].split()[0]) / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="a pattern of workloads to run")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # JAX has no thread setting
    torch.set_num_threads(1)
    threadpool_limits(1)
    warnings.simplefilter("ignore")
    if workloads := [w for w in WORKLOADS if re.search(arguments.only, str(w))]:
        training(workloads, arguments.rounds)
    if re.search(arguments.only, "predict"):
        prediction(arguments.rounds)
    if re.search(arguments.only, "process"):
        processes(arguments.rounds)


if __name__ == "__main__":
    main()
