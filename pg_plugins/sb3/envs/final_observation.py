"""Keeps an episode's final observation from being overwritten by the reset that follows it."""

from copy import deepcopy
from typing import Any

import gymnasium as gym
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

from pg_plugins._final_copies import copy_final_observations, copy_in_worker

_HOOK = "_copy_final_observations"


class _CopyingEnvList(list[gym.Env]):
    """A DummyVecEnv's ``envs``, which copies an env's terminal observation on looking it up.

    That look-up is all that happens between storing the observation and resetting the env. A
    wrapper around each env would hide its attributes from ``envs[0].name`` and ``set_attr``.
    """

    def __init__(self, venv: DummyVecEnv) -> None:
        super().__init__(venv.envs)
        self._infos = venv.buf_infos

    def __getitem__(self, index: Any) -> Any:
        info: Any = self._infos[index]
        if "terminal_observation" in info:
            info["terminal_observation"] = deepcopy(info["terminal_observation"])
        return list.__getitem__(self, index)


def protect_final_observations(venv: VecEnv) -> None:
    """Make SB3's own VecEnv under ``venv``, if there is one, report true terminal observations."""
    base = venv.unwrapped
    if isinstance(base, DummyVecEnv) and type(base).step_wait is DummyVecEnv.step_wait:
        base.envs = _CopyingEnvList(base)
    elif type(base) is SubprocVecEnv and not (base.closed or base.waiting):
        base.set_attr(_HOOK, copy_in_worker)
        base.env_method(_HOOK)


def protect_same_step_resets(env: VectorEnv) -> None:
    """Make the Sync or Async env under ``env``, if there is one, report a true ``final_obs``."""
    base = env.unwrapped
    if isinstance(base, SyncVectorEnv):
        for single in base.envs:
            copy_final_observations(single)
    elif isinstance(base, AsyncVectorEnv):
        base.set_attr(_HOOK, copy_in_worker)
        base.call(_HOOK)
