"""Turns any supported env into a VecEnv, in its own spaces or in plain ones that SB3 takes."""

from collections.abc import Callable, Mapping
from typing import Any, TypeGuard

import gymnasium as gym
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv
from torchrl.envs import EnvBase

from pg_plugins.sb3.envs.codec import sb3_takes_actions, sb3_takes_observations
from pg_plugins.sb3.envs.final_observation import protect_workers
from pg_plugins.sb3.envs.gymnasium_vector import from_vector_env
from pg_plugins.sb3.envs.plain import PlainVecEnv
from pg_plugins.sb3.envs.structure import is_nested
from pg_plugins.sb3.envs.supersuit import from_supersuit, is_from_supersuit, make_seedable
from pg_plugins.sb3.envs.torchrl_env import TorchRLVecEnv


def is_single(env: Any) -> TypeGuard[gym.Env]:
    """Whether this is one Gymnasium env. EnvPool's batches are of that class too."""
    return isinstance(env, gym.Env) and not isinstance(env, VectorEnv | VecEnv)


def as_vec_env(env: gym.Env | VectorEnv | EnvBase | VecEnv) -> VecEnv:
    """Return any supported env as a VecEnv in its own spaces, with episode statistics."""
    if isinstance(env, VecEnv):
        return env
    if isinstance(env, VectorEnv):
        return from_supersuit(env) if is_from_supersuit(env) else from_vector_env(env)
    if isinstance(env, EnvBase):
        return TorchRLVecEnv(env)
    return side_by_side([env if is_wrapped(env, Monitor) else Monitor(env)])


def side_by_side(envs: list[gym.Env]) -> VecEnv:
    """Return one VecEnv that steps the envs in this process."""

    def maker(env: gym.Env) -> Callable[[], gym.Env]:
        return lambda: env

    makers = list(map(maker, envs))
    if is_nested(envs[0].observation_space):  # which a DummyVecEnv refuses
        return from_vector_env(SyncVectorEnv(makers, autoreset_mode=AutoresetMode.DISABLED))
    return DummyVecEnv(makers)


def in_plain_spaces(env: Any, verbose: int, monitor_wrapper: bool) -> VecEnv:
    """Return any supported env as a VecEnv for whose spaces SB3 can build a policy."""
    make_seedable(env)
    if isinstance(env, VectorEnv | EnvBase):
        env = as_vec_env(env)
    if isinstance(env, gym.Env | VecEnv) and not (
        sb3_takes_observations(env.observation_space) and sb3_takes_actions(env.action_space)
    ):
        env = PlainVecEnv(as_vec_env(env))
    if not isinstance(env, PlainVecEnv):
        env = BaseAlgorithm._wrap_env(env, verbose, monitor_wrapper)
    protect_workers(env)
    return env


def fitting_policy(policy: Any, aliases: Mapping[str, type], env: Any) -> Any:
    """A Tuple observation becomes a Dict, so it needs the MultiInput form of an MLP policy."""
    has_spaces = isinstance(env, gym.Env | VectorEnv | VecEnv)
    if has_spaces and isinstance(env.observation_space, gym.spaces.Tuple):
        for name, kind in aliases.items():
            if name.startswith("Mlp") and policy in (name, kind):
                return name.replace("Mlp", "MultiInput")
    return policy
