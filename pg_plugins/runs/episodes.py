"""Scoring whole episodes by the env's own rewards, whatever wrappers do to either."""

import time
from typing import Any

import gymnasium as gym
from stable_baselines3.common.env_util import unwrap_wrapper
from stable_baselines3.common.monitor import Monitor


def scored(env: gym.Env) -> gym.Env:
    """The env with an "episode" entry in each episode's last info. Its own Monitor is kept."""
    monitor: Any = unwrap_wrapper(env, Monitor)
    if monitor is None:
        return Monitor(env)
    return (
        env if env is monitor or isinstance(env, _WholeEpisodes) else _WholeEpisodes(env, monitor)
    )


class _WholeEpisodes(gym.Wrapper):
    """Scores the episodes that a wrapper ends, of which the Monitor under it would say nothing.

    A wrapper may also only pretend to end one, as Atari's does at the loss of a life. That shows
    at the reset, which then does not reach the Monitor.
    """

    def __init__(self, env: gym.Env, monitor: Monitor) -> None:
        super().__init__(env)
        self._monitor = monitor
        self._unscored: dict[str, Any] | None = None

    def step(self, action: Any) -> Any:
        _, _, terminated, truncated, info = result = self.env.step(action)
        if truncated and "episode" not in info:
            self._score(info, self._monitor.rewards)
        self._unscored = info if terminated and "episode" not in info else None
        return result

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        if seed is not None and self.env.has_wrapper_attr("was_real_done"):
            self.env.set_wrapper_attr("was_real_done", True)  # Start a new game, not a new life.
        rewards = self._monitor.rewards
        result = self.env.reset(seed=seed, options=options)
        # A VecEnv resets an env before it hands on the last step's info.
        if self._unscored is not None and self._monitor.rewards is not rewards:
            self._score(self._unscored, rewards)
        self._unscored = None
        return result

    def _score(self, info: dict[str, Any], rewards: list[float]) -> None:
        seconds = time.time() - self._monitor.t_start
        info["episode"] = {"r": round(sum(rewards), 6), "l": len(rewards), "t": round(seconds, 6)}
