"""A finished recording: stages of known code, with an island after each but the last."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import Variable

from pg_plugins.compiler.program import Program
from pg_plugins.tracing.errors import Deviation
from pg_plugins.tracing.islands import Island
from pg_plugins.tracing.run import Run
from pg_plugins.tracing.settings import under
from pg_plugins.tracing.stage import Leaf, Stage, real_leaves
from pg_plugins.tracing.survey import Slot
from pg_plugins.tracing.visit import Visit


@dataclass
class Crossing:
    """A stage and the island that it leads to.

    Attributes:
        copies: The arguments that are copies of something that later stages read: the position of
            each, and the original, or None if the island edited it when it was recorded.
        outcome: What the visit came to when it was recorded.
        layouts: The shape and dtype of each of that visit's outputs, and whether it had a gradient.
    """

    stage: Stage
    island: Island
    copies: list[tuple[int, np.ndarray | None]] = field(default_factory=list)
    outcome: Any = None
    layouts: list[tuple[torch.Size, torch.dtype, bool]] = field(default_factory=list)

    def visit(self, run: Run) -> Visit:
        (args, kwargs, settings), tensors = self.stage(run)
        copies = [(n, tensors[n], array) for n, array in self.copies]
        arguments = self.island, args, kwargs, copies, run.scratch, self.stage.slots
        visit = under(settings, Visit, *arguments) if settings else Visit(*arguments)
        run.visits.append(visit)
        return visit

    def expects(self, visit: Visit) -> bool:
        if visit.outcome != self.outcome:
            return False
        for x, (shape, dtype, has_gradient) in zip(visit.outputs, self.layouts, strict=True):
            if x.shape != shape or x.dtype is not dtype or x.requires_grad > has_gradient:
                return False
        return True


@dataclass
class Ending:
    """The last stage of a function that returns arrays.

    Attributes:
        program: Gives the function's `count` outputs, the gradients of the `roots`, and then the
            arrays from which to make what is `shown`.
        roots: Where torch takes the backward pass over.
        rest: Which output is the function that makes it do so.
        shown: The scratch attributes to set, each with the function that makes its value.
    """

    count: int
    roots: list[Leaf]
    rest: int | None
    shown: list[tuple[dict[str, Any], str, Callable[..., Any]]]
    program: Program = field(init=False)

    def __call__(self, run: Run) -> list[Any]:
        return self.finish(self.program(run.arrays), run.tensors)

    def finish(self, outputs: list[Any], tensors: Sequence[Tensor] = ()) -> list[Any]:
        """The function's own outputs, from the program's."""
        more = iter(outputs[self.count :])
        if self.rest is not None:
            pairs = zip(real_leaves(self.roots, tensors), map(torch.from_numpy, more), strict=False)
            outputs[self.rest] = partial(_backward, [x for x in pairs if x[0].requires_grad])
        for holder, name, build in self.shown:
            holder[name] = build(more)
        return outputs[: self.count]


@dataclass
class Plan:
    """How to replay one function for one layout of its inputs.

    Attributes:
        islands: All that there were when it was recorded, crossed or not.
        names: What really runs.
    """

    crossings: list[Crossing]
    last: Any  # an `Ending`, or a `Stage` for a function that returns tensors
    islands: Collection[Island]
    scratch: Sequence[Slot]
    names: list[str]
    misses: int = 0  # how many calls in a row have deviated

    @property
    def nbytes(self) -> int:
        stages = [*(crossing.stage for crossing in self.crossings), self.last]
        derivatives = filter(None, (getattr(stage, "derivative", None) for stage in stages))
        inner = (x for crossing in self.crossings for x in crossing.island.inner_plans)
        return sum(x.program.nbytes for x in (*stages, *derivatives)) + sum(x.nbytes for x in inner)

    @cached_property
    def is_all_islands(self) -> bool:
        """Whether it replays nothing, so that calling the function itself is quicker."""
        stages = [*(crossing.stage for crossing in self.crossings), self.last]
        shortcuts = any(crossing.island.shortcuts for crossing in self.crossings)
        return not (shortcuts or any(stage.program.computes for stage in stages))

    def cross(self, run: Run, holds: Callable[[], bool]) -> None:
        """Run all but the last stage. After a `Deviation`, `run.again` gives the result."""
        run.islands, run.scratch = self.islands, self.scratch
        for crossing in self.crossings:
            visit = crossing.visit(run)
            if not crossing.expects(visit):
                raise Deviation(f"{crossing.island.reason} gives results of changing kinds")
            if not holds():
                raise Deviation(f"{crossing.island.reason} changes what library code uses")
            run.receive(visit)
        self.misses = 0


def _backward(pairs: list[tuple[Tensor, Tensor]]) -> None:
    if pairs:
        # This is `torch.autograd.backward`, without its checks, which cost a tenth of the pass.
        tensors, gradients = zip(*pairs, strict=True)
        options = {"allow_unreachable": True, "accumulate_grad": True}
        Variable._execution_engine.run_backward(tensors, gradients, False, False, (), **options)
