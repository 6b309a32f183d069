"""One call of a function with islands: what they have given so far, and how to start over."""

from collections import deque
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from pg_plugins.tracing.effects import Effects
from pg_plugins.tracing.islands import Island
from pg_plugins.tracing.patches import Patch, Patches
from pg_plugins.tracing.settings import current_settings, settings_since
from pg_plugins.tracing.survey import Slot
from pg_plugins.tracing.trees import flatten
from pg_plugins.tracing.visit import Visit


class Reached(BaseException):
    """Ends a call at an island, and carries that island's arguments."""


class Run:
    """What one call has done so far.

    Attributes:
        tensors: The function's inputs, and then the outputs of each visit.
        arrays: The same, as programs take them.
        effects: For each stage that has begun, what it changes, as it was before.
    """

    def __init__(
        self, function: Callable[..., Any], inputs: list[Tensor], arrays: list[np.ndarray]
    ) -> None:
        self.function, self.inputs = function, inputs
        self.tensors, self.arrays = inputs.copy(), arrays
        self.visits: list[Visit] = []
        self.effects: list[Effects] = []
        self.islands: Collection[Island] = ()
        self.scratch: Sequence[Slot] = ()

    def receive(self, visit: Visit) -> None:
        """Make a visit's outputs available to the stages after it."""
        self.tensors += visit.outputs
        self.arrays += [output.numpy(force=True) for output in visit.outputs]

    def so_far(self) -> Run:
        """A copy that later visits leave alone."""
        other = Run(self.function, self.inputs, [])
        other.tensors, other.visits = self.tensors.copy(), self.visits.copy()
        other.effects, other.islands, other.scratch = (
            self.effects.copy(),
            self.islands,
            self.scratch,
        )
        return other

    def again(self, stand_ins: Sequence[Tensor] | None = None) -> Any:
        """Really call the function. An island that has run gives its result, and runs no more.

        With `stand_ins` for `tensors`, it raises `Reached` at the first island that has not run.
        """
        visits, effects = deque(self.visits), deque(self.effects)
        settings = current_settings()
        present = [each.now() for each in effects]
        replacements = deque(stand_ins[len(self.inputs) :] if stand_ins else ())

        def rewind() -> None:
            """The known code draws and writes as it did, and then goes on from the present."""
            for each in [effects.popleft()] if effects else present:
                each.restore()

        def cross(island: Island, args: Any, kwargs: Any) -> Any:
            if not (visits and visits[0].island.key == island.key):
                if stand_ins is not None:
                    raise Reached(args, kwargs, settings_since(settings))
                return patches.without(
                    lambda: getattr(island.owner, island.method)(*args, **kwargs)
                )
            visit, tensors = visits.popleft(), list[Tensor]()
            flatten((args, kwargs, settings_since(settings)), tensors)
            outputs = (
                [replacements.popleft() for _ in visit.outputs] if stand_ins else visit.outputs
            )
            rewind()
            return visit.deliver(args, kwargs, tensors, outputs)

        patches = intercepting(self.islands if visits or stand_ins is not None else (), cross)
        rewind()
        with patches:
            return self.function(*(stand_ins or self.inputs)[: len(self.inputs)])


def intercepting(islands: Collection[Island], cross: Callable[..., Any]) -> Patches:
    """A block in which this thread's calls of an island go to `cross(island, args, kwargs)`."""
    return Patches(Patch(x.owner, x.method, partial(cross, x)) for x in islands)
