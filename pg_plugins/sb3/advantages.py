"""What a model makes of a rollout before it updates: statistics, weights and advantages."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.buffers import RolloutBuffer

from pg_plugins.estimators import MonteCarlo, QMinusV, score_norms
from pg_plugins.functional.transfers import on_device
from pg_plugins.sb3.fast_path import FastPath
from pg_plugins.sb3.inspection import is_stock, set_mode
from pg_plugins.sb3.rollouts.estimation import Q_VALUE, Estimation
from pg_plugins.sb3.rollouts.horizons import FixedSteps
from pg_plugins.sb3.rollouts.images import is_row_wise_view, piece_size
from pg_plugins.sb3.rollouts.on_device import DeviceRollout
from pg_plugins.sb3.rollouts.rewards import normalize_rewards
from pg_plugins.sb3.rollouts.rollout import Arrays, Rollout, as_tensordict, flat


class Advantages(FastPath):
    normalize_observations: bool
    normalize_rewards: bool
    _reward_statistics: dict[str, Any] | None = None
    _rollout: Rollout | None = None

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_rollout"]

    def _update_statistics(self) -> None:
        rollout = self._rollout
        if self.normalize_observations and rollout is not None and not rollout.observed:
            extractor: Any = self._trained_policy().features_extractor
            extractor.normalizer.update(rollout.rows(), rollout.mask)
            rollout.observed = True

    def _bootstrap_factor(self) -> float:
        return 0.0 if isinstance(self.advantage_module, MonteCarlo) else self.gamma

    def _estimate(self, rollout: Rollout, last_values: np.ndarray, horizon: FixedSteps) -> None:
        self._fill_advantages(rollout, self._take_in(rollout), last_values, pad=horizon.varies)

    def _estimate_on_device(self, rollout: DeviceRollout) -> None:
        rewards = self._take_in(rollout)
        if self.normalize_rewards:
            rollout.tensors["reward"] = on_device(rewards, self.device)
        self._estimation().on_device(rollout.tensors)

    def _take_in(self, rollout: Rollout) -> np.ndarray:
        """Make this the latest rollout, and return the rewards to estimate advantages from."""
        buffer, self._rollout = rollout.buffer, rollout
        self._refresh_estimator()
        self._weigh(rollout)
        rewards = self._true_rewards(rollout)
        if self.normalize_rewards:
            state = self._reward_statistics = self._reward_statistics or {}
            starts = buffer.episode_starts
            rewards = normalize_rewards(state, rewards, starts, rollout.mask, self.gamma)
            buffer.rewards[...] = rewards + self._bootstraps(rollout)
        return rewards

    def _estimate_again(self, rollout: Rollout) -> None:
        """New advantages and returns from the critic as it is now. The buffer keeps its values."""
        buffer, calls = rollout.buffer, self._policy_calls()
        if not rollout.last_inputs or buffer.generator_ready:
            raise ValueError(
                "`recompute_advantages` needs a rollout that our collector made, in a buffer "
                "whose `get` has not rearranged it."
            )
        set_mode(calls.policy, False)
        calls.check()
        context = rollout.context()
        seen = *calls.parts(buffer.observations), *(context[key] for key in calls.context_keys)
        if not calls.is_all_known:  # The policy may write to what it is given.
            seen = tuple(map(np.copy, seen))
        values = calls.values(*map(flat, seen)).reshape(buffer.values.shape)
        ends = {at: calls.values(*inputs)[0] for at, inputs in rollout.final_inputs.items()}
        last_values = calls.values(*rollout.last_inputs)

        rewards, revalued = self._true_rewards(rollout), replace(rollout, truncations=ends)
        kept = buffer.values, buffer.rewards
        buffer.values, buffer.rewards = values, rewards + self._bootstraps(revalued)
        try:
            self._fill_advantages(revalued, rewards, last_values, pad=False)
        finally:
            buffer.values, buffer.rewards = kept
            set_mode(calls.policy, True)

    def _fill_advantages(
        self, rollout: Rollout, rewards: np.ndarray, last_values: np.ndarray, pad: bool
    ) -> None:
        buffer = rollout.buffer
        done = np.concatenate([buffer.episode_starts[1:], self._last_episode_starts[None]]) != 0
        if self.advantage_class is None and not is_stock(buffer, "compute_returns_and_advantage"):
            buffer.compute_returns_and_advantage(self._tensor(last_values[:, None]), done[-1])
            return
        entries: Arrays = {"reward": rewards, "done": done, **self._from_networks(rollout)}
        self._estimation()(rollout, last_values, entries, pad)

    def _estimation(self) -> Estimation:
        estimator, traces = self.advantage_module, self._current_traces()
        if traces.estimation is None or traces.estimation.estimator is not estimator:
            traces.estimation = Estimation(estimator, self.device, self.trace)
        return traces.estimation

    def _latest_rollout(self) -> Rollout:
        """The buffer, with what our collector knows about it unless another one filled it."""
        buffer: RolloutBuffer = self.rollout_buffer
        assert buffer.full, "The rollout buffer is not full: collect a rollout first."
        if self._rollout is None or not self._rollout.describes(buffer):
            self._rollout = Rollout(buffer)
            self._weigh(self._rollout)
        self._rollout.is_private = self._policy_calls().is_all_known
        return self._rollout

    def _weigh(self, rollout: Rollout) -> None:
        """Give the steps their weights in the policy's objective, if they are not all 1."""
        if self.discount_gradient:
            steps = self._count_episode_steps(rollout.buffer.episode_starts)
            rollout.extras["step_weight"] = (self.gamma**steps).astype(np.float32)

    def _true_rewards(self, rollout: Rollout) -> np.ndarray:
        rewards = rollout.buffer.rewards
        return rewards - self._bootstraps(rollout) if rollout.truncations else rewards

    def _bootstraps(self, rollout: Rollout) -> np.ndarray:
        """What the buffer's rewards hold besides the env's, as in Stable-Baselines3."""
        bootstraps = np.zeros_like(rollout.buffer.rewards)
        for at, value in rollout.truncations.items():
            bootstraps[at] = self._bootstrap_factor() * value
        return bootstraps

    def _from_networks(self, rollout: Rollout) -> Arrays:
        """What the estimator cannot work out itself, or not without making floats of all images."""
        estimator, steps = self.advantage_module, rollout.buffer.rewards
        optimal = vars(estimator).get("baseline") == "optimal"
        q: Any = estimator.q_network if type(estimator) is QMinusV else None
        if not optimal and q is None:
            return {}
        rows = rollout.masked_rows()
        size = piece_size(rows.values(), steps.size) if self.trace else None
        if not (optimal or (size and is_row_wise_view(q))):
            return {}
        pieces = as_tensordict(rows).split(size or steps.size)
        batches = (piece.to(self.device) for piece in pieces)
        with torch.no_grad():
            parts = [score_norms(self.actor, x) if optimal else q(x)[Q_VALUE] for x in batches]
        numbers = torch.cat(parts).numpy(force=True).reshape(steps.shape)
        return {"score_norm" if optimal else Q_VALUE: numbers}
