"""Takes the tensors out of a tree of nested values, and builds the same tree around others."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import EnumType
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from torch.distributions import Distribution, Transform

from pg_plugins.tracing.known import is_library

Shape = Any  # A tree without its tensors. Trees that differ only in those have equal shapes.
Build = Callable[[Iterator[Tensor]], Any]
_PLAIN = {type(None), bool, int, float, str, torch.Size, torch.dtype, torch.device}


@dataclass(frozen=True)
class Opaque:
    """Stands in a shape for an object that is not taken apart."""

    identity: int
    item: Any = field(compare=False)


def flatten(tree: Any, tensors: list[Tensor]) -> Shape:
    """The shape of `tree`, whose tensors are appended to `tensors`."""
    kind = type(tree)
    if issubclass(kind, Tensor):
        tensors.append(tree)
        return Tensor
    if kind in _PLAIN or type(kind) is EnumType:
        return None, tree, kind
    if kind is tuple or kind is list or (issubclass(kind, tuple) and hasattr(kind, "_make")):
        return kind, tuple([flatten(item, tensors) for item in tree])
    if kind is dict:
        return kind, tuple([flatten(item, tensors) for item in tree.values()]), tuple(tree)
    if kind is TensorDict:
        names = tuple(tree.names) if tree._has_names() else None
        return kind, (flatten(tree._tensordict, tensors),), tree.batch_size, tree.device, names
    if issubclass(kind, (Distribution, Transform)) and is_library(tree.__class__.__module__):
        state = tree.__getstate__() or {}  # A transform leaves out its link to its inverse.
        return object, (flatten(state, tensors),), tree.__class__
    return Opaque(id(tree), tree)


def opaque_items(shape: Any) -> Iterator[Any]:
    if isinstance(shape, Opaque):
        yield shape.item
    elif shape is not Tensor and shape[0] is not None:
        for part in shape[1]:
            yield from opaque_items(part)


def builder(shape: Any) -> Build:
    """A function that makes a new tree of this shape, with tensors from an iterator."""
    if shape is Tensor:
        return next
    if isinstance(shape, Opaque) or shape[0] is None:
        item = shape.item if isinstance(shape, Opaque) else shape[1]
        return lambda _: item
    kind, parts, *more = shape
    if not parts:
        return lambda _: kind()
    builders = list(map(builder, parts))
    if kind is dict:
        return lambda tensors: dict(zip(more[0], [build(tensors) for build in builders]))  # noqa: B905
    if kind is TensorDict:
        return partial(_tensordict, builders[0], *more)
    if kind is object:
        return lambda tensors: _with_state(more[0], builders[0](tensors))
    make = getattr(kind, "_make", kind)
    return lambda tensors: make([build(tensors) for build in builders])


def _tensordict(build: Build, size: Any, device: Any, names: Any, tensors: Any) -> TensorDict:
    return TensorDict._new_unsafe(build(tensors), size, device, names and [*names], nested=False)


def _with_state(kind: type, state: dict[str, Any]) -> Any:
    instance: Any = object.__new__(kind)
    instance.__dict__ = state
    return instance
