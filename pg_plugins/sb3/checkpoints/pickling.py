"""Pickles a value, and notes what in it could not be saved or will be hard to load."""

import io
from types import FunctionType
from typing import Any

import cloudpickle


class Pickler(cloudpickle.Pickler):
    """If `lenient`, a part of the value that cannot be pickled is written as None."""

    def __init__(self, lenient: bool = False) -> None:
        self._stream, self._lenient = io.BytesIO(), lenient
        self.left_out: list[str] = []
        self.local_classes: list[str] = []
        super().__init__(self._stream)

    def dumps(self, value: Any) -> bytes:
        self._whole = value
        self.dump(value)
        return self._stream.getvalue()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type) and "<locals>" in value.__qualname__:
            self.local_classes.append(value.__qualname__)
        if not self._lenient or value is self._whole or isinstance(value, type | FunctionType):
            return super().reducer_override(value)
        try:
            reduce = self.dispatch_table.get(type(value))
            return reduce(value) if reduce else value.__reduce_ex__(cloudpickle.DEFAULT_PROTOCOL)
        except Exception as error:
            self.left_out.append(str(error))
            return type(None), ()
