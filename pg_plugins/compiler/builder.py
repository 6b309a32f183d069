"""Builds a straight-line list of steps, simplifying as it goes."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pg_plugins.compiler.ir import Failure, Step, identity, map_tensors, storage, storages

Operand = Tensor | float

# Recording holds every intermediate result at once. Past this, that costs more than a replay saves.
MAX_BYTES = 384 * 2**20
SHORT = 8  # An axis below this size is too short to fill a CPU's vectors.


class Unsupported(Exception):
    """A program could differ from the function, or would not be faster. The message says why."""


def unbroadcast(value: Tensor) -> Tensor:
    """The smallest view that broadcasts to `value`."""
    for dim, step in enumerate(value.stride()):
        if step == 0 and value.shape[dim]:
            value = value.narrow(dim, 0, 1)
    return value


def is_channels_last(value: Tensor) -> bool:
    return value.is_contiguous(memory_format=torch.channels_last) and not value.is_contiguous()


def is_tall(shape: Sequence[int]) -> bool:
    """Whether a matrix of this shape is best kept column by column."""
    return len(shape) == 2 and 1 < shape[1] < SHORT <= shape[0]


def _is_effect(step: Step) -> bool:
    return step.has_effect and not step.failure


class Builder:
    """Collects steps, keeps constants, and reuses the result of a repeated step."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.scratch: dict[int, Tensor] = {}  # the storages that steps fill
        self.sources: dict[Hashable, tuple[str, tuple[Any, ...]]] = {}  # value -> operator, args
        self._constants: dict[int, Tensor] = {}
        self._results: dict[Any, Any] = {}
        self._passed_on: set[int] = set()  # storages whose values stand in for copies of them
        self._writable: set[int] = set()  # storages that `writable` has made
        self._bytes = 0

    def constant(self, value: Operand, dtype: torch.dtype) -> Tensor:
        """A value that is the same at every replay."""
        if not isinstance(value, Tensor):
            key = (repr(value), dtype)
            if key not in self._results:
                # As in torch's operators, a number that `dtype` cannot hold wraps round.
                self._results[key] = self._keep(torch.from_numpy(np.array(value)).to(dtype))
            return self._results[key]
        first = value.flatten()[:1]
        if len(first) and bool(((value == first) & (value.signbit() == first.signbit())).all()):
            return self.constant(first.item(), dtype).expand(value.shape)
        return self._keep(value.detach().to(dtype, copy=True))

    def is_constant(self, value: Tensor) -> bool:
        return storage(value) in self._constants

    def equals(self, value: Operand, number: float) -> bool:
        """Whether every element of `value` is known to be `number`."""
        if not isinstance(value, Tensor):
            return value == number
        return self.is_constant(value) and bool((unbroadcast(value) == number).all())

    def source(self, value: Tensor, operator: str) -> tuple[Any, ...] | None:
        """The arguments from which `operator` made `value`, if it did."""
        name, args = self.sources.get(identity(value), ("", ()))
        return args if name == operator else None

    def allocate(self, shape: Sequence[int], dtype: torch.dtype, layout: str = "rows") -> Tensor:
        """The place of a result, laid out by "rows", "columns", or "pixels" if it is an image."""
        if layout == "columns":
            return self.allocate(shape[::-1], dtype).t()
        order = torch.channels_last if layout == "pixels" and len(shape) == 4 else None
        return self.adopt(torch.empty(tuple(shape), dtype=dtype, memory_format=order))

    def adopt(self, value: Tensor) -> Tensor:
        """Make a new tensor the place of a result."""
        self._bytes += value.nbytes
        if self._bytes > MAX_BYTES:
            raise Unsupported("it is too large to record")
        self.scratch[storage(value)] = value
        return value

    def add(
        self,
        kind: Any,
        function: Any,
        args: Sequence[Any],
        shape: Sequence[int],
        dtype: torch.dtype,
        layout: str = "rows",
        failure: Failure | None = None,
    ) -> Tensor:
        """The result of a step that depends on `args` alone."""
        key = (kind, function, map_tensors(identity, args), tuple(shape), dtype, layout, failure)
        if key not in self._results:
            out = self._results[key] = self.allocate(shape, dtype, layout)
            step = Step(kind, function, tuple(args), (out,), failure=failure)
            if kind == "map":  # Axes of size 1 would only keep maps from being fused.
                step.args, step.outs = map_tensors(Tensor.squeeze, (args, step.outs))
            self.steps += [step] if out.numel() else []
        return self._results[key]

    def call(
        self, function: Callable[..., Any], *args: Any, like: Tensor, layout: str = "rows"
    ) -> Tensor:
        """The result of `function(*args, out)`, which is a function of tensors."""
        return self.add("call", function, args, like.shape, like.dtype, layout)

    def map(
        self,
        function: str,
        *operands: Operand,
        dtype: torch.dtype | None = None,
        failure: Failure | None = None,
    ) -> Tensor:
        """An elementwise function, computed only once along dimensions that merely repeat.

        Numbers take the dtype of the last tensor, and so does the result unless `dtype` is given.
        """
        like = [operand for operand in operands if isinstance(operand, Tensor)][-1]
        values = [x if isinstance(x, Tensor) else self.constant(x, like.dtype) for x in operands]
        full = torch.broadcast_tensors(*values)
        needed = torch.broadcast_tensors(*map(unbroadcast, full))
        varying = [x for x in needed if unbroadcast(x).numel() > 1]
        shape, layout = needed[0].shape, "rows"
        if any(map(is_channels_last, varying)):
            layout = "pixels"
        elif is_tall(shape) and not all(x.is_contiguous() for x in varying):
            layout = "columns"
        out = self.add("map", function, needed, shape, dtype or like.dtype, layout, failure)
        return out.expand(full[0].shape)

    def require(self, x: Tensor, condition: Tensor, failure: Failure) -> Tensor:
        """`x`, but whatever reads it fails unless the condition holds throughout."""
        return self.map("require", x, condition, dtype=x.dtype, failure=failure)

    def can_fail_cleanly(self, outcome: Tensor) -> bool:
        """Whether every effect so far is a write that can wait until `outcome` has been checked."""
        needed = {storage(outcome)}
        for step in reversed(self.steps):
            if _is_effect(step) and (step.kind != "map" or needed & storages(step.outs)):
                return False
            needed |= storages(step.args)
        return True

    def expect(self, outcome: Tensor, expected: bool, failure: Failure) -> None:
        """Make the program fail before any effect, unless a single boolean is as expected."""
        holds = self.map("eq", outcome, expected).squeeze()
        out = self.allocate((), torch.bool)
        self.steps.append(Step("map", "require", (holds, holds), (out,), True, failure))
        self.steps.sort(key=_is_effect)

    def reduce(
        self, function: str, axes: Sequence[int], *factors: Tensor, dtype: torch.dtype | None = None
    ) -> Tensor:
        """Combines the elements of one tensor, or of the product of two. The `axes` get size 1."""
        factors = torch.broadcast_tensors(*factors)
        shape = [1 if dim in axes else size for dim, size in enumerate(factors[0].shape)]
        return self.add("reduction", function, factors, shape, dtype or factors[0].dtype)

    def cast(self, value: Operand, dtype: torch.dtype) -> Tensor:
        if not isinstance(value, Tensor):
            return self.constant(value, dtype)
        if value.dtype != dtype and self.is_constant(value):
            return self.constant(unbroadcast(value).to(dtype), dtype).expand(value.shape)
        return value if value.dtype == dtype else self.map("cast", value, dtype=dtype)

    def assign(self, target: Tensor, value: Tensor, has_effect: bool = False) -> None:
        if target.numel():
            source = value.expand(target.shape).squeeze()
            self.steps.append(Step("map", "cast", (source,), (target.squeeze(),), has_effect))

    def writable(self, value: Tensor, like: Tensor) -> Tensor:
        """A copy of `value`, laid out as `like` is, to whose parts steps may assign.

        Such a copy serves again until something uses it, so a loop that fills it copies it once.
        """
        key = storage(value)
        if key in self._writable and key not in self._passed_on:
            uses = (
                step for step in reversed(self.steps) if key in storages((step.args, step.outs))
            )
            if (latest := next(uses, None)) and key not in storages(latest.args):
                return value
        copy = self.adopt(like.new_empty_strided(like.shape, like.stride()))
        self.assign(copy, value)
        self._writable.add(storage(copy))
        return copy

    def copy(self, value: Tensor, layout: str = "rows") -> Tensor:
        """A copy of `value`, in memory of its own."""
        return self.add("map", "cast", [value], value.shape, value.dtype, layout)

    def contiguous(self, value: Tensor) -> Tensor:
        if value.is_contiguous():
            return value
        if self.is_constant(value):
            return self._keep(value.contiguous())
        copy = self.copy(value)
        if source := self.sources.get(identity(value)):
            self.sources[identity(copy)] = source
        return copy

    def reshape(self, value: Tensor, shape: Sequence[int]) -> Tensor:
        try:
            return value.view(tuple(shape))
        except RuntimeError:
            return self.contiguous(value).view(tuple(shape))

    def pass_on(self, value: Tensor) -> None:
        """Note that `value` stands in for a copy of itself, and so must not change."""
        self._passed_on.add(storage(value))

    def take_steps(self) -> list[Step]:
        """The steps so far. Other code may run before the next ones, so those share no result."""
        steps, self.steps = self.steps, []
        self._results.clear()
        self.sources.clear()
        return steps

    def overwrite(self, target: Tensor, value: Tensor | None = None) -> None:
        """Change memory that outlives the replay: to `value`, or by the step that follows."""
        if storage(target) in self._passed_on:
            raise Unsupported("it changes a tensor in place after copying it")
        self._results.clear()
        self.sources.clear()
        if value is not None:
            self.assign(target, value, has_effect=True)

    def _keep(self, constant: Tensor) -> Tensor:
        self._constants[storage(constant)] = constant
        return constant
