"""The modules, tensors and Python state that a function can reach from what it watches."""

from collections.abc import Callable, Collection, Iterable, Iterator
from functools import lru_cache, partial
from operator import is_
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from pg_plugins.compiler.ir import storage
from pg_plugins.tracing.errors import Untraceable
from pg_plugins.tracing.known import is_known_module, is_library

MAX_OBJECTS = 100_000
Container = dict | list | set
Slot = tuple[Any, Any]  # a container and a key
_INERT = ("gymnasium.spaces", "torch.optim", "tensordict._td")


class Survey:
    """Taken just before a recording. `changes` then tells what the call has done to the state.

    Attributes:
        objects: Whatever has attributes, by id.
        scratch: Where those objects may keep one of the `ignored` attributes.
    """

    def __init__(self, roots: Iterable[Any], ignored: Collection[str]) -> None:
        items = list(reachable(roots, partial(_library_attributes, ignored)))
        self.objects = {id(x): x for x in items if has_attributes(x)}
        self.tensors = {id(x): x for x in items if isinstance(x, Tensor) and has_memory(x)}
        # Held so that no new tensor can take the address of one that is replaced.
        self.storages = {storage(x): x.untyped_storage() for x in self.tensors.values()}
        namespaces = list(map(vars, self.objects.values()))
        plain = [x for x in self.objects.values() if not isinstance(x, nn.Module)]
        self.scratch: list[Slot] = [
            (vars(x), name)
            for x in plain
            for name in sorted({*vars(x), *library_names(x)}.intersection(ignored))
        ]
        self._containers: list[Any] = [x for x in items if isinstance(x, Container)] + namespaces
        self._leaves = [x for x in self.tensors.values() if x.is_leaf]
        self.look()

    def look(self) -> None:
        self._copies = [container.copy() for container in self._containers]
        self._gradients = [leaf.grad for leaf in self._leaves]

    def changes(self) -> list[Slot]:
        """Each container that has changed since the last `look`, with the key if it is a dict."""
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
        """Put everything back as it was at the last `look`."""
        changed = {id(container) for container, _ in self.changes()}
        for now, before in zip(self._containers, self._copies, strict=True):
            if id(now) in changed:
                now.clear()
                now.extend(before) if isinstance(now, list) else now.update(before)
        for leaf, gradient in zip(self._leaves, self._gradients, strict=True):
            if id(leaf) in changed:
                leaf.grad = gradient


def reachable(roots: Iterable[Any], attributes: Callable[[Any], Iterable[Any]]) -> Iterator[Any]:
    """Everything in `roots`, once. `attributes` gives what to go on to from an object."""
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
        elif has_attributes(item):
            pending += attributes(item)


def has_attributes(item: Any) -> bool:
    """Whether this is an object whose attributes may decide what a recording holds."""
    return _has_attributes(type(item))  # type: ignore[arg-type]


@lru_cache(1024)
def _has_attributes(kind: type) -> bool:
    if issubclass(kind, nn.Module):
        return True
    others = type | FunctionType | ModuleType | Tensor | Container | torch.optim.Optimizer
    inert = issubclass(kind, others) or kind.__module__.startswith(_INERT)
    return kind.__dictoffset__ != 0 and not inert


def has_memory(tensor: Tensor) -> bool:
    plain = tensor.layout == torch.strided and not tensor.is_nested
    return plain and not nn.parameter.is_lazy(tensor)


def library_names(item: Any) -> Collection[str]:
    """The attributes that library code may read on an instance: those that its classes mention."""
    return _mentioned_by(type(item).__mro__)


def names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant)
        elif isinstance(constant, str) and constant.isidentifier():  # as given to `getattr`
            yield constant


@lru_cache(1024)
def _mentioned_by(classes: tuple[type, ...]) -> frozenset[str]:
    if len(classes) != 1:
        return frozenset().union(*(_mentioned_by((kind,)) for kind in classes))
    if not is_library(classes[0].__module__):
        return frozenset()
    names = set(vars(classes[0]))
    for member in vars(classes[0]).values():
        member = member.fget if isinstance(member, property) else member
        while isinstance(member, FunctionType | staticmethod | classmethod):
            if isinstance(member, FunctionType) and is_known_module(member.__module__):
                names.update(names_in(member.__code__))
            member = getattr(member, "__wrapped__", None)
    return frozenset(names)


def _library_attributes(ignored: Collection[str], item: Any) -> list[Any]:
    """A user's own attributes, such as a log or the env, are for islands alone to read."""
    names = library_names(item)
    return [
        value
        for name, value in vars(item).items()
        if name not in ignored and (name in names or isinstance(value, Tensor | nn.Module))
    ]
