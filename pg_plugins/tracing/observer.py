"""Sees every Python function that runs during a recording."""

import ctypes
import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from types import CodeType, FrameType
from typing import Any, NoReturn

from pg_plugins._torch import MODULE_CALL_CODE
from pg_plugins.tracing.errors import NeedsIsland, Untraceable
from pg_plugins.tracing.known import is_known_module

# What these modules call is the traced function, which is replayed even if it is not a library's.
_CALLERS = ("pg_plugins.tracing.recording", "pg_plugins.tracing.traced")

# These are from Python's C API. They pause and resume all hooks that watch this thread's calls.
_this_thread = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))
_pause, _resume = (
    ctypes.PYFUNCTYPE(None, ctypes.c_void_p)((name, ctypes.pythonapi))
    for name in ("PyThreadState_EnterTracing", "PyThreadState_LeaveTracing")
)


def unobserved[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Hides a function and all that it calls from any `Observer`, and from debuggers too.

    `sys.setprofile` could do that, but each switch makes Python prepare all running code afresh,
    which took a third of a recording's time.
    """

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        thread = _this_thread()
        try:
            _pause(thread)
            return function(*args, **kwargs)
        finally:
            _resume(thread)

    return call


class Observer:
    """Calls `on_foreign` when library code is about to run foreign code."""

    def __init__(self, on_foreign: Callable[[Untraceable, FrameType], NoReturn]) -> None:
        self.code: dict[CodeType, dict[str, Any]] = {}  # Library code that ran, with its globals.
        self.owners: dict[int, Any] = {}  # The objects whose library methods ran, by id.
        self.own_code: set[CodeType] = set()  # The traced function and its helpers, if foreign.
        self._on_foreign = on_foreign
        self._import: FrameType | None = None  # What runs during an import is ignored.

    @contextmanager
    def watching(self) -> Iterator[None]:
        # A finaliser that the garbage collector happened to run would look like foreign code.
        previous, collects = sys.getprofile(), gc.isenabled()
        gc.disable()
        sys.setprofile(self._see)
        try:
            yield
        finally:
            sys.setprofile(previous if callable(previous) else None)
            if collects:
                gc.enable()

    def _see(self, frame: FrameType, event: str, _: Any) -> None:
        code, home = frame.f_code, _home(frame) if event == "call" else ""
        if self._import is not None or event != "call":
            if event == "return" and frame is self._import:
                self._import = None
        elif home.startswith(("importlib._bootstrap", "_frozen_importlib")):
            self._import = frame
        elif home == "torch.random":
            self._on_foreign(NeedsIsland("it sets torch's generator"), frame)
        elif not is_known_module(home):
            if (caller := _home(frame.f_back)) not in _CALLERS and is_known_module(caller):
                self._on_foreign(NeedsIsland(f"it calls {code.co_qualname}"), frame)
            self.own_code.add(code)
        elif not home.startswith("pg_plugins.tracing"):
            self.code[code] = frame.f_globals
            # Even the call of an island starts in `Module.__call__`, so that does not count.
            if code is not MODULE_CALL_CODE and (owner := owner_of(frame)) is not None:
                self.owners[id(owner)] = owner


def owner_of(frame: FrameType) -> Any:
    """The `self` or `cls` of the method that runs in this frame, or None."""
    name = frame.f_code.co_varnames[:1]
    return frame.f_locals.get(name[0]) if name in (("self",), ("cls",)) else None


def _home(frame: FrameType | None) -> str:
    return (frame and frame.f_globals.get("__name__")) or ""
