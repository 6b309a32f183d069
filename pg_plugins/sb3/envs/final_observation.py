"""Keeps an episode's final observation from being overwritten by the reset that follows it."""

from copy import deepcopy
from typing import Any

import gymnasium as gym
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv


class CopyFinalObservation(gym.Wrapper):
    """Copies each episode's last observation, for an env that reuses its observation array."""

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            observation = deepcopy(observation)
        return observation, reward, terminated, truncated, info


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
    """Make the DummyVecEnv under ``venv``, if there is one, report true terminal observations."""
    base = venv.unwrapped
    if isinstance(base, DummyVecEnv) and type(base).step_wait is DummyVecEnv.step_wait:
        base.envs = _CopyingEnvList(base)
