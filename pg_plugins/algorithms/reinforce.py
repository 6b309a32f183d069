"""REINFORCE (Williams, 1992)."""

from typing import Any

import numpy as np
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.vec_env import VecEnv

from pg_plugins.estimators import MonteCarlo
from pg_plugins.estimators.monte_carlo import Baseline, Weights
from pg_plugins.sb3.base import Algorithm
from pg_plugins.sb3.modules import Recipe
from pg_plugins.sb3.rollouts.buffer import BufferRollout
from pg_plugins.sb3.rollouts.horizons import WholeEpisodes
from pg_plugins.sb3.settings import refuse_arguments

_FIRST_BUFFER_SIZE = 128  # it grows to hold the episodes


class REINFORCE(Algorithm):
    """The Monte Carlo policy gradient, summed over steps and averaged over whole episodes.

    Args:
        n_episodes: The episodes in each update, shared out among the envs.
        weights: ``"reward_to_go"`` or ``"trajectory"``.
        baseline: ``None``, ``"mean"``, ``"value"``, ``"optimal"`` or a function of observations.
            See :class:`pg_plugins.estimators.MonteCarlo`.
        max_episode_steps: A longer episode is an error.
        options: See :class:`pg_plugins.sb3.base.Algorithm`.
    """

    _unused_settings = ("n_steps", "gae_lambda")

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: Any,
        learning_rate: float | Schedule = 3e-3,
        *,
        n_episodes: int = 8,
        gamma: float = 0.99,
        weights: Weights = "reward_to_go",
        baseline: Baseline = "value",
        max_episode_steps: int = 100_000,
        **options: Any,
    ) -> None:
        refuse_arguments(type(self), options.keys() & self._unused_settings)
        self.n_episodes, self.max_episode_steps = n_episodes, max_episode_steps
        self.weights, self.baseline = weights, baseline
        super().__init__(policy, env, learning_rate, _FIRST_BUFFER_SIZE, gamma, 1.0, **options)

    def choose_estimator(self) -> Recipe:
        return MonteCarlo, {"weights": self.weights, "baseline": self.baseline}

    def _horizon(self, env: VecEnv, buffer: RolloutBuffer, n_steps: int) -> WholeEpisodes:
        if not self._last_episode_starts.all():  # an earlier policy began these episodes
            self._last_obs = env.reset()
            self._last_episode_starts = np.ones(env.num_envs, dtype=bool)
            if self._vec_normalize_env is not None:
                self._last_original_obs = self._vec_normalize_env.get_original_obs()
        return WholeEpisodes(env, buffer, self.n_episodes, self.max_episode_steps)

    def _set_step_weights(self, rollout: BufferRollout) -> None:
        """The loss is a mean over steps. Their number is random, so dividing by it is a bias."""
        super()._set_step_weights(rollout)
        ones = np.ones_like(rollout.buffer.rewards)
        steps = ones.size if rollout.mask is None else np.count_nonzero(rollout.mask)
        steps, episodes = self._ranks.sum(np.array([steps, self.n_episodes]))
        weight = rollout.entries.get("step_weight", ones)
        rollout.entries["step_weight"] = weight * np.float32(steps / episodes)
