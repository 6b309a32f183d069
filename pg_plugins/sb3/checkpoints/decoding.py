"""Turns a file's entries back into a model's attributes."""

import pickle
from base64 import b64decode
from functools import partial
from pathlib import Path
from typing import Any

from pg_plugins.sb3.checkpoints import entries, schedules
from pg_plugins.sb3.checkpoints.parsing import Untrusted
from pg_plugins.sb3.checkpoints.unpickling import Unpickler


def decode(cls: Any, saved: dict[str, Any], trust: bool, file_size: int) -> dict[str, Any]:
    """The attributes for a model of class `cls`."""
    unpickler, data, needed = Unpickler(file_size), dict(saved), entries.needed(cls)
    sizes = {key: sum(map(len, entries.pickles(entry))) for key, entry in saved.items()}
    # Needed and small entries go first, so that a huge optional one cannot use up the limits.
    for key in sorted(saved, key=lambda key: (key not in needed, key[:1] != "_", sizes[key])):
        pickles = entries.pickles(saved[key])
        # A saved pickle always has a type. An entry without one is damaged, which is an error.
        optional = key not in needed and (not pickles or entries.TYPE in saved[key])
        try:
            if len(pickles) > 1 or (pickles and key in cls._schedules):
                data[key] = _schedule(unpickler, key, pickles, trust)
            elif pickles:
                data[key] = _value(unpickler, key, b64decode(pickles[0]), trust, optional)
            if not trust:
                _check_role(cls, key, data[key])
        except Exception as error:
            if not optional:
                raise ValueError(entries.explanation(key, error)) from error
            del data[key]
            entries.warn(f"An attribute was not loaded: {entries.explanation(key, error)}")
    if not (trust or _is_local(log := data.get("tensorboard_log"))):
        entries.warn(
            f"The file's tensorboard_log, {log!r}, is no folder here, so it is turned off. "
            "Pass tensorboard_log= to load to set one."
        )
        data["tensorboard_log"] = None
    return data


def _schedule(unpickler: Unpickler, key: str, pickles: list[str], trust: bool) -> Any:
    """The schedule itself if this program can build it, or else its samples, or a stand-in."""
    # Even with trust the safe reader goes first: another Python's bytecode may crash this one.
    readers: list[Any] = [unpickler.schedule, pickle.loads] if trust else [unpickler.schedule]
    errors: list[Exception] = []
    for index, text in enumerate(pickles):
        for read in readers:
            try:
                schedule = read(b64decode(text))
            except Exception as error:
                errors.append(error)
                continue
            # Refuse constant samples: the original was probably an object that other code changes.
            if index == 0 or not schedules.is_flat(schedule):
                return schedule
    return _unavailable(key, errors[0])


def _value(unpickler: Unpickler, key: str, pickled: bytes, trust: bool, optional: bool) -> Any:
    if trust and not (key in entries.SPACES and b"gym.spaces" in pickled):
        return pickle.loads(pickled)
    with unpickler.leaving_out(optional) as errors:
        if entries.takes_functions(key):
            value = unpickler.with_functions(pickled, partial(_unavailable, key))
        else:
            value = unpickler.value(pickled)
    if errors:
        entries.warn(
            f"Part of an attribute was loaded as None: {entries.explanation(key, errors[0])}"
        )
    return value


def _unavailable(key: str, error: Exception) -> schedules.Unavailable:
    return schedules.Unavailable(
        "Training needs a function that was not loaded. "
        f"In the file where it was first saved, {entries.explanation(key, error)}"
    )


def _check_role(cls: type, key: str, value: Any) -> None:
    inherited = getattr(cls, key, None)
    if key.startswith("__") or (callable(inherited) and not isinstance(inherited, type)):
        raise Untrusted("would replace a method of the model")
    if key == "env" and value is not None:
        raise Untrusted("would make an environment")  # Gymnasium imports what an id names.


def _is_local(log: Any) -> bool:
    """Whether logging there would create no folder outside the working one, and reach no server."""
    if log is None:
        return True
    if not isinstance(log, str | Path) or "://" in str(log):
        return False
    return Path(log).resolve().is_relative_to(Path.cwd()) or Path(log).is_dir()
