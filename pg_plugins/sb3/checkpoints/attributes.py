"""A model's attributes as entries of the file's `data`, and back."""

import base64
import pickle
import re
import warnings
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle

from pg_plugins.sb3.checkpoints.parsing import Untrusted
from pg_plugins.sb3.checkpoints.schedules import Unavailable
from pg_plugins.sb3.checkpoints.unpickling import Unpickler

_PICKLE = ":serialized:"
# To stock SB3 an entry with this key is plain JSON, so it needs none of the classes inside.
_OWN_PICKLE = ":pg_plugins:"
_OWN_LIBRARIES = re.compile(rb"pg_plugins\.|torchrl\.|tensordict\.")
# SB3 calls these classes with these arguments while it loads.
_SB3_PARTS = {"policy_class", "policy_kwargs", "rollout_buffer_class", "rollout_buffer_kwargs"}
# Stock SB3 fails to find this name, warns, and keeps its default for the attribute.
_LEFT_OUT = b"cbuiltins\nschedule_that_was_not_loaded\n."


def encode(key: str, value: Any, schedule: bool) -> Any:
    """The entry for an attribute. Unlike SB3's, it keeps tuples, integer keys and NumPy floats."""
    if _is_json(value):
        return value
    pickled = cloudpickle.dumps(value)
    fields = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    entry = {str(name): item if _is_json(item) else str(item) for name, item in fields.items()}
    entry[":type:"] = str(type(value))
    own = key not in _SB3_PARTS and (
        key.endswith(("_class", "_kwargs")) or _OWN_LIBRARIES.search(pickled)
    )
    entry[_OWN_PICKLE if own else _PICKLE] = base64.b64encode(pickled).decode()
    if own and schedule:
        entry[_PICKLE] = base64.b64encode(_LEFT_OUT).decode()
    return entry


def decode(
    cls: type, entries: dict[str, Any], schedules: Collection[str], trust: bool
) -> dict[str, Any]:
    """The attributes for a model of class `cls`."""
    unpickler, data = Unpickler(), {}
    for key, entry in entries.items():
        try:
            if not (isinstance(entry, dict) and entry.keys() & {_OWN_PICKLE, _PICKLE}):
                data[key] = entry
            elif trust:
                data[key] = pickle.loads(_pickle(entry))
            else:
                data[key] = _unpickle(unpickler, key, entry, key in schedules)
            if not trust:
                _check_role(cls, key, data[key])
        except Untrusted as error:
            raise ValueError(_advice(key, error)) from error
        except Exception as error:
            raise ValueError(f"its entry {key!r} is unreadable: {error!r}") from error
    if not (trust or _is_local(log := data.get("tensorboard_log"))):
        warnings.warn(
            f"The file's tensorboard_log, {log!r}, is no folder here, so it is turned off. "
            "Pass tensorboard_log= to load to set one.",
            stacklevel=4,
        )
        data["tensorboard_log"] = None
    return data


def _is_json(value: Any) -> bool:
    """Whether JSON gives back the very same value."""
    if type(value) is dict:
        return all(type(key) is str and _is_json(item) for key, item in value.items())
    if type(value) is list:
        return all(map(_is_json, value))
    return value is None or type(value) in (bool, int, float, str)


def _pickle(entry: dict[str, Any]) -> bytes:
    return base64.b64decode(entry.get(_OWN_PICKLE) or entry[_PICKLE])


def _unpickle(unpickler: Unpickler, key: str, entry: dict[str, Any], schedule: bool) -> Any:
    # Schedules and classes are called while loading, so the file may not pick functions for them.
    if key in _SB3_PARTS or key.endswith("_class"):
        return unpickler.value(_pickle(entry))
    if not schedule:
        return unpickler.with_functions(_pickle(entry), partial(_unavailable, key))
    try:
        return unpickler.value(_pickle(entry))
    except Untrusted as error:
        return _unavailable(key, error)


def _unavailable(key: str, error: Untrusted) -> Unavailable:
    return Unavailable(
        "Training needs a function that was not loaded. "
        f"In the file where it was first saved, {_advice(key, error)}"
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


def _advice(entry: str, error: Untrusted) -> str:
    return (
        f"the entry {entry!r} {error}. Give `load` a replacement with "
        f"custom_objects={{{entry!r}: ...}}, or pass trust=True to run the file's code."
    )
