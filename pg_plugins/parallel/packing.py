"""Turns what passes between processes into bytes.

Pickle takes microseconds for each NumPy array or scalar. The infos of a MuJoCo env hold enough
scalars for that to rival the step itself, so actions and infos are first made into plain data.
"""

import io
import pickle
import traceback
from collections import defaultdict
from typing import Any

import cloudpickle
import numpy as np

_CODES = {np.dtype(code).type: code for code in "?bBhHiIlLqQefd"}
_OTHER = "O"


def dumps(value: Any) -> bytes:
    """Pickle names a class, which keeps its identity. Cloudpickle can also send a lambda."""
    try:
        return pickle.dumps(value)
    except pickle.PicklingError, AttributeError:
        _LocalPickler(file := io.BytesIO()).dump(value)
        return file.getvalue()


class _LocalPickler(cloudpickle.Pickler):
    """Keeps the identity of a class that a function defined before the fork."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type) and "<locals>" in value.__qualname__:
            place = value.__base__, value.__qualname__, id(value)
            return _local_class, (*place, cloudpickle.dumps(value))
        return super().reducer_override(value)


def _local_class(base: type, name: str, address: int, pickled: bytes) -> type:
    subclasses: list[type] = type.__subclasses__(base)
    for kind in subclasses:
        if id(kind) == address and kind.__qualname__ == name:
            return kind
    return pickle.loads(pickled)


def pack_actions(actions: Any, rows: range) -> Any:
    """These rows of the actions, each with the type, dtype and shape that the caller gave it."""
    if type(actions) is np.ndarray and actions.dtype.kind in "biuf":
        part = actions[rows.start : rows.stop]
        return part.shape, part.dtype.str, bytearray(part.tobytes())
    return [actions[row] for row in rows]


def unpack_actions(packed: Any) -> Any:
    return np.ndarray(*packed) if type(packed) is tuple else packed


def pack_infos(infos: list[Any]) -> Any:
    """The keys of each info, each value's type code, and the values grouped by that code."""
    codes: list[str] = []
    groups: dict[str, Any] = defaultdict(list)
    for info in infos:
        if type(info) is not dict:
            return infos
        for value in info.values():
            code = _CODES.get(type(value), _OTHER)
            codes.append(code)
            groups[code].append(value)
    others = groups.pop(_OTHER, [])
    numbers = {code: np.array(group, code).tobytes() for code, group in groups.items()}
    return list(map(tuple, infos)), "".join(codes), numbers, others


def unpack_infos(packed: Any) -> list[Any]:
    if type(packed) is list:
        return packed
    keys, codes, numbers, others = packed
    groups: Any = {code: iter(np.frombuffer(data, code)) for code, data in numbers.items()}
    groups[_OTHER] = iter(others)
    values = map(next, map(groups.__getitem__, codes))
    return [dict(zip(names, values)) for names in keys]  # noqa: B905 (Each takes only its own.)


def portable(error: BaseException, place: str) -> BaseException:
    """A copy of the error with its traceback as a note, or a RuntimeError if it has no copy."""
    trace = "".join(traceback.format_exception(error)).rstrip()
    try:
        copy = pickle.loads(dumps(error))
    except Exception:
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    copy.add_note(f"\nIn {place}:\n{trace}")
    return copy
