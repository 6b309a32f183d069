"""The known code between two islands, which hands its results on as real tensors."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from pg_plugins.compiler.program import Program
from pg_plugins.tracing.effects import Effects
from pg_plugins.tracing.gradients import quiet_gradients
from pg_plugins.tracing.run import Reached, Run
from pg_plugins.tracing.survey import Slot
from pg_plugins.tracing.trees import Build, flatten

Leaf = int | Tensor  # a position in a run's tensors, or a parameter


@dataclass
class Derivative:
    """How gradients pass back through the first few tensors that a stage makes.

    Attributes:
        program: Takes their gradients, and gives those of the `leaves`.
        reached: For each of them, the positions of the leaves that it depends on.
    """

    program: Program
    leaves: list[Leaf]
    reached: list[set[int]]

    def __post_init__(self) -> None:
        # Torch makes these nodes anew at each call, unless something keeps them.
        self._nodes = [get_gradient_edge(x) for x in self.leaves if isinstance(x, Tensor)]


@dataclass
class Stage:
    """Call it to replay its program, and to put together an island's arguments.

    Attributes:
        build: Makes what is handed on, and the values for the `slots`, of the tensors in `order`.
        slots: The scratch attributes that it sets.
        order: Positions among the tensors that it makes, the run's, the `fixed` and the `views`.
        fixed: Parameters and buffers.
        views: Each is a position among the run's inputs, and the layout of a view of that one.
    """

    build: Build
    slots: list[Slot]
    order: list[int]
    fixed: list[Tensor]
    views: list[tuple[int, tuple[Any, ...]]]
    effects: Effects
    derivative: Derivative | None
    program: Program = field(init=False)
    calls: int = 0
    was_recomputed: bool = False

    def __call__(self, run: Run) -> tuple[Any, list[Tensor]]:
        """What it hands on, and the tensors in that."""
        run.effects.append(self.effects.now() if self.effects else self.effects)
        made = list(map(torch.from_numpy, self.program(run.arrays))) if self.program else []
        self.calls += 1
        if derivative := self.derivative:
            count = len(derivative.reached)
            leaves = real_leaves(derivative.leaves, run.tensors)
            made[:count] = _replayed(self, run.so_far(), made[:count], *leaves)
        views = [run.tensors[n].as_strided(*layout) for n, layout in self.views]
        pool = [*made, *run.tensors, *self.fixed, *views]
        tensors = [pool[n] for n in self.order]
        handed, values = self.build(iter(tensors))
        for n, (holder, name) in enumerate(self.slots):
            holder[name] = values[n]
        return handed, tensors

    def gradients(self, weights: Sequence[Tensor | None]) -> list[Tensor | None]:
        """The leaves' gradients, from what the latest call has left in memory."""
        derivative: Any = self.derivative
        arrays = [0 if x is None else x.numpy() for x in weights]
        reached = set().union(*compress(derivative.reached, [x is not None for x in weights]))
        gradients = enumerate(derivative.program(arrays))
        return [torch.from_numpy(x) if n in reached else None for n, x in gradients]

    def recomputed_gradients(self, run: Run, weights: Sequence[Tensor | None]) -> Sequence[Any]:
        """`gradients`, by really running the known code, so that they have gradients themselves."""
        derivative: Any = self.derivative
        self.was_recomputed, twice, is_open = True, torch.is_grad_enabled(), [False]
        present = [each.now() for each in run.effects]
        scratch = [(holder, name, holder[name]) for holder, name in run.scratch if name in holder]
        with torch.enable_grad():
            stand_ins = [_Gate.apply(x, is_open) if x.requires_grad else x for x in run.tensors]
            try:
                handed = run.again(stand_ins)
            except Reached as island:
                handed = island.args
        tensors: list[Tensor] = []
        flatten((handed, [holder[name] for holder, name in self.slots]), tensors)
        given = [(tensors[self.order.index(n)], x) for n, x in enumerate(weights) if x is not None]
        given = [pair for pair in given if pair[0].requires_grad]
        leaves = real_leaves(derivative.leaves, stand_ins)
        wanted = [leaf for leaf in leaves if leaf.requires_grad]
        outputs, weights = [x for x, _ in given], [x for _, x in given]
        found = iter(quiet_gradients(outputs, wanted, weights, create_graph=twice))
        is_open[0] = True
        for each in present:
            each.restore()
        for holder, name, value in scratch:
            holder[name] = value
        return [next(found) if leaf.requires_grad else None for leaf in leaves]


def real_leaves(leaves: Sequence[Leaf], tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensors[leaf] if type(leaf) is int else leaf for leaf in leaves]  # type: ignore[misc]


class _Replayed(torch.autograd.Function):
    """Makes a stage one node of torch's own graph, between the nodes that islands make."""

    @staticmethod
    def forward(ctx: Any, stage: Stage, run: Run, made: list[Tensor], *_: Tensor) -> Any:
        ctx.stage, ctx.run, ctx.call = stage, run, stage.calls
        ctx.set_materialize_grads(False)
        return tuple(made)

    @staticmethod
    def backward(ctx: Any, *weights: Tensor | None) -> Any:
        stage = ctx.stage
        is_wanted = any(weight is not None for weight in weights)
        if is_wanted and (torch.is_grad_enabled() or ctx.call != stage.calls):
            return None, None, None, *stage.recomputed_gradients(ctx.run, weights)
        return None, None, None, *stage.gradients(weights)


# `apply`, without the search for `vmap`'s tensors. A stage never runs inside that.
_replayed = super(torch.autograd.Function, _Replayed).apply


class _Gate(torch.autograd.Function):
    """Its input, from which no gradient goes on until the gate is open."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, is_open: list[bool]) -> Tensor:
        ctx.is_open = is_open
        ctx.set_materialize_grads(False)
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        return gradient if ctx.is_open[0] else None, None
