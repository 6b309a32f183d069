"""Tells known code, which is the libraries' and may be replayed, from foreign code, which must run.

What known code does depends only on its arguments, on the attributes of its objects and on what
its names stand for, so a guard can tell when a recording of it is out of date.
"""

import gc
from collections.abc import Iterator
from functools import lru_cache, partial
from types import CodeType, FunctionType, MethodType
from typing import Any

from pg_plugins._torch import dict_version

_LIBRARIES = {"gymnasium", "numpy", "pg_plugins", "sb3_contrib", "stable_baselines3"}
_LIBRARIES |= {"tensordict", "torch", "torchrl"}
# General-purpose modules that those libraries call, which count as known too.
_PLUMBING = {"_collections_abc", "_weakrefset", "abc", "builtins", "collections", "contextlib"}
_PLUMBING |= {"copy", "copyreg", "dataclasses", "enum", "functools", "inspect", "namedtuple"}
_PLUMBING |= {"os", "packaging", "pyvers", "re", "reprlib", "threading", "types", "typing"}
_PLUMBING |= {"typing_extensions", "warnings", "weakref", "_py_warnings", "linecache", "logging"}
_PLUMBING |= {"annotationlib"}


@lru_cache(4096)
def is_library(module_name: str | None) -> bool:
    return (module_name or "").partition(".")[0] in _LIBRARIES


@lru_cache(4096)
def is_known_module(module_name: str | None) -> bool:
    package = (module_name or "").partition(".")[0]
    return package in _LIBRARIES or package in _PLUMBING or package.startswith("namedtuple_")


def is_foreign(function: Any) -> bool:
    """Whether this is a function or method from outside the libraries, or wraps one.

    Its globals tell where it was written. Its `__module__` may be borrowed from what it wraps.
    """
    if isinstance(function, MethodType | staticmethod | classmethod):
        return is_foreign(function.__func__)
    if isinstance(function, partial):
        return is_foreign(function.func)
    if not isinstance(function, FunctionType):
        return False
    known = is_known_module(function.__globals__.get("__name__"))
    return not known or is_foreign(vars(function).get("__wrapped__"))


def is_known(function: Any) -> bool:
    """Whether this is a library's Python function or method. A mock is not, nor is it foreign."""
    plain = function.__func__ if type(function) is MethodType else function
    return type(plain) is FunctionType and not _is_foreign_function(plain)


_is_foreign_function = lru_cache(1024)(is_foreign)


def foreign_methods(instance: Any) -> set[str]:
    """The names under which a subclass, a patch or an attribute gives `instance` foreign code."""
    own = {name for name, value in vars(instance).items() if callable(value) and is_foreign(value)}
    bases = type(instance).__mro__
    return own.union(*(_foreign_members(x, dict_version(members_of(x))) for x in bases[:-1]))


def members_of(kind: type) -> dict[str, Any]:
    """A class's real dict, of which `vars` gives only a read-only view."""
    return gc.get_referents(vars(kind))[0]


@lru_cache(1024)
def _foreign_members(kind: type, version: int) -> set[str]:
    """`version` is only a key, which makes the cache miss once the class has changed."""
    return {name for name, member in vars(kind).items() if is_foreign(member)}


def names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant)
        elif isinstance(constant, str) and constant.isidentifier():  # It may go to `getattr`.
            yield constant


@lru_cache(1024)
def library_names(classes: tuple[type, ...]) -> frozenset[str]:
    """The attributes that library code may read on an instance: those that its classes mention."""
    if len(classes) != 1:
        return frozenset().union(*(library_names((kind,)) for kind in classes))
    members = vars(classes[0]) if is_library(classes[0].__module__) else {}
    names = set(members)
    for member in members.values():
        member = member.fget if isinstance(member, property) else member
        while isinstance(member, FunctionType | staticmethod | classmethod):
            if isinstance(member, FunctionType) and is_known_module(member.__module__):
                names.update(names_in(member.__code__))
            member = getattr(member, "__wrapped__", None)
    return frozenset(names)
