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
    __slots__ = ("_handler", "_hidden", "_name", "_owner", "_thread", "calls")

    def __init__(self, owner: Any, method: str, handler: Handler) -> None:
        # Python ignores an instance's `__call__`, but torch looks for a compiled call there.
        self._name = COMPILED_CALL if method == CALL else method
        self._owner, self._handler = owner, handler
        self._hidden: Any = _MISSING  # The attribute that it has taken the place of.
        self._thread = 0
        self.calls = 0  # Counted since it was last put on.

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
        if self._name == COMPILED_CALL:
            return getattr(self._owner, PLAIN_CALL)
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
            while isinstance(above, Patch) and above is not self:  # A later patch hides this one.
                if above._hidden is self:
                    above._hidden = self._hidden
                above = above._hidden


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


def unpatched(owner: Any, name: str) -> Any:
    """The owner's own attribute of that name, looking past any patches. None if it has none."""
    value = vars(owner).get(name)
    while isinstance(value, Patch):
        value = value._hidden
    return None if value is _MISSING else value
