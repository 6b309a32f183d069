"""Computes a rollout's values and log-probabilities in one pass, in place of one at each step."""

from collections.abc import Sequence

import numpy as np
from stable_baselines3.common.buffers import RolloutBuffer

from pg_plugins.sb3.policy_calls import PolicyCalls
from pg_plugins.sb3.rollouts.rollout import flat


class LaterEvaluation:
    """Only for a policy of library code, whose rows do not depend on each other.

    Args:
        masks: Like those of each step, if the policy takes any.
        meddles: Whether the env may change the policy or the actions, so that copies are needed.
    """

    def __init__(
        self,
        calls: PolicyCalls,
        buffer: RolloutBuffer,
        masks: np.ndarray | None,
        meddles: bool,
    ) -> None:
        self._calls, self._buffer = calls, buffer
        # An env may edit the actions that it is given, and the buffer gets them afterwards.
        self._actions = np.zeros_like(buffer.actions) if meddles else buffer.actions
        self.takes_notes = meddles or masks is not None
        self._masks = [] if masks is None else [np.ones((len(buffer.actions), *masks.shape), bool)]
        self._live = calls.memory if meddles else []
        self._copies = list(map(bytearray, self._live))

    def is_possible(self) -> bool:
        calls, shape = self._calls, self._actions.shape
        if shape not in calls.evaluable:
            calls.evaluable[shape] = calls.row_wise and calls.can_evaluate(*self._inputs([]))
        return calls.evaluable[shape]

    def note(self, actions: np.ndarray, masks: Sequence[np.ndarray]) -> None:
        self._actions[self._buffer.pos] = actions.reshape(len(actions), -1)
        if masks:
            self._masks[0][self._buffer.pos] = masks[0]

    def is_current(self) -> bool:
        """Whether the policy is as it was at the start."""
        return self._copies == self._live and self._calls.forward.holds()

    def results(self, unsquashed: Sequence[np.ndarray]) -> list[np.ndarray]:
        """For every row of the buffer, and for the policy as it was at the start."""
        changed = [] if self._copies == self._live else list(map(bytes, self._live))
        for live, copy, _ in zip(self._live, self._copies, changed, strict=False):
            live[:] = copy
        try:
            results = self._calls.evaluate(*self._inputs(unsquashed))
        finally:
            for live, present in zip(self._live, changed, strict=False):
                live[:] = present
        return [result.reshape(self._actions.shape[:2]) for result in results]

    def _inputs(self, unsquashed: Sequence[np.ndarray]) -> list[np.ndarray]:
        inputs = [*self._calls.parts(self._buffer.observations), *self._masks, self._actions]
        if self._calls.squashes:
            inputs.append(np.zeros(self._actions.shape, np.float32))
            inputs[-1][: len(unsquashed)] = np.reshape(unsquashed, (-1, *self._actions.shape[1:]))
        return list(map(flat, inputs))
