"""The loop over epochs and minibatches."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from tensordict import TensorDictBase
from torch import nn

from pg_plugins.functional.transfers import on_device
from pg_plugins.objectives import PolicyLoss
from pg_plugins.optim import GradientStep
from pg_plugins.optim.batches import Arrays
from pg_plugins.optim.stats import Stats
from pg_plugins.ranks import ALONE, Ranks
from pg_plugins.training.batching import SplitBatch, end_to_end, padded, piece_size, take
from pg_plugins.training.rollout import STEP_INDEX, Rollout
from pg_plugins.training.sequences import Sequences
from pg_plugins.training.sharing import shared

_MAX_UPLOAD_BYTES = 2**30  # A larger rollout goes to an accelerator one minibatch at a time.


class Statistics(dict[str, float]):
    """The mean over an update's minibatches of each number that the loss returned.

    Attributes:
        epochs: For each epoch, the numbers of each of its minibatches.
        stopped_early: Whether ``target_kl`` ended the update.
    """

    def __init__(self, epochs: list[list[Stats]], stopped_early: bool) -> None:
        self.epochs, self.stopped_early = epochs, stopped_early
        history = [stats for epoch in epochs for stats in epoch]
        for name in history[0] if history else ():
            self[name] = sum([stats[name] for stats in history]) / len(history)
        if stopped_early:  # The last gradient was not applied, and may not have been computed.
            norms = [stats["grad_norm"] for stats in history[:-1]]
            self["grad_norm"] = sum(norms) / max(len(norms), 1)


class Learner:
    """Goes through a rollout in epochs of shuffled minibatches, and takes a step on each.

    Args:
        step: Holds the loss and the optimiser.
        is_row_wise: Tells whether a loss is a mean of terms that depend on one row each. If so, a
            large batch of images goes through it in pieces, which saves memory.

    Attributes:
        ranks: The processes that update together. Each adds its own rows to every minibatch.
    """

    ranks: Ranks = ALONE

    def __init__(
        self, step: GradientStep, is_row_wise: Callable[[nn.Module], bool] = lambda loss: False
    ) -> None:
        self.step, self._is_row_wise = step, is_row_wise

    @property
    def status(self) -> dict[str, str]:
        """The path that each stage of the latest update took, and why."""
        return self.step.status

    def update(
        self,
        rollout: Any,
        n_epochs: int = 1,
        batch_size: int | None = None,
        *,
        target_kl: float | None = None,
        between_epochs: Callable[[], Any] = lambda: None,
    ) -> Statistics:
        """Learn from a rollout. If the update overflows, all of its steps are undone.

        Args:
            rollout: A :class:`Rollout`, or a tensordict of any shape, with its advantages. If the
                networks are recurrent, a tensordict's minibatches keep its steps in order.
            n_epochs: How many times to go through it.
            batch_size: The rows of a minibatch. ``None`` is the whole rollout.
            target_kl: Stop at the first minibatch whose ``"kl_approx"`` is over 1.5 times this.
            between_epochs: Is called before each epoch but the first. It may return a rollout to
                go on with, such as one with new advantages.
        """
        rollout, epochs = self._checked(rollout, n_epochs, batch_size), list[list[Stats]]()
        too_far, gradients = False, self._gradients if self.ranks.size == 1 else self._over_ranks
        with self.step.updating(batch_size or rollout.size, may_stop=target_kl is not None):
            data = self._rows(rollout)
            gradient_of = self.step.over_rows(data)
            while len(epochs) < n_epochs and not too_far:
                if epochs and (renewed := between_epochs()) is not None:
                    data = self._rows(rollout := self._checked(renewed, n_epochs, batch_size))
                    gradient_of = self.step.over_rows(data)
                epochs.append([])
                for stats in gradients(rollout, data, gradient_of, batch_size):
                    epochs[-1].append(stats)
                    if too_far := target_kl is not None and _kl_of(stats) > 1.5 * target_kl:
                        break
                    self.step.apply()
        return Statistics(epochs, too_far)

    def _gradients(
        self,
        rollout: Rollout,
        data: Arrays,
        gradient_of: Callable[..., Stats],
        batch_size: int | None,
    ) -> Iterator[Stats]:
        """Computes the gradient of each minibatch of one epoch, and yields its numbers."""
        if (batches := rollout.own_minibatches(batch_size)) is not None:
            return (self.step.gradient(batch, rollout.batch_dims) for batch in batches)
        rows = rollout.counted(rollout.shuffled_rows())
        return self._in_order(rollout, data, gradient_of, batch_size, rows)

    def _over_ranks(
        self, rollout: Rollout, data: Arrays, _: Callable[..., Stats], batch_size: int | None
    ) -> Iterator[Stats]:
        """As `_gradients`. Each minibatch is joined to the one in its place on the other ranks."""
        step, loss = self.step, self.step.loss_module
        if (drawn := rollout.own_minibatches(batch_size)) is None:
            rows = rollout.counted(rollout.shuffled_rows())
            size = batch_size or len(rows) or 1
            batches = [rows[start : start + size] for start in range(0, len(rows), size)]
            shares, data = shared(self.ranks, loss, data, batches)
            own = self._in_order(rollout, data, step.over_rows(data), batch_size, rows)
        else:
            data, batches = end_to_end(list(drawn))
            shares, data = shared(self.ranks, loss, data, batches)
            own = (step.gradient(take(data, batch)) for batch in batches)
        return (step.over_ranks(share, own) for share in shares)

    def _in_order(
        self,
        rollout: Rollout,
        data: Arrays,
        gradient_of: Callable[..., Stats],
        batch_size: int | None,
        rows: np.ndarray,
    ) -> Iterator[Stats]:
        step = self.step
        size = batch_size or len(rows)
        is_large = piece_size(data.values(), size) is not None
        if batch_size is None and rollout.mask is None and rollout.is_private and not is_large:
            yield step.gradient(data)
            return
        for start in range(0, len(rows), size or 1):
            batch = rows[start : start + size]
            if is_large and (pieces := self._split(rollout, data, batch)):
                yield step.over_pieces(pieces)
            elif rollout.mask is None or len(batch) == batch_size:
                yield gradient_of(batch)
            else:  # Its size differs from rollout to rollout, and each size would be traced.
                yield step.gradient((padded if self._may_pad(data) else take)(data, batch))

    def _split(self, rollout: Rollout, data: Arrays, rows: np.ndarray) -> SplitBatch | None:
        """The batch as pieces, if it is large and the result is sure to be the same."""
        loss, size = self.step.loss_module, piece_size(data.values(), len(rows))
        is_safe = rollout.is_private and self.step.device.type == "cpu"
        if size and is_safe and self._is_row_wise(loss):
            return SplitBatch(loss, data, rows, size)
        return None

    def _may_pad(self, data: Arrays) -> bool:
        """Repeated rows would disturb a batch's statistics, and the order of its sequences."""
        loss = self.step.loss_module
        if STEP_INDEX in data or not (isinstance(loss, PolicyLoss) and loss.ignores_padding):
            return False
        return not any(hasattr(layer, "running_mean") for layer in loss.modules())

    def _rows(self, rollout: Rollout) -> Arrays:
        data, device = rollout.rows(), self.step.device
        if device.type == "cpu" or sum(x.nbytes for x in data.values()) > _MAX_UPLOAD_BYTES:
            return data
        return {key: on_device(entry, device) for key, entry in data.items()}

    def _checked(self, data: Rollout | TensorDictBase, n_epochs: int, size: int | None) -> Rollout:
        if isinstance(data, Rollout):
            return data
        if n_epochs < 0 or (size is not None and size < 1):
            raise ValueError(f"Expected n_epochs >= 0 and batch_size >= 1, got {n_epochs}, {size}.")
        # The loss would estimate a missing advantage from rows that are out of order.
        loss = self.step.loss_module
        key = getattr(getattr(loss, "tensor_keys", None), "advantage", None)
        if key is not None and key not in data:
            raise KeyError(f"The rollout has no {key!r}: run an estimator on it first.")
        is_recurrent = "is_init" in data and "is_init" in getattr(loss, "in_keys", ())
        return Sequences.of_tensordict(data) if is_recurrent else Rollout.of(data)


def _kl_of(stats: Stats) -> float:
    if "kl_approx" not in stats:
        raise KeyError("`target_kl` needs a loss that returns 'kl_approx', as PPO's do.")
    return stats["kl_approx"]
