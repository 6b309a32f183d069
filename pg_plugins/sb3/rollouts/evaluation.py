"""Computes a rollout's values and log-probabilities in one pass, in place of one at each step."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer

from pg_plugins.sb3.policy_calls import PolicyCalls
from pg_plugins.training.rollout import flat

_MAX_ENVS = 32  # With more, a step is a large enough batch by itself.
_PLAIN_FLOATS = (np.float32, np.float64)


class BatchedEvaluation:
    """Only for a policy of library code, whose rows do not depend on each other.

    Args:
        masks: Like those of each step, if the policy takes any.
        user_env: Whether the env may change the policy or the actions, so that copies are needed.
    """

    def __init__(
        self, calls: PolicyCalls, buffer: RolloutBuffer, masks: Any, user_env: bool
    ) -> None:
        self._calls, self._buffer = calls, buffer
        # An env may edit the actions that it is given, and the buffer gets them afterwards.
        self._actions = np.zeros_like(buffer.actions) if user_env else buffer.actions
        self.copies_inputs = user_env or masks is not None
        self._masks = [] if masks is None else [np.ones((len(buffer.actions), *masks.shape), bool)]
        self._blocks = calls.weight_blocks if user_env else []
        self._view_weights()
        self._weights_at_start = list(map(bytearray, self._weights))

    @classmethod
    def if_possible(
        cls, calls: PolicyCalls, buffer: RolloutBuffer, observation: Any, masks: Any, user_env: bool
    ) -> Self | None:
        """None if it would be no quicker, or if anything could tell the difference."""
        if not (buffer.n_envs <= _MAX_ENVS and calls.row_wise and calls.is_small):
            return None
        # A buffer of a narrower type would round what the policy saw or did.
        exact = buffer.actions.dtype in _PLAIN_FLOATS or type(buffer.action_space) is not spaces.Box
        for stored, seen in zip(*map(calls.parts, (buffer.observations, observation)), strict=True):
            exact &= stored.dtype in (seen.dtype, *_PLAIN_FLOATS)
        later = cls(calls, buffer, masks, user_env)
        return later if exact and later._can_evaluate() else None

    def note(self, actions: np.ndarray, masks: Sequence[np.ndarray]) -> None:
        """Keep a step's actions and masks, before the env gets them."""
        self._actions[self._buffer.pos] = actions.reshape(len(actions), -1)
        if masks:
            self._masks[0][self._buffer.pos] = masks[0]

    def is_current(self, calls: PolicyCalls) -> bool:
        """Whether the policy of these calls is the one at the start, and unchanged."""
        is_in_place = calls is self._calls and calls.forward.holds()
        return is_in_place and self._weights_at_start == self._weights

    def fill(self, unsquashed: Sequence[np.ndarray], has_values: bool) -> None:
        """Write the buffer's values and log-probabilities, for the policy at the start."""
        if has_values and not self._can_evaluate():
            return
        buffer = self._buffer
        results = self._evaluate(unsquashed)
        for stored, result in zip((buffer.values, buffer.log_probs), results, strict=True):
            # The two ways differ in rounding, and a callback that only watches must not change
            # the run. So a step keeps its own number only where a callback has changed something.
            if has_values:
                same = np.abs(result - stored) <= 1e-5 * (1 + np.abs(stored))
                result = np.where(same, result, stored)
            stored[...] = result

    def _can_evaluate(self) -> bool:
        calls, shape = self._calls, self._actions.shape
        if shape not in calls.evaluable:
            calls.evaluable[shape] = calls.row_wise and calls.can_evaluate(*self._inputs([]))
        return calls.evaluable[shape]

    def _view_weights(self) -> None:
        self._weights = [block.numpy().data for block in self._blocks]
        self._addresses = [block.data_ptr() for block in self._blocks]

    def _evaluate(self, unsquashed: Sequence[np.ndarray]) -> list[np.ndarray]:
        # `share_memory` moves a weight and frees its old place, which nothing may then touch.
        if self._addresses != [block.data_ptr() for block in self._blocks]:
            self._view_weights()
            self._calls.check()
        weights, at_start = self._weights, self._weights_at_start
        changed = [] if at_start == weights else list(map(bytes, weights))
        for live, old, _ in zip(weights, at_start, changed, strict=False):
            live[:] = old
        try:
            results = self._calls.evaluate(*self._inputs(unsquashed))
        finally:
            for live, new in zip(weights, changed, strict=False):
                live[:] = new
        return [result.reshape(self._actions.shape[:2]) for result in results]

    def _inputs(self, unsquashed: Sequence[np.ndarray]) -> list[np.ndarray]:
        inputs = [*self._calls.parts(self._buffer.observations), *self._masks, self._actions]
        if self._calls.squashes:
            inputs.append(np.zeros(self._actions.shape, np.float32))
            inputs[-1][: len(unsquashed)] = np.reshape(unsquashed, (-1, *self._actions.shape[1:]))
        return list(map(flat, inputs))
