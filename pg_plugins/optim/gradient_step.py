"""One first-order update of a loss module: loss, gradient, norm clip and optimiser step."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from tensordict.utils import NestedKey
from torch import Tensor, nn

from pg_plugins.optim.backup import Backup
from pg_plugins.optim.batches import Arrays, as_arrays, as_batch
from pg_plugins.optim.captured import CapturedOptimizer
from pg_plugins.optim.flat import FlatOptimizer, Used, views
from pg_plugins.optim.pieces import Shares
from pg_plugins.optim.stats import Stats, StatsQueue, checked, overflow
from pg_plugins.tracing import Traced, threads_for
from pg_plugins.tracing.graphs import Captured


class GradientStep:
    """Call it with a batch to take one step on the sum of a loss module's ``loss_*`` outputs.

    The result is that of ``backward``, ``clip_grad_norm_`` and ``optimizer.step``. The first two
    are traced, and on CUDA all three are captured as graphs. If the update overflows, the weights
    are put back and ``ValueError`` is raised.

    Args:
        loss_module: Any TorchRL loss.
        optimizer: Any torch optimiser.
        max_grad_norm: The gradient is scaled down to this norm.
        terms: Only these outputs are used and reported.
        trace: ``False`` runs everything through plain torch.
        ignored: See :class:`pg_plugins.tracing.Traced`.

    Attributes:
        held: A list to which parameters can be added that this step must not move.
    """

    def __init__(
        self,
        loss_module: nn.Module,
        optimizer: torch.optim.Optimizer,
        *,
        max_grad_norm: float = math.inf,
        terms: Collection[str] | None = None,
        trace: bool = True,
        ignored: Collection[str] = (),
    ) -> None:
        self.loss_module, self.optimizer, self.max_grad_norm = loss_module, optimizer, max_grad_norm
        self._terms, self._trace, self._ignored = terms, trace, ignored
        self.held: list[Tensor] = []
        self._lay_out(self._trainable())

    @property
    def status(self) -> dict[str, str]:
        """The path that the latest gradient and optimiser step took, and why."""
        optimizer = self._flat.status if self._trace else "eager: tracing is turned off"
        return {"gradient": self._latest.status, "optimizer": optimizer}

    @property
    def device(self) -> torch.device:
        """Where the parameters are."""
        return self._vector.device

    def __call__(self, batch: TensorDictBase) -> dict[str, float]:
        """Take the step. Returns the loss's scalar outputs, ``"loss"`` and ``"grad_norm"``."""
        with self.updating(batch.numel()):
            stats = self.gradient(as_arrays(batch), batch.ndim)
            self.apply()
        return dict(stats)

    @contextmanager
    def updating(self, batch_size: int) -> Iterator[None]:
        """Surrounds any number of `gradient` and `apply` calls, which stand or fall together.

        On an accelerator, reading a statistic inside the block makes the host wait for the device.
        """
        self._check()
        self._backup.save()
        try:
            with threads_for(batch_size * len(self._vector)):
                yield
            if self._unread:
                self._unread.read()
            if not self._flat.stayed_finite() and self._backup.overflowed():
                raise overflow("a weight is no longer finite")
        except ValueError:
            self._roll_back()
            raise
        self._show_gradient()

    def gradient(self, batch: Arrays, batch_dims: int = 1) -> Stats:
        """Compute the gradient of a batch, for `apply`."""
        self._latest = self._guard.alongside(self._differentiate, tuple(batch), batch_dims)
        return self._stats(self._latest.unchecked(*batch.values()))

    def over_rows(self, data: Arrays) -> Callable[[np.ndarray], Stats]:
        """`gradient`, as a function of which rows of `data` are the batch."""
        self._latest = self._guard.alongside(self._differentiate, tuple(data), 1)
        call = self._latest.over_rows(*data.values())
        return lambda rows: self._stats(call(rows))

    def over_pieces(self, pieces: Shares) -> Stats:
        """`gradient`, for the weighted mean of the losses of several batches."""
        total, means = torch.zeros_like(self._vector), defaultdict[str, float](float)
        self._limit.fill_(math.inf)
        try:
            for share, piece in pieces:
                for name, value in self.gradient(piece).items():
                    means[name] += share * value
                total.add_(self._vector, alpha=share)
        finally:
            self._limit.fill_(self._limit_value)
        return {**means, "grad_norm": self._keep_clipped(total).item()}

    def apply(self) -> None:
        """Step the optimiser with the latest gradient."""
        if not (self._trace and self._flat.step(self._used)):
            self._show_gradient()
            self.optimizer.step()

    def _trainable(self) -> list[Tensor]:
        owned = [p for group in self.optimizer.param_groups for p in group["params"]]
        return list({id(p): p for p in (*owned, *self.loss_module.parameters())}.values())

    def _lay_out(self, parameters: list[Tensor]) -> None:
        self._parameters, self._laid_out = parameters, _layout(parameters)
        self._vector = parameters[0].new_zeros(sum(p.numel() for p in parameters))
        self._views = list(views(self._vector, parameters))
        self._used: Used = (False,) * len(parameters)
        self._limit = self._vector.new_zeros(())
        self._limit_value = math.nan
        on_cpu = self._vector.is_cpu
        self._unread = StatsQueue() if self._trace and not on_cpu else None
        stepper = FlatOptimizer if on_cpu else CapturedOptimizer
        self._flat = stepper(self.optimizer, parameters, self._vector)
        self._guard = (Traced if on_cpu else Captured)(
            tuple,
            [self.loss_module, parameters, self.held, self._vector, self._limit],
            gradients=True,
            ignored=self._ignored,
            device=self._vector.device,
            enabled=self._trace,
        )
        self._latest = self._guard

    def _check(self) -> None:
        if not (self._guard.check() & self._flat.check()):
            if _layout(parameters := self._trainable()) != self._laid_out:
                self._lay_out(parameters)
            # Where an overflow is noticed only at the end, it has reached the optimiser's state.
            state = self._optimizer_state() if self._unread else []
            self._backup = Backup(self._parameters, [*self.loss_module.buffers(), *state])
        if self.max_grad_norm != self._limit_value:
            self._limit.fill_(self.max_grad_norm)
            self._limit_value = self.max_grad_norm

    def _differentiate(
        self, keys: Sequence[NestedKey], batch_dims: int, *tensors: Tensor
    ) -> tuple[Tensor, tuple[str, ...], Used]:
        outputs = dict(self.loss_module(as_batch(keys, batch_dims, tensors)).items())
        if self._terms is not None:
            outputs = {name: outputs[name] for name in self._terms}
        losses = {name: x for name, x in outputs.items() if name.startswith("loss_")}
        if shaped := [name for name, x in losses.items() if x.numel() != 1]:
            raise ValueError(f"Each loss must be one number, but {shaped} are not.")
        loss: Any = sum(x.reshape(()) for x in losses.values())

        gradients = self._backward(loss)
        pairs = zip(self._parameters, gradients, strict=True)
        parts = [torch.zeros_like(p) if gradient is None else gradient for p, gradient in pairs]
        norm = self._keep_clipped(torch.cat([part.reshape(-1) for part in parts]))

        stats = {name: x for name, x in outputs.items() if isinstance(x, Tensor) and x.numel() == 1}
        stats |= {"loss": loss, "grad_norm": norm}
        numbers = torch.stack([x.detach().reshape(()).to(norm.dtype) for x in stats.values()])
        return numbers, tuple(stats), tuple(gradient is not None for gradient in gradients)

    def _keep_clipped(self, gradient: Tensor) -> Tensor:
        """Returns the norm before the clip."""
        norm = torch.linalg.vector_norm(gradient)
        self._vector.copy_(gradient * (self._limit / (norm + 1e-6)).clamp(max=1.0))
        return norm

    def _backward(self, loss: Tensor) -> list[Tensor | None]:
        """Each parameter's gradient. Unlike `autograd.grad`, `backward` runs every kind of hook."""
        held, before = set(map(id, self.held)), [p.grad for p in self._parameters]
        free = [p for p in self._parameters if p.requires_grad and id(p) not in held]
        try:
            for parameter in self._parameters:
                parameter.grad = None
            if loss.requires_grad and free:
                loss.backward(inputs=free)
            return [parameter.grad for parameter in self._parameters]
        finally:
            for parameter, gradient in zip(self._parameters, before, strict=True):
                parameter.grad = gradient

    def _stats(self, outputs: Sequence[Any]) -> Stats:
        numbers, names, self._used = outputs
        if self._unread:
            return self._unread.add(names, numbers)
        return checked(dict(zip(names, numbers.tolist(), strict=True)))

    def _show_gradient(self) -> None:
        for parameter, view, used in zip(self._parameters, self._views, self._used, strict=True):
            if parameter.grad is not (view if used else None):
                parameter.grad = view.to(parameter.dtype) if used else None

    def _roll_back(self) -> None:
        self._backup.restore()
        if not all(x.isfinite().all() for x in self._optimizer_state()):
            self.optimizer.state.clear()

    def _optimizer_state(self) -> list[Tensor]:
        entries = [x for state in self.optimizer.state.values() for x in state.values()]
        return [x for x in entries if isinstance(x, Tensor)]


def _layout(parameters: Sequence[Tensor]) -> list[Hashable]:
    return [(id(p), p.shape, p.dtype, p.device) for p in parameters]
