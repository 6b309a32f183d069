"""Feeds a rollout to a gradient step, one minibatch at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.nn.modules.batchnorm import _BatchNorm

from pg_plugins.functional.transfers import on_device
from pg_plugins.optim import GradientStep
from pg_plugins.optim.stats import Stats
from pg_plugins.sb3.inspection import is_stock
from pg_plugins.sb3.policies.context import ACTION_MASK
from pg_plugins.sb3.rollouts.images import in_pieces, piece_size
from pg_plugins.sb3.rollouts.on_device import DeviceRollout
from pg_plugins.sb3.rollouts.rollout import MASK, Arrays, Rollout, padded_size

_MAX_UPLOAD_BYTES = 2**30  # A larger rollout goes to an accelerator one minibatch at a time.


class Minibatches:
    """Iterate for one epoch's gradients. Call `step.apply()` for each that should count.

    A `batch_size` of None makes the whole rollout one batch.
    """

    def __init__(self, step: GradientStep, rollout: Rollout, batch_size: int | None) -> None:
        self._step, self._rollout, self._batch_size = step, rollout, batch_size
        self._data = rollout.rows()
        count = batch_size or len(self._data["action"])
        self._large = rollout.is_private and piece_size(self._data.values(), count) is not None
        if step.device.type != "cpu":
            fits = sum(x.nbytes for x in self._data.values()) <= _MAX_UPLOAD_BYTES
            self._data |= {k: on_device(x, step.device) for k, x in self._data.items() if fits}  # type: ignore[misc]

    def __iter__(self) -> Iterator[Stats]:
        rollout, step, data = self._rollout, self._step, self._data
        is_whole = self._batch_size is None and rollout.mask is None
        if not is_stock(rollout.buffer, "get", "_get_samples", "to_torch", "swap_and_flatten"):
            yield from map(step.gradient, self._from_custom_buffer())
        elif is_whole and isinstance(rollout, DeviceRollout):
            yield step.gradient(data)
        elif is_whole and rollout.is_private and not self._large:
            # The order makes no difference, but other code may see that SB3 draws one.
            np.random.shuffle(np.empty(rollout.buffer.rewards.size))
            yield step.gradient(data)
        else:
            rows, gradient = rollout.shuffled_rows(), step.over_rows(data)
            size = self._batch_size or len(rows)
            for start in range(0, len(rows), size):
                batch = rows[start : start + size]
                if self._large and (pieces := in_pieces(step.loss_module, data, batch)):
                    yield step.over_pieces(pieces)
                    continue
                # Sequences are never traced, so their batches may as well have any size.
                regular = (
                    rollout.mask is None or len(batch) == self._batch_size or rollout.remembers
                )
                yield gradient(batch) if regular else step.gradient(self._padded(batch))

    def _padded(self, rows: np.ndarray) -> Arrays:
        """A batch whose size differs from rollout to rollout, with masked repeats at its end."""
        if any(isinstance(module, _BatchNorm) for module in self._step.loss_module.modules()):
            return self._take(rows)
        size = padded_size(len(rows))
        return self._take(np.resize(rows, size)) | {MASK: np.arange(size) < len(rows)}

    def _take(self, rows: Any) -> Arrays:
        if not isinstance(self._data["action"], np.ndarray):
            rows = on_device(rows, self._step.device)
        return {key: array[rows] for key, array in self._data.items()}

    def _from_custom_buffer(self) -> Iterator[Arrays]:
        rollout = self._rollout
        extras = [*rollout.extras.keys() - {"unsquashed_action"}, *rollout.context()]
        if has_masks := hasattr(rollout.buffer, "mask_dims"):  # sb3-contrib's
            extras.remove(ACTION_MASK)
        if needed := [*extras, *([] if rollout.mask is None else ["mask of steps"])]:
            raise ValueError(
                f"{type(rollout.buffer).__name__} draws its own minibatches, which lack the "
                f"{needed[0]} that this model needs. Use a buffer with the stock `get`."
            )
        for sample in rollout.buffer.get(self._batch_size):
            seen: Any = sample.observations
            parts = seen.items() if isinstance(seen, dict) else ()
            batch: dict[Any, Any] = {("observation", key): x for key, x in parts} or {
                "observation": seen
            }
            batch |= {"action": sample.actions, "action_log_prob": sample.old_log_prob}
            batch |= {"state_value": sample.old_values, "advantage": sample.advantages}
            batch["value_target"] = sample.returns
            if has_masks:
                batch[ACTION_MASK] = sample.action_masks.bool()  # type: ignore[attr-defined]
            yield {key: x.numpy(force=True) for key, x in batch.items()}
