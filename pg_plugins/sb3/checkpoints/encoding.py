"""Turns a model's attributes into entries, and warns about those that will not load."""

import json
import re
import reprlib
from contextlib import suppress
from itertools import islice
from typing import Any, NoReturn

from pg_plugins.sb3.checkpoints import archive, entries, schedules
from pg_plugins.sb3.checkpoints.entries import OWN_PICKLE, PICKLE, SB3_PARTS, TYPE, as_text
from pg_plugins.sb3.checkpoints.pickling import Pickler
from pg_plugins.sb3.checkpoints.unpickling import Unpickler

_OWN_LIBRARIES = re.compile(rb"pg_plugins\.|torchrl\.|tensordict\.")
# Stock SB3 fails to find this name, warns, and keeps its default for the attribute.
_LEFT_OUT = b"cbuiltins\nschedule_that_was_not_loaded\n."
_MAX_JSON_DEPTH = 50


def encode(cls: Any, values: dict[str, Any]) -> dict[str, Any]:
    """The entries for a model. Unlike SB3's, they keep tuples, integer keys and NumPy floats."""
    data, needed = {}, entries.needed(cls)
    # What `load` would refuse as too much JSON is pickled. The rest of the limit is for headings.
    room = archive.MAX_JSON_VALUES * 9 // 10
    for key, value in values.items():
        try:
            if _is_json(value) and (size := archive.count_values(_json(value))) <= room:
                data[key], room = value, room - size
            elif key in cls._schedules or schedules.unwrapped(value) is not value:
                data[key] = _schedule_entry(key, value, key in needed)
            else:
                data[key] = (_needed_entry if key in needed else _optional_entry)(key, value)
        except Exception as error:
            raise TypeError(
                f"Cannot save the attribute {key!r}: {error}. Leave it out with exclude=[{key!r}]."
            ) from error
    sizes = {key: len(_json(entry)) for key, entry in data.items()}
    for key in sorted(sizes.keys() - needed, key=sizes.__getitem__, reverse=True):
        if sum(sizes.values()) > archive.MAX_DATA_BYTES * 9 // 10:
            del data[key], sizes[key]
            entries.warn(f"The attribute {key!r} is not saved: it is too large for `load` to read.")
    return data


def _needed_entry(key: str, value: Any) -> dict[str, Any]:
    pickler = Pickler()
    pickled = pickler.dumps(value)
    try:
        if entries.takes_functions(key):
            Unpickler(len(pickled)).with_functions(pickled, _refuse)
        else:
            Unpickler(len(pickled)).value(pickled)
    except Exception as error:
        entries.warn(
            f"This file will need more than a plain `load`: {entries.explanation(key, error)}"
        )
    else:
        for name in pickler.local_classes[:1]:
            entries.warn(
                f"The entry {key!r} holds the class {name}, which no other program can import. "
                "Define it at the top of a module, or else define it again before `load`."
            )
    return _entry(key, value, pickled)


def _optional_entry(key: str, value: Any) -> dict[str, Any]:
    pickler = Pickler(lenient=True)
    pickled = pickler.dumps(value)
    if pickler.left_out:
        entries.warn(f"Part of the attribute {key!r} is saved as None: {pickler.left_out[0]}.")
    return _entry(key, value, pickled)


def _schedule_entry(key: str, value: Any, is_setting: bool) -> dict[str, Any]:
    """Store samples of a schedule without state. Unless it is a function, pickle it as well."""
    data = schedules.as_data(value)
    entry = _entry(key, data, _LEFT_OUT if data is None else Pickler().dumps(data))
    entry.setdefault(PICKLE, as_text(_LEFT_OUT))
    if data is value or (data is not None and schedules.is_function(value)):
        return entry
    try:
        entry[OWN_PICKLE] = as_text(pickled := Pickler().dumps(value))
        Unpickler(len(pickled)).schedule(pickled)
    except Exception:
        if data is not None:
            entry.pop(OWN_PICKLE, None)
            return entry
        message = (
            f"The schedule {key!r} may have state, so it was not sampled. After `load` the model "
            f"predicts, and training needs the schedule: pass {key}= to `load`."
        )
        entry.setdefault(OWN_PICKLE, as_text(Pickler().dumps(schedules.Unavailable(message))))
        if is_setting:
            entries.warn(message)
    return entry


def _entry(key: str, value: Any, pickled: bytes) -> dict[str, Any]:
    entry = {}
    with suppress(Exception):  # The fields are only for people who read the file.
        for name, item in islice((value if isinstance(value, dict) else vars(value)).items(), 100):
            short = _is_json(item) and len(_json(item)) < 200
            entry[str(name).strip(":")] = item if short else reprlib.repr(item)
    own = key not in SB3_PARTS and (
        key.endswith(("_class", "_kwargs")) or _OWN_LIBRARIES.search(pickled)
    )
    return entry | {TYPE: str(type(value)), OWN_PICKLE if own else PICKLE: as_text(pickled)}


def _is_json(value: Any, depth: int = 0) -> bool:
    """Whether JSON gives back the very same value."""
    if type(value) is dict:
        if not all(type(key) is str and key not in (PICKLE, OWN_PICKLE) for key in value):
            return False
        value = list(value.values())
    if type(value) is list:
        return depth < _MAX_JSON_DEPTH and all(_is_json(item, depth + 1) for item in value)
    if type(value) is int:
        return value.bit_length() < 10_000  # Python refuses to print a much longer one.
    return value is None or type(value) in (bool, float, str)


def _json(value: Any) -> bytes:
    return json.dumps(value, indent=4).encode()  # SB3 writes it with this indent.


def _refuse(error: Exception) -> NoReturn:
    raise error
