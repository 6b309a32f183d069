"""Attributes that stand in front of some objects' methods for a while, in one thread."""

from collections.abc import Callable, Iterable
from threading import Lock, get_ident
from typing import Any

CALL = "__call__"  # of a module, hooks and all
_LOCK = Lock()
_MISSING = object()
Handler = Callable[[tuple[Any, ...], dict[str, Any]], Any]


class Patch:
    """While it is on, a call of `owner`'s `method` goes to `handler(args, kwargs)`."""

    # With no dict, it is not taken for a part of its owner that must be guarded.
    __slots__ = ("_handler", "_hidden", "_name", "_owner", "_thread", "calls")

    def __init__(self, owner: Any, method: str, handler: Handler) -> None:
        # Torch looks for this attribute first, where `compile` has replaced a module's call.
        self._name = "_compiled_call_impl" if method == CALL else method
        self._owner, self._handler = owner, handler
        self._hidden: Any = _MISSING
        self._thread = 0
        self.calls = 0  # since it was last put on

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if get_ident() == self._thread:
            self.calls += 1
            return self._handler(args, kwargs)
        return self.original()(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return getattr, (self._owner, self._name)  # A copy of the owner gets its own method.

    def original(self) -> Callable[..., Any]:
        if self._hidden is not _MISSING and self._hidden is not None:
            return self._hidden
        if self._name == "_compiled_call_impl":
            return self._owner._call_impl
        kind = type(self._owner)
        member = next(vars(x)[self._name] for x in kind.__mro__ if self._name in vars(x))
        return member.__get__(self._owner, kind)

    def on(self) -> None:
        attributes = self._owner.__dict__
        with _LOCK:
            self._hidden, self._thread = attributes.get(self._name, _MISSING), get_ident()
            attributes[self._name], self.calls = self, 0

    def off(self) -> None:
        attributes = self._owner.__dict__
        with _LOCK:
            above, self._thread = attributes.get(self._name), 0
            if above is self and self._hidden is _MISSING:
                del attributes[self._name]
            elif above is self:
                attributes[self._name] = self._hidden
            while isinstance(above, Patch) and above is not self:  # Another thread's covers it.
                if above._hidden is self:
                    above._hidden = self._hidden
                above = above._hidden


class Patches:
    """A block in which all of them are on."""

    def __init__(self, patches: Iterable[Patch]) -> None:
        self._patches = list(patches)

    def __bool__(self) -> bool:
        return bool(self._patches)

    def remove(self, patch: Patch) -> None:
        patch.off()
        self._patches = [other for other in self._patches if other is not patch]

    def __enter__(self) -> None:
        for patch in self._patches:
            patch.on()

    def __exit__(self, *_: Any) -> None:
        for patch in self._patches:
            patch.off()

    def without(self, function: Callable[..., Any], *args: Any) -> Any:
        self.__exit__()
        try:
            return function(*args)
        finally:
            self.__enter__()


def unpatched(owner: Any, name: str) -> Any:
    """The owner's own attribute of that name, or None."""
    value = vars(owner).get(name)
    while isinstance(value, Patch):
        value = value._hidden
    return None if value is _MISSING else value


def has_patch(owner: Any) -> bool:
    return any(isinstance(value, Patch) for value in vars(owner).values())
