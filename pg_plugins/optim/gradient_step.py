"""One first-order update of a loss module: loss, gradient, norm clip and optimiser step."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import compress
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from tensordict.utils import NestedKey
from torch import Tensor, nn

from pg_plugins.functional.errors import NotFinite
from pg_plugins.optim.averaging import GradientMean, Share
from pg_plugins.optim.backup import Backup
from pg_plugins.optim.batches import Arrays, WeightedBatches, as_arrays, as_tensordict
from pg_plugins.optim.gradient import FlatGradient, Used
from pg_plugins.optim.shown import ShownGradient
from pg_plugins.optim.stats import Stats, StatsQueue, checked, overflow
from pg_plugins.optim.traced_optimizer import TracedOptimizer
from pg_plugins.tracing import Traced, differentiate, threads_for
from pg_plugins.tracing.known import is_known
from pg_plugins.tracing.validation import unvalidated


class GradientStep:
    """Call it with a batch to take one step on the sum of a loss module's ``loss_*`` outputs.

    The result is that of ``backward``, ``clip_grad_norm_`` and ``optimizer.step``. The first two
    are traced. If the update overflows, the weights are put back and ``ValueError`` is raised.

    Args:
        loss_module: Any TorchRL loss.
        optimizer: Any torch optimiser.
        max_grad_norm: The gradient is scaled down to this norm.
        terms: Only these outputs are used and reported.
        trace: ``False`` runs everything through plain torch.
        ignored: See :class:`pg_plugins.tracing.Traced`.
        clipped: The module whose ``.grad`` the clip covers, even where the optimiser does not zero
            it. By default it covers this step's gradient of all the parameters.

    Attributes:
        held: A list to which parameters can be added that this step must not move.
    """

    _mean: GradientMean | None  # is made at first use, as only a run with several ranks needs it

    def __init__(
        self,
        loss_module: nn.Module,
        optimizer: torch.optim.Optimizer,
        *,
        max_grad_norm: float = math.inf,
        terms: Collection[str] | None = None,
        trace: bool = True,
        ignored: Collection[str] = (),
        clipped: nn.Module | None = None,
    ) -> None:
        self._clipped, self._unclipped = clipped, list[bool]()
        self._accumulates = False  # whether a clipped gradient is never zeroed
        self.loss_module, self.optimizer, self.max_grad_norm = loss_module, optimizer, max_grad_norm
        self._terms, self.trace, self._ignored = terms, trace, ignored
        self.held: list[Tensor] = []
        self._pending: tuple[Callable[[], None], Any] | None = None  # with the statistics so far
        self._ran_torch_backward = self._by_torch = self._may_stop = False
        self._lay_out(self._trainable())

    @property
    def status(self) -> dict[str, str]:
        """The path that the latest gradient and optimiser step took, and why."""
        reason = self._stepper.obstacle() if self.trace else "tracing is turned off"
        if not reason:
            by_torch = "torch must zero and clip the gradient"
            reason = by_torch if self._by_torch else self._stepper.refusal
        return {
            "gradient": self._latest.status,
            "optimizer": f"eager: {reason}" if reason else "fused",
        }

    @property
    def device(self) -> torch.device:
        """Where the parameters are."""
        return self._vector.device

    def __call__(self, batch: TensorDictBase) -> dict[str, float]:
        """Take the step. Returns the mean of each output, ``"loss"`` and ``"grad_norm"``."""
        with self.updating(batch.numel()):
            stats = self.gradient(as_arrays(batch), batch.ndim)
            self.apply()
        return dict(stats)

    @contextmanager
    def updating(self, batch_size: int, may_stop: bool = False) -> Iterator[None]:
        """Surrounds any number of `gradient` and `apply` calls, which stand or fall together.

        With `may_stop`, a gradient may be left unapplied, and `.grad` then keeps the one before.
        On an accelerator, reading a statistic inside the block makes the host wait for the device.
        """
        checks = nullcontext() if self._check() else unvalidated()  # in any islands
        self._backup.save()
        self._may_stop = may_stop
        try:
            with threads_for(batch_size * len(self._vector), self.trace), checks:
                yield
            if self._unread:
                self._unread.read()
            if not self._stepper.stayed_finite() and self._backup.overflowed():
                raise overflow("a weight is no longer finite")
        except NotFinite:
            self._roll_back()
            raise
        finally:
            is_whole, self._pending = self._pending is None, None
        if is_whole and not (self._by_torch or may_stop):
            self._shown.show(self._gradient.used)

    def gradient(self, batch: Arrays, batch_dims: int = 1) -> Stats:
        """Compute the loss of a batch, and as much of its gradient as is replayed, for `apply`."""
        self._latest = self._guard.alongside(self._differentiate, tuple(batch), batch_dims)
        return self._stats(self._latest.unchecked(*batch.values()))

    def over_rows(self, data: Arrays) -> Callable[[np.ndarray], Stats]:
        """`gradient`, as a function of which rows of `data` are the batch."""
        self._latest = self._guard.alongside(self._differentiate, tuple(data), 1)
        call = self._latest.over_rows(*data.values())
        return lambda rows: self._stats(call(rows))

    def over_pieces(self, pieces: WeightedBatches) -> Stats:
        """`gradient`, for the weighted mean of the losses of several batches."""
        gradient = self._gradient
        total, means = torch.zeros_like(gradient.vector), defaultdict[str, float](float)
        gradient.set_limit(math.inf)
        try:
            for share, piece in pieces:
                stats = self.gradient(piece)
                self._finish()
                for name, value in stats.items():
                    means[name] += share * value
                total.add_(gradient.vector, alpha=share)
        finally:
            self._set_clip(self._by_torch)
        return {**means, "grad_norm": gradient.store_clipped(total).item()}

    def over_ranks(self, share: Share, own: Iterator[Stats]) -> Stats:
        """`gradient`, for the mean over all ranks. The next item of `own` computes this rank's.

        An error on any rank is raised on all.
        """
        limit, self.max_grad_norm = self.max_grad_norm, math.inf  # The clip is of the mean.
        stats, error = dict[str, float](), None
        self._set_clip(self._by_torch)
        try:
            if share.weight:
                found = next(own)
                if self._finish():
                    self._stepper.check()
                stats = dict(found)
        except Exception as caught:
            error = caught
        finally:
            self.max_grad_norm = limit
            self._set_clip(self._by_torch)
        self._mean = self._mean or GradientMean(self._gradient)
        stats = self._mean(share, stats, error)
        return checked(stats | {"grad_norm": self._clipping.unchecked()[0].item()})

    def apply(self) -> None:
        """Step the optimiser with the latest gradient."""
        if is_real := self._finish():
            self._stepper.check()
        if self._by_torch:
            self._apply_by_torch()
        elif not (self.trace and self._stepper.step(self._gradient.used)):
            self._shown.show(self._gradient.used)
            self.optimizer.step()
        elif is_real or self._may_stop:
            self._shown.show(self._gradient.used)

    def _apply_by_torch(self) -> None:
        self.optimizer.zero_grad()
        self._gradient.accumulate()
        if self.max_grad_norm < math.inf:
            clipped = self._parameters if self._clipped is None else self._clipped.parameters()
            nn.utils.clip_grad_norm_(clipped, self.max_grad_norm)
        self.optimizer.step()

    def _owned(self) -> list[Tensor]:
        return [p for group in self.optimizer.param_groups for p in group["params"]]

    def _trainable(self) -> list[Tensor]:
        every = {id(p): p for p in (*self._owned(), *self.loss_module.parameters())}
        return [p for p in every.values() if not nn.parameter.is_lazy(p)]

    def _lay_out(self, parameters: list[Tensor]) -> None:
        self._parameters, self._laid_out = parameters, _layout(parameters)
        self._gradient = FlatGradient(parameters)
        self._vector = self._gradient.vector
        self._mean = None
        self._unread = StatsQueue() if self.trace and not self._vector.is_cpu else None
        self._stepper = TracedOptimizer(self.optimizer, self._gradient)
        self._shown = ShownGradient(parameters, self._vector)
        self._guard = Traced(  # It only watches. `alongside` gives it the functions to call.
            tuple,
            [self.loss_module, parameters, self.held, self._vector, self._gradient.limit],
            trains=True,
            ignored=self._ignored,
            device=self._vector.device,
            enabled=self.trace,
            stays_on_device=True,
        )
        self._latest, self._clipping = self._guard, self._guard.alongside(self._clip)

    def _check(self) -> bool:
        """Catch up with any changes. Returns whether this update is sure to be all replayed."""
        # No guard covers what only islands use.
        is_unchanged = self._guard.check() & self._stepper.check()
        is_as_before = is_unchanged and not self._ran_torch_backward
        if not is_as_before:
            self._ran_torch_backward = False
            if _layout(parameters := self._trainable()) != self._laid_out:
                self._lay_out(parameters)
            # Where an overflow is noticed only at the end, it has reached the optimiser's state.
            state = self._optimizer_state() if self._unread else []
            buffers = [x for x in self.loss_module.buffers() if not nn.parameter.is_lazy(x)]
            self._backup = Backup(self._parameters, [*buffers, *state])
            if self._clipped is not None:
                clipped = _trained(self._clipped.parameters())
                self._accumulates = not clipped <= _trained(self._owned())
                self._unclipped = [id(p) not in clipped for p in self._parameters]
        stock = is_known(nn.utils.clip_grad_norm_) and is_known(self.optimizer.zero_grad)
        self._set_clip(by_torch=self._accumulates or not stock)
        return is_as_before

    def _set_clip(self, by_torch: bool) -> None:
        self._by_torch = by_torch
        self._gradient.set_limit(math.inf if by_torch else self.max_grad_norm)

    def _differentiate(
        self, keys: Sequence[NestedKey], batch_dims: int, *tensors: Tensor
    ) -> tuple[Tensor, tuple[str, ...], Used, Any]:
        outputs = dict(self.loss_module(as_tensordict(keys, tensors, batch_dims)).items())
        if self._terms is not None:
            owed = [name for name in self._terms if name in outputs or name.startswith("loss_")]
            outputs = {name: outputs[name] for name in owed}
        losses = {name: x for name, x in outputs.items() if name.startswith("loss_")}
        if shaped := [name for name, x in losses.items() if x.numel() != 1]:
            raise ValueError(f"Each loss must be one number, but {shaped} are not.")
        loss: Any = sum(x.reshape(()) for x in losses.values())

        held = set(map(id, self.held))
        free = [None if id(p) in held else p for p in self._parameters]
        gradients, rest = differentiate(loss, free)
        if rest is not None and not self._vector.is_cpu:  # Its statistics are read later.
            gradients, rest = self._gradient.given_by(rest, self.held), None
        used, vector = tuple(x is not None for x in gradients), self._gradient.joined(gradients)
        if rest is None:
            norm = self._gradient.store_clipped(vector)
        else:  # The clip must wait for the rest.
            norm = self._vector.copy_(vector).real.new_zeros(())

        stats = dict(_named_tensors(outputs)) | {"loss": loss, "grad_norm": norm}
        numbers = torch.stack([_mean(x.detach().to(norm.dtype)) for x in stats.values()])
        return numbers, tuple(stats), used, rest

    def _finish(self) -> bool:
        """Run the part of the backward pass that is not replayed. Returns whether there was one.

        It waits until now because an update that stops early never runs it.
        """
        if self._pending is None:
            return False
        (rest, stats), self._pending, self._ran_torch_backward = self._pending, None, True
        self._gradient.add(self._gradient.given_by(rest, self.held))
        if any(compress(self._gradient.used, self._unclipped)):
            self._set_clip(by_torch=True)
        stats["grad_norm"] = self._clipping.unchecked()[0].item()
        checked(stats)
        return True

    def _clip(self) -> tuple[Tensor]:
        return (self._gradient.store_clipped(self._vector),)

    def _stats(self, outputs: Sequence[Any]) -> Stats:
        numbers, names, self._gradient.used, rest = outputs
        if self._unread:
            return self._unread.add(names, numbers)
        stats = checked(dict(zip(names, numbers.tolist(), strict=True)))
        self._pending = rest and (rest, stats)
        return stats

    def _roll_back(self) -> None:
        self._backup.restore()
        if not all(x.isfinite().all() for x in self._optimizer_state()):
            self.optimizer.state.clear()

    def _optimizer_state(self) -> list[Tensor]:
        entries = [x for state in self.optimizer.state.values() for x in state.values()]
        return [x for x in entries if isinstance(x, Tensor)]


def _named_tensors(outputs: Any, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    for name, x in outputs.items():
        if isinstance(x, Tensor):
            yield prefix + name, x
        elif isinstance(x, TensorDictBase):
            yield from _named_tensors(x, f"{prefix}{name}/")


def _mean(x: Tensor) -> Tensor:
    return x.reshape(()) if x.numel() == 1 else x.mean()


def _trained(parameters: Iterable[Tensor]) -> set[int]:
    return {id(parameter) for parameter in parameters if parameter.requires_grad}


def _layout(parameters: Sequence[Tensor]) -> list[Hashable]:
    """What the flat gradient depends on. Its dtype is that of the parameters that are trained."""
    return [
        (id(p), p.shape, p.dtype, p.device, p.dtype != torch.float32 and p.requires_grad)
        for p in parameters
    ]
