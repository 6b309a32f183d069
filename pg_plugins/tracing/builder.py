"""Builds a straight-line list of NumPy calls, simplifying as it goes.

A value is a torch tensor that stands for the memory where a result will be. So a view of a value
is just that, made once while building, and costs nothing at replay.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pg_plugins.tracing.errors import Untraceable

Operand = Tensor | float

# Recording holds every intermediate result at once. Past this, that costs more than a replay saves.
MAX_BYTES = 384 * 2**20


@dataclass
class Step:
    """`function(*args, *outs)`, with each value passed as an array, or a tensor if `in_torch`."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    outs: tuple[Tensor, ...]
    in_torch: bool = False
    has_effect: bool = False

    def bind(self, memory: Callable[[Tensor], np.ndarray]) -> tuple[Any, ...]:
        """The arguments of the call, given the array that holds each value."""
        if self.in_torch:
            return map_tensors(lambda v: torch.from_numpy(memory(v)), self.args + self.outs)
        return map_tensors(memory, self.args + self.outs)


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    """Apply `function` to the tensors in an operator's arguments. Lists become tuples."""
    if isinstance(tree, Tensor):
        return function(tree)
    if isinstance(tree, (list, tuple)):
        return tuple(map_tensors(function, item) for item in tree)
    return tree


def tensors_in(tree: Any) -> Iterator[Tensor]:
    if isinstance(tree, Tensor):
        yield tree
    elif isinstance(tree, (list, tuple)):
        for item in tree:
            yield from tensors_in(item)


def storage(tensor: Tensor) -> int:
    """Identifies the memory that a tensor and its views share."""
    return tensor.untyped_storage().data_ptr()


def identity(value: Tensor) -> Hashable:
    """Equal for two tensors that show the same elements in the same arrangement."""
    layout = zip(value.shape, value.stride(), strict=True)
    return value.data_ptr(), value.dtype, *((n, step if n > 1 else 0) for n, step in layout)


def view_of(block: Tensor, like: Tensor) -> Tensor:
    """The view of `block`'s memory that `like` is of its own."""
    view = torch.empty(0, dtype=like.dtype)
    return view.set_(block.untyped_storage(), like.storage_offset(), like.shape, like.stride())


def unbroadcast(value: Tensor) -> Tensor:
    """The smallest view that broadcasts to `value`."""
    for dim, step in enumerate(value.stride()):
        if step == 0:
            value = value.narrow(dim, 0, 1)
    return value


def is_channels_last(value: Tensor) -> bool:
    return value.is_contiguous(memory_format=torch.channels_last) and not value.is_contiguous()


def _assign(source: np.ndarray, out: np.ndarray) -> None:
    out[...] = source


class Builder:
    """Collects steps, folds those on constants, and reuses the result of a repeated one."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.scratch: dict[int, Tensor] = {}  # the storages that steps fill
        self.sources: dict[Hashable, tuple[str, tuple[Any, ...]]] = {}  # value -> operator, args
        self._constants: dict[int, Tensor] = {}
        self._results: dict[Hashable, Any] = {}
        self._passed_on: set[int] = set()  # storages whose values stand in for copies of them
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
        return self._keep(value.to(dtype, copy=True))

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

    def allocate(
        self, shape: Sequence[int], dtype: torch.dtype, channels_last: bool = False
    ) -> Tensor:
        layout = torch.channels_last if channels_last and len(shape) == 4 else None
        return self.adopt(torch.empty(tuple(shape), dtype=dtype, memory_format=layout))

    def adopt(self, value: Tensor) -> Tensor:
        """Make a new tensor the place of a result."""
        self._bytes += value.nbytes
        if self._bytes > MAX_BYTES:
            raise Untraceable("it is too large to record")
        self.scratch[storage(value)] = value
        return value

    def call(
        self, function: Callable[..., Any], *args: Any, shape: Sequence[int], dtype: torch.dtype
    ) -> Tensor:
        """The result of `function(*args, out)`, which must depend on `args` alone."""
        key = (function, map_tensors(identity, args), tuple(shape), dtype)
        if key not in self._results:
            step = Step(function, args, (out := self.allocate(shape, dtype),))
            if all(map(self.is_constant, tensors_in(args))):
                with np.errstate(all="ignore"):
                    function(*step.bind(Tensor.numpy))
                out = self.constant(out, dtype)
            else:
                self.steps.append(step)
            self._results[key] = out
        return self._results[key]

    def call_torch(
        self, function: Callable[..., Any], *args: Any, like: Tensor, channels_last: bool = False
    ) -> Tensor:
        """`call`, for a function of tensors."""
        key = (function, map_tensors(identity, args))
        if key not in self._results:
            out = self._results[key] = self.allocate(like.shape, like.dtype, channels_last)
            self.steps.append(Step(function, args, (out,), in_torch=True))
        return self._results[key]

    def map(
        self,
        function: Callable[..., Any],
        *operands: Operand,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        """An elementwise function, computed only once along dimensions that merely repeat.

        Numbers take the dtype of the last tensor, and so does the result unless `dtype` is given.
        """
        like = [operand for operand in operands if isinstance(operand, Tensor)][-1]
        values = [self.cast(x, like.dtype) if not isinstance(x, Tensor) else x for x in operands]
        full = np.broadcast_shapes(*(value.shape for value in values))
        values = [value[(None,) * (len(full) - value.ndim)] for value in values]
        if len(full) == 4 and any(map(is_channels_last, values)):  # Keep to the order in memory.
            pixels = [value.expand(full).permute(0, 2, 3, 1)[None] for value in values]
            return self.map(function, *pixels, dtype=dtype or like.dtype)[0].permute(0, 3, 1, 2)
        values = list(map(unbroadcast, values))
        needed = np.broadcast_shapes(*(value.shape for value in values))
        # NumPy's quickest loop is for operands that have one shape, or none.
        ones = [dim for dim, size in enumerate(needed) if size == 1]
        values = [v.reshape(()) if v.numel() == 1 else v.squeeze(ones) for v in values]
        shape = [size for size in needed if size != 1]
        out = self.call(function, *values, shape=shape, dtype=dtype or like.dtype)
        return out.view(needed).expand(full)

    def cast(self, value: Operand, dtype: torch.dtype) -> Tensor:
        if not isinstance(value, Tensor):
            return self.constant(value, dtype)
        return value if value.dtype == dtype else self.map(_assign, value, dtype=dtype)

    def contiguous(self, value: Tensor) -> Tensor:
        if value.is_contiguous():
            return value
        if self.is_constant(value):
            return self._keep(value.contiguous())
        return self.copy(value)

    def reshape(self, value: Tensor, shape: Sequence[int]) -> Tensor:
        try:
            return value.view(tuple(shape))
        except RuntimeError:
            return self.contiguous(value).view(tuple(shape))

    def pass_on(self, value: Tensor) -> None:
        """Note that `value` stands in for a copy of itself, and so must not change."""
        self._passed_on.add(storage(value))

    def copy(self, value: Tensor) -> Tensor:
        """A copy of `value`, in memory of its own."""
        return self.call(_assign, value, shape=value.shape, dtype=value.dtype)

    def take_steps(self) -> list[Step]:
        """The steps so far. Other code may run before the next ones, so those share no result."""
        steps, self.steps = self.steps, []
        self._results.clear()
        self.sources.clear()
        return steps

    def overwrite(self, target: Tensor, value: Tensor | None = None) -> None:
        """Change memory that outlives the replay: to `value`, or by the step that follows."""
        if storage(target) in self._passed_on:
            raise Untraceable("it changes a tensor in place after copying it")
        self._results.clear()
        self.sources.clear()
        if value is not None:
            self.steps.append(Step(_assign, (value,), (target,), has_effect=True))

    def _keep(self, constant: Tensor) -> Tensor:
        self._constants[storage(constant)] = constant
        return constant
