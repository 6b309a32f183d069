"""Stable-Baselines3's buffer as a `Rollout`."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import RolloutBuffer

from pg_plugins.functional.transfers import on_host
from pg_plugins.optim.batches import Arrays
from pg_plugins.sb3.inspection import is_stock
from pg_plugins.sb3.policies.context import ACTION_MASK, IS_INIT, MEMORY
from pg_plugins.sb3.rollouts.time_limits import TimeLimits
from pg_plugins.training.rollout import STEP_INDEX, Rollout

# A loss's key for each of the buffer's arrays, and the name of that array in a sampled minibatch.
_NAMES = {
    "action": ("actions", "actions"),
    "action_log_prob": ("log_probs", "old_log_prob"),
    "state_value": ("values", "old_values"),
    "advantage": ("advantages", "advantages"),
    "value_target": ("returns", "returns"),
}


@dataclass(eq=False, kw_only=True)
class BufferRollout(Rollout):
    """The buffer is read afresh at each use, since callbacks may edit it.

    `entries` holds what the buffer has no place for. While the rollout is on an accelerator, that
    is everything but the rewards and the starts of episodes.

    Attributes:
        last_inputs: What the critic was given for the states after the last step.
        last_values: The values of those states.
        last_starts: The envs in which those states continue no episode.
        squashed: A copy of squashed actions, by which to notice that a callback has edited them.
        observed: Whether the statistics of observations have taken in this rollout.
    """

    buffer: RolloutBuffer
    time_limits: TimeLimits = field(default_factory=TimeLimits)
    last_inputs: Sequence[np.ndarray] = ()
    last_values: Any = None
    last_starts: Any = None
    squashed: np.ndarray | None = None
    observed: bool = False

    def __post_init__(self) -> None:
        self._starts = self.buffer.episode_starts

    def is_current_for(self, buffer: RolloutBuffer) -> bool:
        """False once other code has refilled or replaced the buffer."""
        return buffer is self.buffer and buffer.episode_starts is self._starts

    @property
    def size(self) -> int:
        return self.buffer.rewards.size

    @property
    def is_on_device(self) -> bool:
        return "action" in self.entries

    def steps(self) -> Arrays:
        steps = self._in_buffer() | self.context()
        if self.squashed is not None and not np.array_equal(self.squashed, steps["action"]):
            self.squashed = None  # A callback has edited the actions.
            del self.entries["unsquashed_action"]
        return steps | self.entries

    def context(self) -> Arrays:
        """The masks and the memory with which the policy acted, if it has any."""
        held, arrays = vars(self.buffer), Arrays()
        if MEMORY[0] in held:
            for name in MEMORY:
                states = held[name]
                arrays[name] = states.swapaxes(1, 2) if states.ndim == 4 else self._by_step(states)
            starts, (steps, envs) = held["episode_starts"], held["rewards"].shape
            starts = starts if starts.shape == (steps, envs) else self._by_step(starts)[..., 0]
            arrays[IS_INIT] = starts != 0
            arrays[STEP_INDEX] = np.arange(steps)[:, None] + (steps + 1) * np.arange(envs)
        if (masks := held.get("action_masks")) is not None:
            masks = masks if masks.ndim == 3 else self._by_step(masks)
            arrays[ACTION_MASK] = masks.astype(bool, copy=False)
        return arrays

    def shuffled_rows(self) -> np.ndarray:
        """The order in which Stable-Baselines3's buffer, or sb3-contrib's, would draw the rows."""
        steps, envs = self.buffer.buffer_size, self.buffer.n_envs
        if MEMORY[0] in vars(self.buffer):  # Only the places where batches cut sequences move.
            rows = np.roll(np.arange(steps * envs), -np.random.randint(steps * envs))
        else:
            rows = np.random.permutation(steps * envs)
        return rows % steps * envs + rows // steps if envs > 1 else rows

    def own_minibatches(self, batch_size: int | None) -> Iterator[Arrays] | None:
        """A buffer of the user's may draw its own."""
        if is_stock(self.buffer, "get", "_get_samples", "to_torch", "swap_and_flatten"):
            return None
        needed = [*self.entries.keys() - {"unsquashed_action"}, *self.context()]
        if hasattr(self.buffer, "mask_dims"):  # sb3-contrib's, whose minibatches have the masks
            needed.remove(ACTION_MASK)
        if needed or self.mask is not None:
            raise ValueError(
                f"{type(self.buffer).__name__} draws its own minibatches, which lack the "
                f"{[*needed, 'mask of steps'][0]} that this model needs. Use a buffer with the "
                "stock `get`."
            )
        return map(self._sampled, self.buffer.get(batch_size))

    def explained_variance(self) -> float:
        """``1 - Var[return - value] / Var[return]``, or NaN if the returns are all the same."""
        returns, values = self.buffer.returns, self.buffer.values
        if self.mask is not None or self.is_on_device:
            steps, counted = self.steps(), ... if self.mask is None else self.mask
            returns, values = (on_host(steps[k])[counted] for k in ("value_target", "state_value"))
        spread = _sum_of_squares(returns)
        return 1 - _sum_of_squares(returns - values) / spread if spread else math.nan

    def move_to_buffer(self) -> None:
        """Bring a rollout that is on an accelerator to the host."""
        self.entries = on_host(self.entries)
        for key, array in self._in_buffer().items():
            array[...] = self.entries.pop(key)

    def _in_buffer(self) -> Arrays:
        buffer = self.buffer
        arrays = _by_key(buffer.observations)
        arrays |= {key: getattr(buffer, name) for key, (name, _) in _NAMES.items()}
        if buffer.generator_ready:  # Its `get` has also given each number an axis of its own.
            arrays = {key: self._by_step(array) for key, array in arrays.items()}
            arrays |= {key: arrays[key][..., 0] for key in _NAMES if key != "action"}
        return arrays

    def _by_step(self, array: np.ndarray) -> np.ndarray:
        """Undoes the buffer's `get`, which puts each env's steps end to end."""
        shape = self.buffer.n_envs, self.buffer.buffer_size, *array.shape[1:]
        return array.reshape(shape).swapaxes(0, 1)

    def _sampled(self, sample: Any) -> Arrays:
        batch = _by_key(sample.observations)
        batch |= {key: getattr(sample, name) for key, (_, name) in _NAMES.items()}
        if hasattr(self.buffer, "mask_dims"):
            batch[ACTION_MASK] = sample.action_masks.bool()
        return on_host(batch)


def _by_key(observations: Any) -> Arrays:
    if isinstance(observations, dict):
        return {("observation", key): part for key, part in observations.items()}
    return {"observation": observations}


def _sum_of_squares(x: np.ndarray) -> float:
    # `np.var` takes longer than the rest of a short rollout's logging.
    centred = x.ravel() - float(np.add.reduce(x, None, np.float64)) / x.size
    return float(centred.dot(centred))
