"""Cuts the recorded operators into stages, one before each island and one at the end."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from pg_plugins import _torch
from pg_plugins.compiler.ir import Step, identity, storage
from pg_plugins.compiler.passes import live_steps
from pg_plugins.compiler.program import Program
from pg_plugins.tracing.call_state import SideEffects
from pg_plugins.tracing.deferred import LazyDistribution
from pg_plugins.tracing.errors import NeedsIsland, TooSmall, Untraceable
from pg_plugins.tracing.gradients import Gradients, gradients_by_id, leaves_of
from pg_plugins.tracing.islands import Island
from pg_plugins.tracing.patches import Patches
from pg_plugins.tracing.plan import Derivative, FinalStage, Leaf, Stage
from pg_plugins.tracing.recorder import OperatorRecorder
from pg_plugins.tracing.snapshot import Slot, Snapshot
from pg_plugins.tracing.trees import Build, Shape, builder, flatten, opaque_items


@dataclass
class Options:
    """How a function is to be recorded."""

    admit: Callable[[Island], Patches]  # Gives an island's shortcuts, or raises to refuse it.
    shows_scratch: bool = False  # Whether a replay sets the scratch attributes at its end.
    staged: bool = False  # Whether it can be run again with only its last input changed.
    takes_arrays: bool = True  # If not, it takes and returns tensors, with their gradients.
    min_operators: int = 0


class StageCutter:
    """Follows one recording. The recorder hears what runs in a block that `listen` makes."""

    def __init__(
        self,
        recorder: OperatorRecorder,
        snapshot: Snapshot,
        listen: Callable[[], AbstractContextManager[Any]],
        options: Options,
    ) -> None:
        self._recorder, self._snapshot = recorder, snapshot
        self._listen, self._options = listen, options
        self._shadows: list[Tensor] = []  # Stand-ins for the inputs and the islands' outputs.
        self._positions: dict[int, int] = {}  # Their positions in that list, by id.
        self._inputs: list[Tensor] = []  # Where a program keeps each of them.
        self._input_count = 0  # How many of them are the function's inputs.
        # Each stage so far, with its steps and the values that it hands on.
        self._stages: list[tuple[Stage, list[Step], list[Tensor]]] = []
        self._roots: list[tuple[Leaf, Tensor]] = []  # Gradients that torch must carry further.
        self.has_hooks = False  # Whether one of those is a parameter's, which has a hook.

    def shadows(self, tensors: Sequence[Tensor], are_inputs: bool = False) -> list[Tensor]:
        """New tensors for library code to use in place of these, with graphs of their own."""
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
        self._input_count += len(tensors) * are_inputs
        return self._shadows[start:]

    def is_input(self, item: Any) -> bool:
        return self._positions.get(id(item), self._input_count) < self._input_count

    def require_watched(self, shape: Shape) -> None:
        """An object that `flatten` cannot take apart may be passed on only if it is guarded."""
        for item in opaque_items(shape):
            if id(item) not in self._snapshot.objects:
                raise NeedsIsland(f"a {type(item).__name__} passes between two kinds of code")

    def stage(self, handed: Any, is_last: bool = False) -> tuple[Stage, list[Tensor]]:
        """Ends a stage whose result is `handed`. Also gives the shadows in that result."""
        recorder, slots, tensors = self._recorder, self._scratch_to_set(), list[Tensor]()
        flatten(handed, arguments := list[Tensor]())
        shape = flatten((handed, [holder[name] for holder, name in slots]), tensors)
        self.require_watched(shape)
        # A tensor is made by the stage, is a module's own, or is a view of an input.
        made, fixed, views = list[Tensor](), list[Tensor](), list[Tensor]()
        for tensor in {id(x): x for x in tensors}.values():
            may_be_edited = not is_last and any(tensor is x for x in arguments)
            if id(tensor) in self._snapshot.tensors:
                fixed.append(tensor)
            elif self._needs_copy(tensor, may_be_edited):
                (made if self._viewed_input(tensor) is None else views).append(tensor)
        made.sort(key=lambda tensor: not tensor.requires_grad)
        values = list(map(recorder.value, made))
        if is_last and any(map(recorder.is_lasting, made)):
            raise Untraceable("it returns a view of a tensor that it did not make")
        for tensor in fixed:
            recorder.value(tensor)  # It counts as read, so the guard will cover it.
        steps, effects = recorder.builder.take_steps(), recorder.effects
        derivative = self._derivative([x for x in made if x.requires_grad])
        recorder.effects = SideEffects()
        effects.restore()

        pool = {id(x): n for n, x in enumerate([*made, *self._shadows, *fixed, *views])}
        layouts = [(self._viewed_input(x), x.shape, x.stride(), x.storage_offset()) for x in views]
        order = [pool[id(tensor)] for tensor in tensors]
        stage = Stage(builder(shape), slots, order, fixed, layouts, effects, derivative)
        self._stages.append((stage, steps, values))
        if not is_last:  # For now it keeps every result, since later stages may read any.
            stage.program = self._program(steps, values, [x for step in steps for x in step.outs])
            results, given = enumerate(stage.program.results), order[: len(arguments)]
            stage.copies = [(given.index(n), array) for n, array in results if n in given]
        return stage, tensors

    def differentiate(self, loss: Tensor, parameters: Sequence[Tensor | None]) -> Gradients:
        """Records the backward pass as far as the parameters and the islands' outputs."""
        wanted = self._positions.keys() | set(map(id, parameters))
        leaves = {key: leaf for key, leaf in leaves_of(loss).items() if key in wanted}
        found = gradients_by_id([loss], leaves.values(), None)
        for key in list(found):
            has_hooks = any(_torch.gradient_hooks_of(leaves[key]))
            if has_hooks or key in self._positions:
                self._roots.append((self._real_leaf(leaves[key]), found.pop(key)))
                self.has_hooks |= has_hooks
        return [found.get(id(x)) for x in parameters], _rest if self._roots else None

    def finish(self, result: Any) -> Stage | FinalStage:
        """Ends the last stage, and makes each earlier one keep only what later ones read."""
        if self._recorder.operators < self._options.min_operators:
            raise TooSmall
        takes_arrays, is_lasting = self._options.takes_arrays, self._recorder.is_lasting
        last = self._final_stage(result) if takes_arrays else self.stage(result, is_last=True)[0]
        later = last.program.reads if takes_arrays else []
        for stage, steps, values in reversed(self._stages):
            backward = stage.derivative.program.reads if stage.derivative else []
            kept = [x for x in later if not is_lasting(x)] + backward
            stage.program = self._program(steps, values, kept)
            # An island's edit of a copy matters only if the original is used again.
            read = set(map(storage, [*later, *backward]))
            used = {identity(x) for x in values if storage(x) in read or is_lasting(x)}
            stage.copies = [
                (position, None if array is None else stage.program.results[made])
                for position, array in stage.copies
                if identity(values[made := stage.order[position]]) in used or array is None
            ]
            later = [*later, *backward, *stage.program.reads]
        return last

    def _final_stage(self, outputs: Sequence[Any]) -> FinalStage:
        recorder, shown = self._recorder, list[Any]()
        everything = *outputs, *(gradient for _, gradient in self._roots)
        values = [recorder.value(x) if isinstance(x, Tensor) else x for x in everything]
        steps = recorder.builder.take_steps()
        done = set(map(id, live_steps(steps, values)))
        for holder, name in self._scratch_to_set() if self._options.shows_scratch else ():
            shape = flatten(holder[name], tensors := list[Tensor]())
            self.require_watched(shape)
            needs = list(map(recorder.value, tensors))
            make: Any = partial(_from_arrays, builder(shape))
            if isinstance(holder[name], Distribution):
                make = LazyDistribution(recorder.builder, steps, done, shape, needs)
                needs = make.needs
            values += needs
            shown.append((holder, name, make))
        rest = next((n for n, output in enumerate(outputs) if output is _rest), None)
        program = self._program(steps, values, [], self._options.staged)
        return FinalStage(program, len(outputs), [leaf for leaf, _ in self._roots], rest, shown)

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
        with _torch.with_function_modes(), self._listen():
            found = gradients_by_id(outputs, leaves.values(), weights)
        values, b = list(map(recorder.value, found.values())), recorder.builder
        return Derivative(
            Program(b.take_steps(), b.scratch, inputs, values),
            [self._real_leaf(leaves[key]) for key in found],
            [{n for n, key in enumerate(found) if key in each} for each in reached],
        )

    def _real_leaf(self, leaf: Tensor) -> Leaf:
        if id(leaf) not in self._positions and id(leaf) not in self._snapshot.tensors:
            raise Untraceable("it needs the gradient of a tensor that belongs to no module")
        return self._positions.get(id(leaf), leaf)

    def _scratch_to_set(self) -> list[Slot]:
        """Where library code has left a result. The caller itself sets those that hold inputs."""
        new = [(x, key) for x, key, old in self._snapshot.scratch_values if x.get(key) is not old]
        return [(holder, name) for holder, name in new if not self.is_input(holder[name])]

    def _needs_copy(self, tensor: Tensor, may_be_edited: bool) -> bool:
        """A shadow's real tensor is passed on as it is, unless an edit could spoil its gradient."""
        if (position := self._positions.get(id(tensor))) is None:
            return True
        is_used = storage(self._inputs[position]) in self._recorder.used
        return may_be_edited and tensor.requires_grad and is_used

    def _viewed_input(self, tensor: Tensor) -> int | None:
        """Which input this is a view of. Only arrays are sure to have the same layout next time."""
        for position, given in enumerate(self._shadows[: self._input_count]):
            if storage(given) == storage(tensor) and given.dtype == tensor.dtype:
                return position if self._options.takes_arrays else None
        return None


def _from_arrays(build: Build, arrays: Iterator[np.ndarray]) -> Any:
    return build(map(torch.from_numpy, arrays))


def _rest() -> None:
    """Marks the output in whose place a replay puts the rest of the backward pass."""
