"""A rollout: SB3's buffer, which callbacks may edit, and what that buffer has no place for."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.buffers import RolloutBuffer
from tensordict import TensorDict
from tensordict.utils import NestedKey

from pg_plugins.sb3.policies.context import ACTION_MASK, IS_INIT, MEMORY, STEP_INDEX

MASK = ("collector", "mask")
Arrays = dict[NestedKey, np.ndarray]
BUFFER_KEYS = {
    "actions": "action",
    "log_probs": "action_log_prob",
    "values": "state_value",
    "advantages": "advantage",
    "returns": "value_target",
}


@dataclass
class Rollout:
    """Every array is `[steps, envs, ...]`."""

    buffer: RolloutBuffer
    mask: np.ndarray | None = None  # which steps count, unless all do
    extras: Arrays = field(default_factory=dict)  # more entries for the loss
    # Where a time limit ended an episode, and the value of the state that it had reached.
    truncations: dict[tuple[int, int], float] = field(default_factory=dict)
    # What the critic was given for those states, and for the ones after the last step.
    final_inputs: dict[tuple[int, int], Sequence[np.ndarray]] = field(default_factory=dict)
    last_inputs: Sequence[np.ndarray] = ()
    is_private: bool = True  # whether only library code sees it, so that it may go in pieces
    squashed: np.ndarray | None = None  # the actions that "unsquashed_action" stands for
    observed: bool = False  # whether the observation normaliser has seen it

    def __post_init__(self) -> None:
        self._starts = self.buffer.episode_starts

    def describes(self, buffer: RolloutBuffer) -> bool:
        """False once other code has refilled or replaced the buffer."""
        return buffer is self.buffer and buffer.episode_starts is self._starts

    def observations(self) -> Arrays:
        observations: Any = self.buffer.observations
        if isinstance(observations, dict):
            return {("observation", key): self._by_step(x) for key, x in observations.items()}
        return {"observation": self._by_step(observations)}

    def context(self) -> Arrays:
        """The masks and the memory with which the policy acted, if it has any."""
        held, arrays = vars(self.buffer), {}
        if self.remembers:
            for name in MEMORY:
                states = held[name]
                arrays[name] = states.swapaxes(1, 2) if states.ndim == 4 else self._by_step(states)
            steps, envs = held["rewards"].shape
            starts = held["episode_starts"]
            arrays[IS_INIT] = (
                starts if starts.shape == (steps, envs) else self._by_step(starts, True)
            ) != 0
            arrays[STEP_INDEX] = np.arange(steps)[:, None] + (steps + 1) * np.arange(envs)
        if (masks := held.get("action_masks")) is not None:
            masks = masks if masks.ndim == 3 else self._by_step(masks)
            arrays[ACTION_MASK] = masks.astype(bool, copy=False)
        return arrays  # type: ignore[return-value]

    @property
    def remembers(self) -> bool:
        return MEMORY[0] in vars(self.buffer)

    def rows(self) -> Arrays:
        """Everything that a loss may read, as views with one row for each step of each env."""
        arrays = self.observations() | self.context()
        for name, key in BUFFER_KEYS.items():
            arrays[key] = self._by_step(getattr(self.buffer, name), name != "actions")
        if self.squashed is not None and not np.array_equal(self.squashed, arrays["action"]):
            self.squashed = None  # A callback has edited them.
            del self.extras["unsquashed_action"]
        return {key: flat(array) for key, array in (arrays | self.extras).items()}

    def masked_rows(self) -> Arrays:
        """`rows`, with the mask if there is one."""
        return self.rows() if self.mask is None else self.rows() | {MASK: self.mask.ravel()}

    def counted(self) -> np.ndarray:
        """The rows that count, in order."""
        return (
            np.arange(self.buffer.rewards.size) if self.mask is None else np.flatnonzero(self.mask)
        )

    def shuffled_rows(self) -> np.ndarray:
        """The rows that count, in the order that SB3's buffer or sb3-contrib's would draw them."""
        steps, envs = self.buffer.buffer_size, self.buffer.n_envs
        if self.remembers:  # Sequences stay whole, and only the places where batches cut them move.
            rows = np.roll(np.arange(steps * envs), -np.random.randint(steps * envs))
        else:
            rows = np.random.permutation(steps * envs)
        if envs > 1:
            rows = rows % steps * envs + rows // steps
        return rows if self.mask is None else rows[self.mask.ravel()[rows]]

    def mean(self, numbers: np.ndarray) -> float:
        """The mean of one number for each step, over the steps that count."""
        return float((numbers if self.mask is None else numbers[self.mask]).mean())

    def explained_variance(self) -> float:
        """``1 - Var[return - value] / Var[return]``, or NaN if the returns are all the same."""
        returns, values = self.buffer.returns, self.buffer.values
        if self.mask is not None:
            returns, values = (self._by_step(x, True)[self.mask] for x in (returns, values))
        spread = _sum_of_squares(returns)
        return 1 - _sum_of_squares(returns - values) / spread if spread else math.nan

    def _by_step(self, array: np.ndarray, is_number: bool = False) -> np.ndarray:
        buffer = self.buffer
        if not buffer.generator_ready:
            return array
        # `get` has put each env's steps end to end.
        array = array.reshape(buffer.n_envs, buffer.buffer_size, *array.shape[1:]).swapaxes(0, 1)
        return array[..., 0] if is_number else array


def _sum_of_squares(x: np.ndarray) -> float:
    # `np.var` takes longer than the rest of a short rollout's logging.
    centred = x.ravel() - math.fsum(x.ravel().tolist()) / x.size
    return float(centred.dot(centred))


def flat(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1, *array.shape[2:])


def as_tensordict(rows: Arrays, device: torch.device | None = None) -> TensorDict:
    """The rows, on the device if one is given. Those that are there already are not copied."""
    entries = {k: torch.from_numpy(x) if isinstance(x, np.ndarray) else x for k, x in rows.items()}
    return TensorDict(entries, [len(rows["action"])], device)


def padded_size(size: int) -> int:
    """The next power of two. Sizes that vary are rounded up, so that a few traces serve all."""
    return 1 << (size - 1).bit_length()
