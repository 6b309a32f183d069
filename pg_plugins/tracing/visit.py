"""One real call of an island, and what it did that the code around it can notice."""

from collections.abc import Sequence
from itertools import starmap
from operator import is_
from typing import Any

import numpy as np
from tensordict import TensorDict
from torch import Tensor

from pg_plugins.tracing.islands import Island
from pg_plugins.tracing.survey import Slot
from pg_plugins.tracing.trees import builder, flatten, opaque_items

Copies = Sequence[tuple[int, Tensor, np.ndarray | None]]
_TABLES = {dict, TensorDict}  # arguments in which an island may set entries
_SMALL = 2**16  # bytes, below which a copy is the quickest way to compare


class Visit:
    """Calls the island.

    Args:
        copies: The tensors in the arguments that are copies: each with its position, and with the
            array that it was made of, or None if it counts as edited in any case.
        scratch: Attributes through which it may pass results to the code around it.
        handed: Those of them that were set for it, and so count as changed in any case.

    Attributes:
        outputs: The tensors in its result and in whatever it changed.
        outcome: All the rest of those, or the error that it raised.
    """

    edits: dict[int, Tensor] = {}  # noqa: RUF012 (Most visits keep these defaults.)
    hooks_a_copy = False
    _left: dict[int, Any] = {}  # noqa: RUF012
    _returned: int | None = None  # which of the tables the result is

    def __init__(
        self,
        island: Island,
        args: Any,
        kwargs: Any,
        copies: Copies,
        scratch: Sequence[Slot],
        handed: Sequence[Slot],
    ) -> None:
        self.island, self._scratch = island, scratch
        self.outputs: list[Tensor] = []
        tables = [x for x in (*args, *kwargs.values()) if type(x) in _TABLES]
        entries = list(map(_entries, tables))
        before = list(starmap(dict.get, scratch))
        versions = [tensor._version for _, tensor, _ in copies]
        try:
            with island.shortcuts:
                result = getattr(island.owner, island.method)(*args, **kwargs)
        except Exception as error:
            self.outcome: Any = error
            return

        if handed or not all(map(is_, before, starmap(dict.get, scratch))):
            self._note_scratch(before, handed)
        if copies:
            self._note_edits(copies, versions)
        if tables:
            self._returned = next((n for n, x in enumerate(tables) if x is result), None)
            result = result if self._returned is None else None
        self._parts: tuple[Any, ...] = (result,)
        if tables or self.edits or self._left:
            self._parts += list(map(_changes, tables, entries)), self.edits, self._left
        self.outcome = flatten(self._parts, self.outputs), self._returned, self.hooks_a_copy

    def deliver(self, args: Any, kwargs: Any, tensors: list[Tensor], outputs: list[Tensor]) -> Any:
        """The result for a call with these arguments, which get the changes that their copies got.

        `tensors` are those in the arguments, and `outputs` stand in for the visit's own.
        """
        if isinstance(self.outcome, Exception):
            raise self.outcome
        parts = self._parts if outputs is self.outputs else builder(self.outcome[0])(iter(outputs))
        if len(parts) == 1:
            return parts[0]
        result, changes, edits, left = parts
        for n, edited in edits.items():
            (tensors[n] if n in self._tracked else tensors[n].data).copy_(edited)
        for n, value in left.items():
            holder, name = self._scratch[n]
            holder[name] = self._left_whole.get(n, value)
        tables = [x for x in (*args, *kwargs.values()) if type(x) in _TABLES]
        for table, (removed, changed) in zip(tables, changes, strict=True):
            for key in removed:
                del table[key]
            for key, value in changed.items():
                table[key] = value
        return result if self._returned is None else tables[self._returned]

    def _note_edits(self, copies: Copies, versions: list[int]) -> None:
        self.edits, self._tracked = {}, []
        for (n, tensor, array), version in zip(copies, versions, strict=True):
            if tensor._version != version:
                self._tracked.append(n)
            if array is None or tensor._version != version or _differs(tensor, array):
                self.edits[n] = tensor
            self.hooks_a_copy |= bool(tensor._backward_hooks) or tensor.retains_grad

    def _note_scratch(self, before: list[Any], handed: Sequence[Slot]) -> None:
        """In `_left`, None stands for a value that cannot be taken apart."""
        given = {(id(holder), name) for holder, name in handed}
        left = {
            n: holder.get(name)
            for n, (holder, name) in enumerate(self._scratch)
            if holder.get(name) is not before[n] or (id(holder), name) in given
        }
        new = {n: x for n, x in left.items() if x is not before[n]}
        self._left_whole = {n: x for n, x in new.items() if list(opaque_items(flatten(x, [])))}
        self._left = left | dict.fromkeys(self._left_whole)


def _entries(table: Any) -> dict[Any, Any]:
    if type(table) is dict:
        return dict(table)
    entries: dict[Any, Any] = {}
    for key, value in table._tensordict.items():
        if type(value) is TensorDict:
            entries |= {(key, *inner): x for inner, x in _entries(value).items()}
        else:
            entries[key,] = value
    return entries


def _changes(table: Any, before: dict[Any, Any]) -> tuple[list[Any], dict[Any, Any]]:
    after = _entries(table)
    changed = {key: value for key, value in after.items() if value is not before.get(key)}
    return [key for key in before if key not in after], changed


def _differs(tensor: Tensor, array: np.ndarray) -> bool:
    """An edit through `.data` or NumPy leaves no other mark."""
    now = tensor.numpy(force=True)
    return (
        now.tobytes() != array.tobytes() if now.nbytes < _SMALL else not np.array_equal(now, array)
    )
