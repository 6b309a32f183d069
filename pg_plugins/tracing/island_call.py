"""One real call of an island, and what it did that the replayed code around it can notice."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from contextvars import copy_context
from itertools import starmap
from operator import is_
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from tensordict.nn.probabilistic import interaction_type, set_interaction_type
from torch import Tensor
from torchrl.modules import recurrent_mode, set_recurrent_mode

from pg_plugins._torch import backward_hooks_of, version_of
from pg_plugins.tracing.islands import Island
from pg_plugins.tracing.snapshot import Slots
from pg_plugins.tracing.trees import builder, flatten, opaque_items

Copies = Sequence[tuple[int, Tensor, np.ndarray | None]]
Settings = dict[Any, Any]  # `key(value)` is a block in which one setting has that value.
_TABLES = {dict, TensorDict}  # The kinds of argument in which an island may set entries.
_SMALL = 2**16  # Arrays with fewer bytes are compared most quickly as `bytes`.


class IslandCall:
    """Calls the island, and notes its result and its changes to arguments and scratch attributes.

    Args:
        copies: The arguments in which to look for edits. Each is a position, a tensor, and the
            array that it is a copy of, or None if it counts as edited in any case.
        scratch: The attributes through which the island may pass results to the code around it.
        handed: Those of them that were set for it, and so count as changed in any case.
    """

    # Most calls keep these defaults, and so do not spend time on setting them.
    edits: dict[int, Tensor] = {}  # noqa: RUF012
    hooks_a_copy = False  # Whether it put a gradient hook on one of the `copies`.
    _left: dict[int, Any] = {}  # noqa: RUF012 (What it left in each scratch attribute.)
    _returned: int | None = None  # Which of the tables in its arguments it returned.

    def __init__(
        self, island: Island, args: Any, kwargs: Any, copies: Copies, scratch: Slots, handed: Slots
    ) -> None:
        self.island, self._scratch = island, scratch
        self.outputs: list[Tensor] = []  # The tensors in its result and in whatever it changed.
        tables = [x for x in (*args, *kwargs.values()) if type(x) in _TABLES]
        entries = list(map(_entries, tables))
        before = list(starmap(dict.get, scratch))
        versions = [version_of(tensor) for _, tensor, _ in copies]
        try:
            with island.shortcuts:
                result = getattr(island.owner, island.method)(*args, **kwargs)
        except Exception as error:
            self.outcome: Any = error  # Otherwise, all that it did but for `outputs`.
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
        """Repeats the call's changes on these arguments, and gives its result, without running it.

        `tensors` are those in the arguments, and `outputs` stand in for the call's own.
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
            if is_tracked := version_of(tensor) != version:  # Autograd has seen the edit.
                self._tracked.append(n)
            if array is None or is_tracked or _differs(tensor, array):
                self.edits[n] = tensor
            self.hooks_a_copy |= bool(backward_hooks_of(tensor)) or tensor.retains_grad

    def _note_scratch(self, before: list[Any], handed: Slots) -> None:
        """A value that `flatten` cannot take apart goes in `_left_whole`, with None in `_left`."""
        given = {(id(holder), name) for holder, name in handed}
        self._left, self._left_whole = {}, {}
        for n, (holder, name) in enumerate(self._scratch):
            is_new = (value := holder.get(name)) is not before[n]
            if is_new and list(opaque_items(flatten(value, []))):
                self._left[n], self._left_whole[n] = None, value
            elif is_new or (id(holder), name) in given:
                self._left[n] = value


def current_settings() -> Settings:
    """What the code around an island may set for it, besides its arguments."""
    return {
        torch.set_grad_enabled: torch.is_grad_enabled(),
        set_interaction_type: interaction_type(),
        set_recurrent_mode: recurrent_mode(),
    } | {variable.set: value for variable, value in copy_context().items()}


def settings_since(earlier: Settings) -> Settings:
    return {key: x for key, x in current_settings().items() if x is not earlier.get(key)}


def call_with_settings(settings: Settings, function: Callable[..., Any], *args: Any) -> Any:
    with ExitStack() as stack:
        for key, value in settings.items():
            stack.enter_context(key(value))
        return function(*args)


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
    """Finds an edit through `.data` or NumPy, which does not change the tensor's version."""
    x = tensor.numpy(force=True)
    return x.tobytes() != array.tobytes() if x.nbytes < _SMALL else not np.array_equal(x, array)
