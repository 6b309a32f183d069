"""Connects a model's parts to their traced forms, which are made at first use and never saved."""

from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from stable_baselines3.common.buffers import RolloutBuffer

from pg_plugins.estimators import MonteCarlo, score_norms
from pg_plugins.objectives import PolicyLoss
from pg_plugins.optim import GradientStep, NaturalGradientStep
from pg_plugins.sb3.collecting import Collecting
from pg_plugins.sb3.estimation import Estimation
from pg_plugins.sb3.horizons import FixedSteps
from pg_plugins.sb3.inspection import is_stock
from pg_plugins.sb3.normalization import normalize_rewards
from pg_plugins.sb3.parts import Parts
from pg_plugins.sb3.policy_calls import SCRATCH, PolicyCalls
from pg_plugins.sb3.predicting import predict
from pg_plugins.sb3.rollout import Arrays, Rollout, as_tensordict


@dataclass
class _Traces:
    enabled: bool
    calls: PolicyCalls | None = None
    estimation: Estimation | None = None
    step: GradientStep | None = None
    actor_step: NaturalGradientStep | None = None


class FastPath(Collecting, Parts):
    trace: bool
    normalize_observations: bool
    normalize_rewards: bool
    _reward_statistics: dict[str, Any] | None = None
    _traces: _Traces | None = None
    _rollout: Rollout | None = None

    @property
    def fast_path(self) -> dict[str, str]:
        """For each stage that has run: "traced" or "fused", or else "eager" and the reason."""
        traces, report = self._current_traces(), {}
        if traces.calls is not None:
            report["act"] = traces.calls.latest.status
            report["predict"] = traces.calls.latest_prediction.status
        if traces.estimation is not None:
            report["advantage"] = traces.estimation.latest.status
        for step in (traces.actor_step, traces.step):
            report |= step.status if step else {}
        return {stage: path for stage, path in report.items() if "not run yet" not in path}

    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        *,
        action_masks: Any = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        return predict(self, observation, state, episode_start, deterministic, action_masks)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_traces"}

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_traces", "_rollout"]

    def _current_traces(self) -> _Traces:
        if self._traces is None or self._traces.enabled != self.trace:
            self._traces = _Traces(self.trace)
        return self._traces

    def _policy_calls(self) -> PolicyCalls:
        traces, policy = self._current_traces(), self._trained_policy()
        if traces.calls is None or traces.calls.policy is not policy:
            # Another `train` would compare exact log-probabilities with `evaluate_actions`'s.
            traces.calls = PolicyCalls(policy, self.trace, unsquashed=is_stock(self, "train"))
        return traces.calls

    def _gradient_step(self, *terms: str) -> GradientStep:
        """The step on the model's loss, or on the named `terms` alone, with its optimiser."""
        traces, loss, optimizer = self._current_traces(), self.loss_module, self.policy.optimizer
        step = traces.step
        if step is None or step.loss_module is not loss or step.optimizer is not optimizer:
            step = traces.step = GradientStep(
                loss, optimizer, terms=terms or None, trace=self.trace, ignored=SCRATCH
            )
        step.max_grad_norm = self.max_grad_norm
        return step

    def _natural_step(
        self, kind: type[NaturalGradientStep], **settings: Any
    ) -> NaturalGradientStep:
        """The actor's step on the model's loss, with these settings."""
        traces, loss = self._current_traces(), cast(PolicyLoss, self.loss_module)
        if traces.actor_step is None or traces.actor_step.loss_module is not loss:
            traces.actor_step = kind(loss, trace=self.trace, ignored=SCRATCH)
        vars(traces.actor_step).update(settings)
        return traces.actor_step

    def _update_statistics(self) -> None:
        rollout = self._rollout
        if self.normalize_observations and rollout is not None and not rollout.observed:
            extractor: Any = self._trained_policy().features_extractor
            extractor.normalizer.update(rollout.counted_rows())
            rollout.observed = True

    def _bootstrap_factor(self) -> float:
        return 0.0 if isinstance(self.advantage_module, MonteCarlo) else self.gamma

    def _estimate(self, rollout: Rollout, last_values: np.ndarray, horizon: FixedSteps) -> None:
        buffer, self._rollout = rollout.buffer, rollout
        self._refresh_estimator()
        self._weigh(rollout)
        done = np.concatenate([buffer.episode_starts[1:], self._last_episode_starts[None]]) != 0
        entries: Arrays = {"reward": self._true_rewards(rollout), "done": done}
        if self.advantage_class is None and not is_stock(buffer, "compute_returns_and_advantage"):
            buffer.compute_returns_and_advantage(self._tensor(last_values[:, None]), done[-1])
            return
        estimator, traces = self.advantage_module, self._current_traces()
        if vars(estimator).get("baseline") == "optimal":
            entries["score_norm"] = self._score_norms(rollout)
        if traces.estimation is None or traces.estimation.estimator is not estimator:
            traces.estimation = Estimation(estimator, self.device, self.trace)
        traces.estimation(rollout, last_values, entries, pad=horizon.varies)

    def _latest_rollout(self) -> Rollout:
        """The buffer, with what our collector knows about it unless another one filled it."""
        buffer: RolloutBuffer = self.rollout_buffer
        assert buffer.full, "The rollout buffer is not full: collect a rollout first."
        if self._rollout is None or not self._rollout.describes(buffer):
            self._rollout = Rollout(buffer)
            self._weigh(self._rollout)
        return self._rollout

    def _weigh(self, rollout: Rollout) -> None:
        """Give the steps their weights in the policy's objective, if they are not all 1."""
        if self.discount_gradient:
            steps = self._count_episode_steps(rollout.buffer.episode_starts)
            rollout.extras["step_weight"] = (self.gamma**steps).astype(np.float32)

    def _true_rewards(self, rollout: Rollout) -> np.ndarray:
        """The rewards without the bootstraps that the buffer's hold, normalised in both places."""
        buffer = rollout.buffer
        if not (rollout.truncations or self.normalize_rewards):
            return buffer.rewards
        bootstraps = np.zeros_like(buffer.rewards)
        for at, value in rollout.truncations.items():
            bootstraps[at] = self._bootstrap_factor() * value
        rewards = buffer.rewards - bootstraps
        if self.normalize_rewards:
            state = self._reward_statistics = self._reward_statistics or {}
            starts = buffer.episode_starts
            rewards = normalize_rewards(state, rewards, starts, rollout.mask, self.gamma)
            buffer.rewards[...] = rewards + bootstraps
        return rewards

    def _score_norms(self, rollout: Rollout) -> np.ndarray:
        norms = score_norms(self.actor, as_tensordict(rollout.masked_rows(), self.device))
        return norms.numpy(force=True).reshape(rollout.buffer.rewards.shape)
