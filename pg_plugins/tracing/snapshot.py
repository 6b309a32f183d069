"""Finds the modules, tensors and Python state that a function can reach, and notices changes.

A *scratch* attribute is one that library code sets at every call before reading it, such as the
latest distribution in SB3's policies. It is the only Python state that replayed code may change.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from operator import is_
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from pg_plugins.compiler.ir import storage
from pg_plugins.tracing.errors import Untraceable
from pg_plugins.tracing.known import library_names

MAX_OBJECTS = 100_000
Container = dict | list | set
Slot = tuple[Any, Any]  # A container and a key.
Slots = Sequence[Slot]
# The search does not look at the attributes of objects of these types, or from these modules.
_INERT_TYPES = type | FunctionType | ModuleType | Tensor | Container | torch.optim.Optimizer
_INERT_MODULES = ("gymnasium.spaces", "torch.optim", "tensordict._td")


class Snapshot:
    """A copy of the state that `roots` lead to. `ignored` names the scratch attributes."""

    def __init__(self, roots: Iterable[Any], ignored: Collection[str]) -> None:
        items = list(reachable(roots, partial(_library_attributes, ignored)))
        self.objects = {id(x): x for x in items if _has_attributes(x)}
        self.tensors = {id(x): x for x in items if is_dense(x)}
        # The storages are held, so that no new tensor gets the address of one that is replaced.
        self.storages = {storage(x): x.untyped_storage() for x in self.tensors.values()}
        self.scratch: list[Slot] = [
            (vars(x), name)
            for x in self.objects.values()
            if not isinstance(x, nn.Module)
            for name in sorted({*vars(x), *library_names(type(x).__mro__)}.intersection(ignored))
        ]
        self._containers: list[Any] = [x for x in items if isinstance(x, Container)]
        self._containers += map(vars, self.objects.values())
        self._leaves = [x for x in self.tensors.values() if x.is_leaf]
        self.take()

    def take(self) -> None:
        self._copies = [container.copy() for container in self._containers]
        self._gradients = [leaf.grad for leaf in self._leaves]
        self.scratch_values = [(holder, name, holder.get(name)) for holder, name in self.scratch]

    def restore_scratch(self) -> list[tuple[Any, str, Any, Any]]:
        """Restores the scratch attributes, and gives each one's holder, name, new and old value."""
        undone = [(x, name, x[name], old) for x, name, old in self.scratch_values if name in x]
        for holder, name, _, old in undone:
            holder[name] = old
        return undone

    def changes(self) -> list[Slot]:
        """Each container that has changed since the last `take`, with the key if it is a dict."""
        found: list[Slot] = []
        for now, before in zip(self._containers, self._copies, strict=True):
            if isinstance(now, dict):
                if len(now) == len(before) and all(map(is_, now.values(), before.values())):
                    continue
                keys = now.keys() | before.keys()
                found += [(now, k) for k in keys if now.get(k, found) is not before.get(k, found)]
            elif list(map(id, now)) != list(map(id, before)):
                found.append((now, None))
        pairs = zip(self._leaves, self._gradients, strict=True)
        return found + [(leaf, "grad") for leaf, before in pairs if leaf.grad is not before]

    def restore(self) -> None:
        """Puts everything back as it was at the last `take`."""
        changed = {id(container) for container, _ in self.changes()}
        for now, before in zip(self._containers, self._copies, strict=True):
            if id(now) in changed:
                now.clear()
                now.extend(before) if isinstance(now, list) else now.update(before)
        for leaf, gradient in zip(self._leaves, self._gradients, strict=True):
            if id(leaf) in changed:
                leaf.grad = gradient


def reachable(roots: Iterable[Any], attributes: Callable[[Any], Iterable[Any]]) -> Iterator[Any]:
    """Everything that `roots` lead to, once each. `attributes` gives an object's parts."""
    pending, seen = list(roots), set()
    for item in pending:
        if id(item) in seen:
            continue
        seen.add(id(item))
        if len(pending) > MAX_OBJECTS:
            raise Untraceable("it can reach too much Python state to check")
        yield item
        if isinstance(item, Container | tuple):
            pending += item.values() if isinstance(item, dict) else item
        elif _has_attributes(item):
            pending += attributes(item)


def _has_attributes(item: Any) -> bool:
    """Whether this is an object whose attributes may affect a recording."""
    kind = type(item)
    inert = issubclass(kind, _INERT_TYPES) or kind.__module__.startswith(_INERT_MODULES)
    return issubclass(kind, nn.Module) or (kind.__dictoffset__ != 0 and not inert)


def is_dense(item: Any) -> bool:
    """Whether it is a tensor with one ordinary block of memory."""
    plain = isinstance(item, Tensor) and item.layout == torch.strided and not item.is_nested
    return plain and not nn.parameter.is_lazy(item)


def _library_attributes(ignored: Collection[str], item: Any) -> list[Any]:
    """Leaves out a user's own attributes, such as a log or the env, which only islands read."""
    names = library_names(type(item).__mro__)
    return [
        value
        for name, value in vars(item).items()
        if name not in ignored and (name in names or isinstance(value, Tensor | nn.Module))
    ]
