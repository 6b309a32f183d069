"""What one call of a traced function has done so far, and how to start it again in plain torch."""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pg_plugins.tracing.island_call import IslandCall, current_settings, settings_since
from pg_plugins.tracing.islands import Island
from pg_plugins.tracing.patches import Patch, Patches
from pg_plugins.tracing.snapshot import Slots
from pg_plugins.tracing.trees import flatten


class SideEffects:
    """A backup of the tensors that some operators write to, and of the generator if they draw."""

    def __init__(self, written: Iterable[Tensor] = (), draws: bool = False) -> None:
        self._backups: list[tuple[Tensor, Tensor]] = []
        self._generator: Tensor | None = None
        self.add(written, draws)

    def __bool__(self) -> bool:
        return bool(self._backups) or self._generator is not None

    def add(self, written: Iterable[Tensor], draws: bool) -> None:
        self._backups += [(tensor.data, tensor.data.clone()) for tensor in written]
        if draws and self._generator is None:
            self._generator = torch.get_rng_state()

    def now(self) -> SideEffects:
        """A new backup of the same things."""
        return SideEffects((tensor for tensor, _ in self._backups), self._generator is not None)

    def restore(self) -> None:
        if self._generator is not None:
            torch.set_rng_state(self._generator)
        for tensor, backup in reversed(self._backups):
            tensor.copy_(backup)


class IslandReached(BaseException):
    """Ends a call that was meant to go only as far as its next island."""


@dataclass
class CallState:
    """The progress of one call through its stages and islands."""

    function: Callable[..., Any]
    inputs: list[Tensor]
    tensors: list[Tensor]  # The inputs, and then the outputs of each island so far.
    arrays: list[np.ndarray]  # The same, as programs take them.
    island_calls: list[IslandCall]
    effects: list[SideEffects]  # A backup from the start of each stage so far.
    islands: Collection[Island] = ()
    scratch: Slots = ()

    def receive(self, call: IslandCall) -> None:
        """Makes an island's outputs available to the stages after it."""
        self.tensors += call.outputs
        self.arrays += [output.numpy(force=True) for output in call.outputs]

    def copy(self) -> CallState:
        tensors, calls, effects = self.tensors.copy(), self.island_calls.copy(), self.effects.copy()
        return CallState(
            self.function, self.inputs, tensors, [], calls, effects, self.islands, self.scratch
        )

    def call_eagerly(self, stand_ins: Sequence[Tensor] | None = None) -> Any:
        """Calls the function itself. An island that has run already just gives its result again.

        With `stand_ins` for `tensors`, the first island that has not run raises `IslandReached`.
        """
        calls, effects, settings = deque(self.island_calls), deque(self.effects), current_settings()
        present = [each.now() for each in effects]
        replacements = iter(stand_ins[len(self.inputs) :] if stand_ins else ())

        def rewind() -> None:
            """A stage that has run starts from its backup, so it draws the same random numbers."""
            for each in [effects.popleft()] if effects else present:
                each.restore()

        def at_island(island: Island, args: Any, kwargs: Any) -> Any:
            if not (calls and calls[0].island.key == island.key):
                if stand_ins is not None:
                    raise IslandReached(args, kwargs, settings_since(settings))
                owner, method = island.owner, island.method
                return patches.without(lambda: getattr(owner, method)(*args, **kwargs))
            call = calls.popleft()
            flatten((args, kwargs, settings_since(settings)), tensors := list[Tensor]())
            outputs = [next(replacements) for _ in call.outputs] if stand_ins else call.outputs
            rewind()
            return call.deliver(args, kwargs, tensors, outputs)

        patches = intercepting(self.islands if calls or stand_ins is not None else (), at_island)
        rewind()
        with patches:
            return self.function(*(stand_ins or self.inputs)[: len(self.inputs)])


def intercepting(islands: Collection[Island], handler: Callable[..., Any]) -> Patches:
    """A block in which this thread's calls of an island go to `handler(island, args, kwargs)`."""
    return Patches(Patch(x.owner, x.method, partial(handler, x)) for x in islands)
