"""A finished recording: stages of replayed code, with an island after each but the last."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from pg_plugins._torch import run_backward
from pg_plugins.compiler.program import Program
from pg_plugins.tracing.call_state import CallState, IslandReached, SideEffects
from pg_plugins.tracing.gradients import gradients_by_id
from pg_plugins.tracing.island_call import IslandCall, call_with_settings
from pg_plugins.tracing.islands import Island
from pg_plugins.tracing.snapshot import Slots
from pg_plugins.tracing.trees import Build, flatten

Leaf = int | Tensor  # Where a gradient ends: a position in `CallState.tensors`, or a parameter.


@dataclass
class ReplayPlan:
    """How to replay one function for inputs of certain shapes and dtypes."""

    island_steps: list[IslandStep]
    last: Any  # A `FinalStage`, or a `Stage` if the function returns tensors.
    islands: Collection[Island]  # All that the modules had, whether or not they were called.
    scratch: Slots
    names: list[str]  # Descriptions of the foreign code that runs.
    misses: int = 0  # How many replays in a row have deviated.
    # For each input: its position, its shape and dtype, and where the last stage wants it.
    inputs: Sequence[tuple[int, Any, Any, np.ndarray | None]] = ()

    def take(self, arrays: Sequence[np.ndarray]) -> bool:
        """Gives the last stage these inputs, if they fit. It is quicker than finding their plan."""
        if len(arrays) != len(self.inputs):
            return False
        for position, shape, dtype, buffer in self.inputs:
            array = arrays[position]
            if array.shape != shape or (array.dtype is not dtype and array.dtype != dtype):
                return False
            if buffer is not None:
                buffer[...] = array
        return True

    @property
    def nbytes(self) -> int:
        stages = [*(step.stage for step in self.island_steps), self.last]
        derivatives = filter(None, (getattr(stage, "derivative", None) for stage in stages))
        inner: Any = (x for step in self.island_steps for x in step.island.shortcuts)
        parts = [x.program for x in (*stages, *derivatives)] + [x.plans for x in inner]
        return sum(part.nbytes for part in parts)

    @cached_property
    def replays_nothing(self) -> bool:
        """Whether islands do all the work, so that calling the function itself is quicker."""
        steps = (x.stage.program.computes or x.island.shortcuts for x in self.island_steps)
        return not (self.last.program.computes or any(steps))


@dataclass
class IslandStep:
    """A stage, the island that it leads to, and what that island did when it was recorded."""

    stage: Stage
    island: Island
    outcome: Any = None
    layouts: Sequence[tuple[torch.Size, torch.dtype, bool]] = ()  # The last is `requires_grad`.

    def run(self, state: CallState) -> IslandCall:
        (args, kwargs, settings), tensors = self.stage(state)
        copies = [(n, tensors[n], array) for n, array in self.stage.copies]
        given = self.island, args, kwargs, copies, state.scratch, self.stage.slots
        call = call_with_settings(settings, IslandCall, *given) if settings else IslandCall(*given)
        state.island_calls.append(call)
        return call

    def expects(self, call: IslandCall) -> bool:
        """Whether the call differs from the recorded one only in its tensors' values."""
        if call.outcome != self.outcome:
            return False
        for x, (shape, dtype, has_gradient) in zip(call.outputs, self.layouts, strict=True):
            if x.shape != shape or x.dtype is not dtype or x.requires_grad > has_gradient:
                return False
        return True


@dataclass
class FinalStage:
    """The last stage of a function that returns arrays."""

    program: Program  # Gives the outputs, the gradients of `roots`, and the arrays for `shown`.
    count: int  # How many outputs the function has.
    roots: list[Leaf]  # Where torch takes over the backward pass.
    rest: int | None  # Which output is the function that makes torch do so.
    shown: list[tuple[dict[str, Any], str, Callable[..., Any]]]  # Attributes to set, and how.

    def __call__(self, state: CallState) -> list[Any]:
        return self.finish(self.program(state.arrays), state.tensors)

    def finish(self, outputs: list[Any], tensors: Sequence[Tensor] = ()) -> list[Any]:
        """Turns the program's outputs into the function's."""
        more = iter(outputs[self.count :])
        if self.rest is not None:
            pairs = zip(_resolve(self.roots, tensors), map(torch.from_numpy, more), strict=False)
            outputs[self.rest] = partial(_backward, [x for x in pairs if x[0].requires_grad])
        for holder, name, build in self.shown:
            holder[name] = build(more)
        return outputs[: self.count]


@dataclass
class Derivative:
    """A stage's backward pass, from those of its results that have gradients, which come first."""

    program: Program  # Takes the gradients of the results, and gives those of the leaves.
    leaves: list[Leaf]
    reached: list[set[int]]  # For each result, the positions of the leaves that it depends on.

    def __post_init__(self) -> None:
        # Torch makes the parameters' graph nodes anew at each call, unless something keeps them.
        self._nodes = [get_gradient_edge(x) for x in self.leaves if isinstance(x, Tensor)]

    def __call__(self, weights: Sequence[Tensor | None]) -> list[Tensor | None]:
        """The leaves' gradients, from what the stage's latest call has left in memory."""
        arrays: Any = [0 if x is None else x.numpy() for x in weights]
        reached = set().union(*compress(self.reached, [x is not None for x in weights]))
        gradients = enumerate(self.program(arrays))
        return [torch.from_numpy(x) if n in reached else None for n, x in gradients]


@dataclass
class Stage:
    """Replayed code whose results go to foreign code, as tensors that torch can differentiate."""

    build: Build  # Puts the chosen tensors together into its result and the values for `slots`.
    slots: Slots  # The scratch attributes that it sets.
    order: list[int]  # Chooses among its program's results, the call's tensors, `fixed`, `views`.
    fixed: list[Tensor]  # Parameters and buffers.
    views: list[tuple[Any, ...]]  # Each is an input's position, a shape, strides and an offset.
    effects: SideEffects
    derivative: Derivative | None
    program: Program = field(init=False)
    # The copies that it makes for an island, in which an edit must be noticed. Each is a position
    # among the arguments, and the original array, or None if the recorded call edited that copy.
    copies: Sequence[tuple[int, np.ndarray | None]] = ()
    calls: int = 0
    was_recomputed: bool = False

    def __call__(self, state: CallState) -> tuple[Any, list[Tensor]]:
        """Its result, and the tensors in that."""
        state.effects.append(self.effects.now() if self.effects else self.effects)
        self.calls += 1  # A run that fails at a branch also overwrites what the last one left.
        made = list(map(torch.from_numpy, self.program(state.arrays))) if self.program else []
        if derivative := self.derivative:
            count, leaves = len(derivative.reached), _resolve(derivative.leaves, state.tensors)
            made[:count] = _replayed(self, state.copy(), made[:count], *leaves)
        views = [state.tensors[n].as_strided(*layout) for n, *layout in self.views]
        pool = [*made, *state.tensors, *self.fixed, *views]
        tensors = [pool[n] for n in self.order]
        handed, values = self.build(iter(tensors))
        for n, (holder, name) in enumerate(self.slots):
            holder[name] = values[n]
        return handed, tensors

    def recompute(self, state: CallState, weights: Sequence[Tensor | None]) -> Sequence[Any]:
        """The leaves' gradients, by running the stage's code in torch and not its `derivative`."""
        assert self.derivative
        self.was_recomputed, twice = True, torch.is_grad_enabled()
        present = [each.now() for each in state.effects]
        scratch = [(holder, name, holder[name]) for holder, name in state.scratch if name in holder]
        with torch.enable_grad():
            stand_ins = [x.clone() if x.requires_grad else x for x in state.tensors]
            nodes = [x.grad_fn for x in stand_ins]
            try:
                handed = state.call_eagerly(stand_ins)
            except IslandReached as island:
                handed = island.args
        flatten((handed, [holder[name] for holder, name in self.slots]), tensors := list[Tensor]())
        given = [(tensors[self.order.index(n)], x) for n, x in enumerate(weights) if x is not None]
        given = [pair for pair in given if pair[0].requires_grad]
        leaves = _resolve(self.derivative.leaves, stand_ins)
        # This pass stops at the stand-ins. Torch's own pass carries the gradients on from there.
        stops = [x.register_hook(lambda *_: (None,)) for x in nodes if x]
        found = gradients_by_id([x for x, _ in given], leaves, [x for _, x in given], twice)
        for stop in stops:
            stop.remove()
        for each in present:
            each.restore()
        for holder, name, value in scratch:
            holder[name] = value
        return [found.get(id(leaf)) for leaf in leaves]


class _Replayed(torch.autograd.Function):
    """Makes a stage one node of torch's autograd graph, between the nodes that islands make."""

    @staticmethod
    def forward(ctx: Any, stage: Stage, state: CallState, made: list[Tensor], *_: Tensor) -> Any:
        ctx.stage, ctx.state, ctx.call = stage, state, stage.calls
        ctx.set_materialize_grads(False)
        return tuple(made)

    @staticmethod
    def backward(ctx: Any, *weights: Tensor | None) -> Any:
        stage, is_wanted = ctx.stage, any(weight is not None for weight in weights)
        # A replayed derivative cannot be differentiated, and a later call overwrites its inputs.
        if is_wanted and (torch.is_grad_enabled() or ctx.call != stage.calls):
            return None, None, None, *stage.recompute(ctx.state, weights)
        return None, None, None, *stage.derivative(weights)


# `apply`, without its slow search for `vmap`'s tensors. A stage never runs inside `vmap`.
_replayed = super(torch.autograd.Function, _Replayed).apply


def _resolve(leaves: Sequence[Leaf], tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensors[leaf] if type(leaf) is int else leaf for leaf in leaves]  # type: ignore[misc]


def _backward(pairs: list[tuple[Tensor, Tensor]]) -> None:
    """`torch.autograd.backward`, without its checks, which cost a tenth of the pass."""
    if pairs:
        roots, weights = zip(*pairs, strict=True)
        run_backward(roots, weights, False, False, (), allow_unreachable=True, accumulate_grad=True)
