"""Cuts what a recorder has heard into stages, each with a program and a derivative."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from pg_plugins.compiler.ir import Step, identity, storage
from pg_plugins.compiler.passes import live_steps
from pg_plugins.compiler.program import Program
from pg_plugins.tracing.deferred import Deferred
from pg_plugins.tracing.effects import Effects
from pg_plugins.tracing.errors import NeedsIsland, Untraceable
from pg_plugins.tracing.gradients import Rest, has_hooks, leaves_of, quiet_gradients
from pg_plugins.tracing.plan import Crossing, Ending
from pg_plugins.tracing.recorder import Recorder
from pg_plugins.tracing.scratch import Scratch
from pg_plugins.tracing.stage import Derivative, Leaf, Stage
from pg_plugins.tracing.survey import Survey
from pg_plugins.tracing.trees import Build, builder, flatten, opaque_items


class Cutter:
    """Follows one recording, and keeps track of which shadow stands for which real tensor.

    Args:
        watched: Makes a block in which the recorder listens.
        takes_arrays: Whether the function's inputs are always laid out alike in memory.

    Attributes:
        has_hooks: Whether a parameter's gradient must go through torch, for its hooks.
    """

    def __init__(
        self,
        recorder: Recorder,
        survey: Survey,
        watched: Callable[[], AbstractContextManager[None]],
        takes_arrays: bool,
    ) -> None:
        self._takes_arrays = takes_arrays
        self._recorder, self._survey, self._watched = recorder, survey, watched
        self._shadows: list[Tensor] = []  # of a run's tensors
        self._positions: dict[int, int] = {}  # in that list, by id
        self._inputs: list[Tensor] = []  # their values
        self._count = 0  # how many of them are the function's inputs
        self._own = 0  # how many of the latest stage's tensors are not in scratch attributes
        # Each stage's steps, the values that it hands on, and those that its derivative reads.
        self._parts: list[tuple[list[Step], list[Tensor], list[Tensor]]] = []
        self._roots: list[tuple[Leaf, Tensor]] = []  # where torch goes on, each with a gradient
        self.has_hooks = False
        self.scratch = Scratch(survey.scratch, self._is_input)

    @property
    def operators(self) -> int:
        return self._recorder.operators

    def shadows(self, tensors: Sequence[Tensor], are_inputs: bool = False) -> list[Tensor]:
        """New tensors for the known code to use in place of these, with graphs of their own."""
        start = len(self._shadows)
        for tensor in tensors:
            # An island's output that has no gradient now may have one at another call.
            may_have = not are_inputs and torch.is_grad_enabled() and tensor.is_floating_point()
            leaf = tensor.detach().requires_grad_(tensor.requires_grad or may_have)
            # Torch would refuse a write to a leaf before the recorder could ask for an island.
            shadow = leaf.clone() if may_have else leaf
            self._inputs.append(self._recorder.add_input(shadow, like=tensor))
            self._positions[id(shadow)] = self._positions[id(leaf)] = len(self._shadows)
            self._shadows.append(shadow)
        self._count = len(tensors) if are_inputs else self._count
        return self._shadows[start:]

    def require_watched(self, items: Iterable[Any]) -> None:
        """An object that is not taken apart can cross only if the guard covers it."""
        for item in items:
            if id(item) not in self._survey.objects:
                raise NeedsIsland(f"a {type(item).__name__} passes between two kinds of code")

    def stage(self, handed: Any, is_last: bool) -> tuple[Stage, list[Tensor]]:
        """Ends a stage that hands this on. Also gives the shadows in it."""
        recorder, slots, tensors = self._recorder, self.scratch.with_shadows(), list[Tensor]()
        flatten(handed, own := list[Tensor]())
        shape = flatten((handed, [holder[name] for holder, name in slots]), tensors)
        self.require_watched(opaque_items(shape))
        self._own = len(own)
        # A tensor is made by the stage, is a module's own, or is a view of an input.
        made, fixed, views = list[Tensor](), list[Tensor](), list[Tensor]()
        for tensor in {id(x): x for x in tensors}.values():
            if id(tensor) in self._survey.tensors:
                fixed.append(tensor)
            elif not self._passes_as_it_is(tensor, is_last or not any(tensor is x for x in own)):
                (made if self._base(tensor) is None else views).append(tensor)
        made.sort(key=lambda tensor: not tensor.requires_grad)
        values = list(map(recorder.value, made))
        if is_last and any(map(recorder.is_lasting, made)):
            raise Untraceable("it returns a view of a tensor that it did not make")
        for tensor in fixed:
            recorder.value(tensor)  # so that it is guarded
        steps, effects = recorder.builder.take_steps(), recorder.effects
        derivative = self._derivative([x for x in made if x.requires_grad])
        recorder.effects = Effects()
        effects.restore()

        pool = {id(x): n for n, x in enumerate([*made, *self._shadows, *fixed, *views])}
        layouts = [(self._base(x), (x.shape, x.stride(), x.storage_offset())) for x in views]
        order = [pool[id(tensor)] for tensor in tensors]
        stage = Stage(builder(shape), slots, order, fixed, layouts, effects, derivative)  # type: ignore[arg-type]
        self._parts.append((steps, values, derivative.program.reads if derivative else []))
        if not is_last:  # Until the end, there is no telling which of its results will be needed.
            stage.program = self._program(steps, values, [x for step in steps for x in step.outs])
        return stage, tensors

    def copies(self, stage: Stage) -> list[tuple[int, np.ndarray | None]]:
        """Which of the latest stage's arguments are copies, each with its original."""
        results, order = stage.program.results, stage.order[: self._own]
        return [(order.index(n), x) for n, x in enumerate(results) if n in order]

    def differentiate(
        self, loss: Tensor, parameters: Sequence[Tensor | None]
    ) -> tuple[list[Tensor | None], Rest]:
        """Records the backward pass as far as the parameters and the islands' outputs."""
        wanted = self._positions.keys() | set(map(id, parameters))
        leaves = {key: leaf for key, leaf in leaves_of(loss).items() if key in wanted}
        gradients = quiet_gradients([loss], [*leaves.values()], None) if leaves else ()
        found = {key: x for key, x in zip(leaves, gradients, strict=True) if x is not None}
        for key in [key for key in found if key in self._positions or has_hooks(leaves[key])]:
            self._roots.append((self._real_leaf(leaves[key]), found.pop(key)))
            self.has_hooks |= has_hooks(leaves[key])
        return [found.get(id(x)) for x in parameters], _rest if self._roots else None

    def ending(self, outputs: Sequence[Any], shows_scratch: bool, staged: bool) -> Ending:
        """Ends the last stage of a function that returns arrays."""
        recorder, shown = self._recorder, list[Any]()
        everything = *outputs, *(gradient for _, gradient in self._roots)
        values = [recorder.value(x) if isinstance(x, Tensor) else x for x in everything]
        steps = recorder.builder.take_steps()
        done = set(map(id, live_steps(steps, values)))
        for holder, name in self.scratch.with_shadows() if shows_scratch else ():
            shape = flatten(holder[name], tensors := list[Tensor]())
            self.require_watched(opaque_items(shape))
            needs, make = list(map(recorder.value, tensors)), partial(_from_arrays, builder(shape))
            if isinstance(holder[name], Distribution):
                needs = (make := Deferred(recorder.builder, steps, done, shape, needs)).needs  # type: ignore[assignment]
            values += needs
            shown.append((holder, name, make))
        rest = next((n for n, output in enumerate(outputs) if output is _rest), None)
        ending = Ending(len(outputs), [leaf for leaf, _ in self._roots], rest, shown)
        ending.program = self._program(steps, values, [], staged)
        return ending

    def compile(self, crossings: list[Crossing], last: Stage | Ending) -> None:
        """Gives each stage its lasting program, which keeps only what later ones read."""
        stages = [crossing.stage for crossing in crossings] + [last] * isinstance(last, Stage)
        later = [] if isinstance(last, Stage) else last.program.reads
        for n, (steps, values, backward) in reversed(list(enumerate(self._parts))):
            stage: Any = stages[n]
            kept = [x for x in later if not self._recorder.is_lasting(x)] + backward
            read = set(map(storage, [*later, *backward]))
            watched = [x for x in values if storage(x) in read or self._recorder.is_lasting(x)]
            stage.program = self._program(steps, values, kept)
            if n < len(crossings):
                originals = {identity(x) for x in watched}
                crossings[n].copies = [
                    (position, None if array is None else stage.program.results[made])
                    for position, array in crossings[n].copies
                    if identity(values[made := stage.order[position]]) in originals or array is None
                ]
            later = [*later, *backward, *stage.program.reads]

    def _program(
        self, steps: list[Step], outputs: list[Any], kept: list[Tensor], staged: bool = False
    ) -> Program:
        return Program(steps, self._recorder.builder.scratch, self._inputs, outputs, kept, staged)

    def _derivative(self, outputs: list[Tensor]) -> Derivative | None:
        if not outputs:
            return None
        recorder, reached = self._recorder, list(map(leaves_of, outputs))
        leaves = {key: leaf for each in reached for key, leaf in each.items()}
        weights = [torch.zeros(output.shape, dtype=output.dtype) for output in outputs]
        inputs = [recorder.add_input(weight, like=weight) for weight in weights]
        with torch._C._EnableTorchFunction(), self._watched():
            gradients = quiet_gradients(outputs, [*leaves.values()], weights)
        found = {key: x for key, x in zip(leaves, gradients, strict=True) if x is not None}
        values, b = list(map(recorder.value, found.values())), recorder.builder
        return Derivative(
            Program(b.take_steps(), b.scratch, inputs, values),
            [self._real_leaf(leaves[key]) for key in found],
            [{n for n, key in enumerate(found) if key in each} for each in reached],
        )

    def _real_leaf(self, leaf: Tensor) -> Leaf:
        if id(leaf) not in self._positions and id(leaf) not in self._survey.tensors:
            raise Untraceable("it needs the gradient of a tensor that belongs to no module")
        return self._positions.get(id(leaf), leaf)

    def _is_input(self, item: Any) -> bool:
        return self._positions.get(id(item), self._count) < self._count

    def _passes_as_it_is(self, tensor: Tensor, is_safe: bool) -> bool:
        """An island may edit a real tensor, unless known code has yet to hand it a gradient."""
        if (position := self._positions.get(id(tensor))) is None:
            return False
        is_used = storage(self._inputs[position]) in self._recorder.used
        return is_safe or not (tensor.requires_grad and is_used)

    def _base(self, tensor: Tensor) -> int | None:
        """Which of the caller's arrays this is a view of."""
        for position, given in enumerate(self._shadows[: self._count]):
            if storage(given) == storage(tensor) and given.dtype == tensor.dtype:
                return position if self._takes_arrays else None
        return None


def _from_arrays(build: Build, arrays: Iterator[np.ndarray]) -> Any:
    return build(map(torch.from_numpy, arrays))


def _rest() -> None:
    """Marks the output in whose place a replay puts the rest of the backward pass."""
