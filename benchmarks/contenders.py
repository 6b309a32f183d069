"""Each library, set up for a workload. One is imported only when asked for, so that a fresh
process pays for no other."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from copy import deepcopy
from importlib import import_module
from itertools import cycle
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv
from stable_baselines3.common.vec_env import VecNormalize

from benchmarks import envs
from benchmarks.cases import ENV, US
from benchmarks.timing import Work
from benchmarks.workloads import ACTIVATIONS, Workload

_PACKAGES = {US: "pg_plugins", "SB3": "stable_baselines3", "SBX": "sbx"}
_CONTRIB = ("TRPO", "MaskablePPO", "RecurrentPPO")


def algorithm(library: str, name: str) -> Any:
    package = "sb3_contrib" if library == "SB3" and name in _CONTRIB else _PACKAGES[library]
    return getattr(import_module(package), name)


def environment(library: str, workload: Workload) -> Any:
    env = envs.copies(workload.env, workload.n_envs, workload.vector, library not in (US, ENV))
    return VecNormalize(env) if workload.normalize else env


def model(library: str, workload: Workload) -> Any:
    settings = deepcopy(workload.settings)
    if library == "SBX" and "activation_fn" in (network := settings.get("policy_kwargs", {})):
        name = ACTIVATIONS[network["activation_fn"]]
        network["activation_fn"] = getattr(import_module("jax.nn"), name)
    if library == US and workload.loss:
        settings["loss_class"] = workload.loss()
    kind = algorithm(library, workload.algorithm)
    return kind(workload.policy, environment(library, workload), seed=0, device="cpu", **settings)


@contextmanager
def contender(library: str, workload: Workload) -> Iterator[Work]:
    if library == ENV:
        with closing(environment(library, workload)) as env:
            yield stepping(env)
    elif library == "Rejax":
        yield import_module("benchmarks.rejax_loop").ppo(workload)
    elif library == "TorchRL":
        loops = import_module("benchmarks.torchrl_loops")
        if workload.algorithm == "PPO":
            yield loops.stock_ppo(workload.env)
        else:
            yield loops.our_parts(model(US, workload), workload.env)
    else:
        agent = model(library, workload)
        with closing(agent.get_env()):
            yield learning(agent, workload.callback and workload.callback())


def learning(agent: Any, callback: Any) -> Work:
    def learn(steps: int) -> int:
        before = agent.num_timesteps
        return agent.learn(steps, callback, reset_num_timesteps=False).num_timesteps - before

    return learn


def stepping(env: Any) -> Work:
    if not isinstance(env, VectorEnv):  # as in our models, so that this is a true floor
        import_module("pg_plugins.sb3.envs.quick_step").quicken_step(env)
    env.reset()
    space = env.single_action_space if isinstance(env, VectorEnv) else env.action_space
    space.seed(0)
    choices = np.array([space.sample() for _ in range(256)])
    actions = cycle(np.random.default_rng(0).choice(choices, (1000, env.num_envs)))

    def step(steps: int) -> int:
        for _ in range(calls := -(-steps // env.num_envs)):
            env.step(next(actions))
        return calls * env.num_envs

    return step
