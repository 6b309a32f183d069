"""The envs that a run's settings describe."""

from typing import Any

import gymnasium as gym
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv

from pg_plugins.runs.settings import Settings
from pg_plugins.sb3.envs.adapting import side_by_side
from pg_plugins.sb3.envs.seeds import SEED_LIMIT, fitting_seed


def make_env(settings: Settings, **kwargs: Any) -> gym.Env:
    """One env. `kwargs` are added to the settings' `env_kwargs`."""
    try:
        return gym.make(settings.env, **settings.env_kwargs | kwargs)
    except Exception as error:
        raise ValueError(f"cannot make the env {settings.env!r}: {error}") from error


def make_envs(settings: Settings) -> VecEnv:
    return vectorized([make_env(settings) for _ in range(settings.n_envs)])


def vectorized(envs: list[gym.Env]) -> VecEnv:
    """The envs side by side in this process, with episode statistics."""
    return side_by_side([Monitor(env) for env in envs])


def seed_envs(envs: VecEnv, seed: int) -> None:
    """Env i gets `seed + i`. If `seed` fits a 32-bit signed int, then so do all of those."""
    envs.seed(fitting_seed(seed, envs.num_envs) if seed < SEED_LIMIT else seed)
