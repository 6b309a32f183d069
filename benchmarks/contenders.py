"""Each library, set up for a workload. A contender takes some steps and says how many it took."""

from collections.abc import Callable
from copy import deepcopy
from importlib import import_module
from typing import Any

import numpy as np
from stable_baselines3.common.env_util import make_vec_env

from benchmarks.workloads import Workload

Contender = Callable[[int], int]
_PACKAGES = {"pg_plugins": "pg_plugins", "SB3": "stable_baselines3", "SBX": "sbx"}


def algorithm(library: str, name: str) -> Any:
    package = "sb3_contrib" if (library, name) == ("SB3", "TRPO") else _PACKAGES[library]
    return getattr(import_module(package), name)


def model(library: str, workload: Workload) -> Any:
    env = make_vec_env(workload.env, workload.n_envs)
    kind = algorithm(library, workload.algorithm)
    return kind("MlpPolicy", env, seed=0, device="cpu", **deepcopy(workload.settings))


def contender(library: str, workload: Workload) -> Contender:
    if library == "env alone":
        return _stepping(workload)
    if library == "TorchRL":
        loops = import_module("benchmarks.torchrl_loops")
        if workload.algorithm == "PPO":
            return loops.stock_ppo(workload.env)
        return loops.our_parts(model("pg_plugins", workload), workload.env)
    agent = model(library, workload)

    def learn(steps: int) -> int:
        before = agent.num_timesteps
        return agent.learn(steps, reset_num_timesteps=False).num_timesteps - before

    return learn


def _stepping(workload: Workload) -> Contender:
    env = make_vec_env(workload.env, workload.n_envs, seed=0)
    env.reset()
    env.action_space.seed(0)
    actions = np.array([[env.action_space.sample()] * env.num_envs for _ in range(1000)])

    def step(steps: int) -> int:
        for index in range(steps // env.num_envs):
            env.step(actions[index % len(actions)])
        return steps

    return step
