"""The steps that a program is made of, and the values that they pass to each other.

A value is a torch tensor that stands for the memory where a result will be. So a view of a value
is just that, made once while building, and costs nothing when the program runs.
"""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

Failure = tuple[type[Exception], str]  # an error to raise, and its message


@dataclass(eq=False)
class Step:
    """Computes `outs` from `args`, in one of five ways.

    - A map applies `function` to each element. That is a name, or a `Formula` once maps are fused.
    - A reduction combines the elements of `x`, or of `x * y`, with the `function` of that name. It
      does so along the axes on which its result has size 1.
    - A product multiplies two stacks of matrices.
    - A gather takes `(x, index, dim)`, like torch's.
    - A call is opaque: it runs `function(*args, *outs)` on tensors.

    Attributes:
        has_effect: Whether it must run even if nothing reads its results.
        failure: What it raises if a condition that it requires is false.
    """

    kind: Literal["map", "reduction", "product", "gather", "call"]
    function: Any
    args: tuple[Any, ...]
    outs: tuple[Tensor, ...]
    has_effect: bool = False
    failure: Failure | None = None


class Instruction(NamedTuple):
    function: str
    dtype: np.dtype
    operands: tuple[int, ...]


class Formula(NamedTuple):
    """Several maps as one. The step's arguments are numbered first, and then the instructions."""

    instructions: tuple[Instruction, ...]
    results: tuple[int, ...]


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    """Apply `function` to the tensors in an operator's arguments. Lists become tuples."""
    if isinstance(tree, Tensor):
        return function(tree)
    if isinstance(tree, (list, tuple)):
        return tuple([map_tensors(function, item) for item in tree])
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


def storages(tree: Any) -> set[int]:
    return set(map(storage, tensors_in(tree)))


def identity(value: Tensor) -> Hashable:
    """Equal for two tensors that show the same elements in the same arrangement."""
    shape, strides = value.shape, value.stride()
    if 1 in shape or 0 in shape:  # The stride of such an axis means nothing.
        strides = tuple([step if n > 1 else 0 for n, step in zip(shape, strides, strict=True)])
    return value.data_ptr(), value.dtype, shape, strides


def view_of(block: Tensor, like: Tensor) -> Tensor:
    """The view of `block`'s memory that `like` is of its own."""
    view = torch.empty(0, dtype=like.dtype)
    return view.set_(block.untyped_storage(), like.storage_offset(), like.shape, like.stride())
