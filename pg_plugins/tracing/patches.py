"""Redirects one thread's calls of some methods for a while, by hiding them behind attributes."""

from collections.abc import Callable
from threading import Lock, get_ident
from typing import Any

from pg_plugins._torch import COMPILED_CALL, PLAIN_CALL

CALL = "__call__"  # Stands for the whole call of a module, with its hooks.
_LOCK = Lock()
_MISSING = object()
Handler = Callable[[tuple[Any, ...], dict[str, Any]], Any]


class Patch:
    """While it is on, a call of `owner`'s `method` goes to `handler(args, kwargs)`."""

    # Since it has no `__dict__`, the guard does not take it for a part of its owner.
    __slots__ = ("_handler", "_key", "_owner", "_thread", "calls", "hidden")

    def __init__(self, owner: Any, method: str, handler: Handler) -> None:
        # Python ignores an instance's `__call__`, but torch looks for a compiled call there.
        self._key = COMPILED_CALL if method == CALL else method
        self._owner, self._handler = owner, handler
        self.hidden: Any = _MISSING  # The attribute that it has taken the place of.
        self._thread = 0
        self.calls = 0  # Counted since it was last put on.

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if get_ident() == self._thread:
            self.calls += 1
            return self._handler(args, kwargs)
        return self.original()(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return getattr, (self._owner, self._key)  # A copy of the owner gets its own method.

    def original(self) -> Callable[..., Any]:
        if callable(self.hidden):
            return self.hidden
        if self._key == COMPILED_CALL:
            return getattr(self._owner, PLAIN_CALL)
        kind = type(self._owner)
        member = next(vars(x)[self._key] for x in kind.__mro__ if self._key in vars(x))
        return member.__get__(self._owner, kind)

    def on(self) -> None:
        attributes = self._owner.__dict__
        with _LOCK:
            self.hidden, self._thread = attributes.get(self._key, _MISSING), get_ident()
            attributes[self._key], self.calls = self, 0

    def off(self) -> None:
        attributes = self._owner.__dict__
        with _LOCK:
            above, self._thread = attributes.get(self._key), 0
            if above is self and self.hidden is _MISSING:
                del attributes[self._key]
            elif above is self:
                attributes[self._key] = self.hidden
            while isinstance(above, Patch) and above is not self:  # A later patch hides this one.
                if above.hidden is self:
                    above.hidden = self.hidden
                above = above.hidden


class Patches(list[Patch]):
    """A block in which all of these patches are on."""

    def __enter__(self) -> None:
        for patch in self:
            patch.on()

    def __exit__(self, *_: Any) -> None:
        for patch in self:
            patch.off()

    def without(self, function: Callable[..., Any], *args: Any) -> Any:
        """Calls `function` with the patches off."""
        self.__exit__()
        try:
            return function(*args)
        finally:
            self.__enter__()
