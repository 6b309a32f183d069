"""Turns the entries of an untrusted file into attributes that a model can safely be given."""

import base64
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FunctionType
from typing import Any

from pg_plugins.sb3.checkpoints.parsing import Untrusted
from pg_plugins.sb3.checkpoints.schedules import Unavailable
from pg_plugins.sb3.checkpoints.unpickling import Unpickler

_FUNCTION = "<class 'function'>"
_CALLABLES = (_FUNCTION, "<class 'method'>", "<class 'functools.partial'>")


def decode(cls: type, entries: dict[str, Any], schedules: Collection[str]) -> dict[str, Any]:
    """The attributes for a model of class `cls`."""
    unpickler, data = Unpickler(), {}
    for key, entry in entries.items():
        with blaming(key):
            pickled = isinstance(entry, dict) and ":serialized:" in entry
            data[key] = _unpickle(unpickler, key, entry, key in schedules) if pickled else entry
            _check_role(cls, key, data[key])
    if not _is_local(log := data.get("tensorboard_log")):
        warnings.warn(
            f"The file's tensorboard_log, {log!r}, is no folder here, so it is turned off. "
            "Pass tensorboard_log= to load to set one.",
            stacklevel=3,
        )
        data["tensorboard_log"] = None
    return data


@contextmanager
def blaming(entry: str) -> Iterator[None]:
    """Name the entry in whatever goes wrong with it."""
    try:
        yield
    except Untrusted as error:
        raise ValueError(_advice(entry, error)) from error
    except Exception as error:
        raise ValueError(f"its entry {entry!r} is unreadable: {error!r}") from error


def _unpickle(unpickler: Unpickler, key: str, entry: dict[str, Any], schedule: bool) -> Any:
    pickled, kind = base64.b64decode(entry[":serialized:"]), entry.get(":type:")
    try:
        # A schedule is called while loading, so the file may not pick a function for it.
        if kind == _FUNCTION and not schedule:
            return unpickler.function(pickled)
        return unpickler.value(pickled)
    except Untrusted as error:
        if key.endswith("_class") or not (schedule or kind in _CALLABLES):
            raise
        return Unavailable(f"Training needs a function that was not loaded: {_advice(key, error)}")


def _check_role(cls: type, key: str, value: Any) -> None:
    inherited = getattr(cls, key, None)
    if key.startswith("__") or (callable(inherited) and not isinstance(inherited, type)):
        raise Untrusted("would replace a method of the model")
    if key == "env" and value is not None:
        raise Untrusted("would make an environment")  # Gymnasium imports what an id names.
    if key.endswith("_class") and isinstance(value, FunctionType):
        raise Untrusted("is a function in the place of a class")


def _is_local(log: Any) -> bool:
    """Whether logging there would create no folder outside the working one, and reach no server."""
    if log is None:
        return True
    if not isinstance(log, str | Path) or "://" in str(log):
        return False
    return Path(log).resolve().is_relative_to(Path.cwd()) or Path(log).is_dir()


def _advice(entry: str, error: Untrusted) -> str:
    return (
        f"the entry {entry!r} {error}. Give `load` a replacement with "
        f"custom_objects={{{entry!r}: ...}}, or pass trust=True to run the file's code."
    )
