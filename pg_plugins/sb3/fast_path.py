"""Connects a model's parts to their traced forms, which are made at first use and never saved."""

from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch

from pg_plugins.objectives import PolicyLoss
from pg_plugins.optim import GradientStep, NaturalGradientStep
from pg_plugins.sb3.collecting import Collecting
from pg_plugins.sb3.device_calls import DeviceCalls
from pg_plugins.sb3.inspection import is_stock
from pg_plugins.sb3.parts import Parts
from pg_plugins.sb3.policy_calls import SCRATCH, PolicyCalls
from pg_plugins.sb3.predicting import predict
from pg_plugins.sb3.rollouts.estimation import Estimation


@dataclass
class _Traces:
    enabled: bool
    calls: PolicyCalls | None = None
    # One of the policy's weights, and where it was when `calls` was made.
    placed: tuple[torch.Tensor, torch.device] = torch.empty(0, device="cpu"), torch.device("cpu")
    rollout: str | None = None  # the path of the latest one, if its env is on an accelerator
    learning: bool = False  # Outside `learn`, a rollout's caller expects it in the buffer.
    first_update: bool = False  # whether a new call of `learn` has yet to make one
    estimation: Estimation | None = None
    step: GradientStep | None = None
    actor_step: NaturalGradientStep | None = None


class FastPath(Collecting, Parts):
    trace: bool
    _traces: _Traces | None = None

    @property
    def fast_path(self) -> dict[str, str]:
        """Each stage that has run: "traced" and any islands, "fused", or "eager" and why."""
        traces = self._current_traces()
        report = {"rollout": traces.rollout} if traces.rollout else {}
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
        return [*super()._excluded_save_params(), "_traces"]

    def _current_traces(self) -> _Traces:
        if self._traces is None or self._traces.enabled != self.trace:
            self._traces = _Traces(self.trace)
        return self._traces

    def _policy_calls(self) -> PolicyCalls:
        traces, policy = self._current_traces(), self._trained_policy()
        weight, device = traces.placed
        if traces.calls is None or traces.calls.policy is not policy or weight.device != device:
            traces.placed = next(policy.parameters(), weight), policy.device
            kind = DeviceCalls if self.trace and policy.device.type != "cpu" else PolicyCalls
            # Another `train` would compare exact log-probabilities with `evaluate_actions`'s.
            traces.calls = kind(policy, self.trace, unsquashed=is_stock(self, "train"))
        return traces.calls

    def _gradient_step(self, *terms: str) -> GradientStep:
        """The step on the model's loss, or on the named `terms` alone, with its optimiser."""
        traces, loss, optimizer = self._current_traces(), self.loss_module, self.policy.optimizer
        step = traces.step
        if step is None or step.loss_module is not loss or step.optimizer is not optimizer:
            clipped = None if terms else self._trained_policy()  # as in SB3's `train`
            step = traces.step = GradientStep(
                loss,
                optimizer,
                terms=terms or None,
                trace=self.trace,
                ignored=SCRATCH,
                clipped=clipped,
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
