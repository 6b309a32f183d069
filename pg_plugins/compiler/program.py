"""A finished trace: the steps that matter, compiled and bound to the memory that they run in."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np
from torch import Tensor

from pg_plugins.compiler import launches, passes
from pg_plugins.compiler.ir import Step, storage, storages, tensors_in, view_of

# From this size on, torch fills a tensor without gaps by a method that gives other random numbers.
_BLOCK = 16


class Program:
    """Call it, or fill `inputs` and `run`. Outputs that are not tensors are the same every time.

    Args:
        scratch: The blocks of memory that belong to results, by storage.
        kept: Values that later programs read, which stay where they were recorded.
        staged: Whether it can `rerun` with another last input, doing only what depends on that.

    Attributes:
        reads: The values that its steps and outputs need.
        computes: Whether it has any steps.
        results: The memory of each output that is a tensor.
        nbytes: The size of the scratch memory that it holds.
    """

    def __init__(
        self,
        steps: list[Step],
        scratch: dict[int, Tensor],
        inputs: Sequence[Tensor],
        outputs: Sequence[Any],
        kept: Sequence[Tensor] = (),
        staged: bool = False,
    ) -> None:
        steps = passes.hoist_draws(passes.live_steps(steps, [outputs, kept]))
        self.reads = list(tensors_in([outputs, [step.args for step in steps]]))
        self.computes = bool(steps)
        first, second = passes.split(steps, inputs[-1]) if staged else (steps, [])
        lasting, unmoved = storages([inputs, outputs, kept]), storages(kept)
        second = passes.fuse(second, lasting)
        # What the first stage makes for the second must still be there at every rerun.
        carried = storages([step.outs for step in first])
        lasting |= carried & storages([step.args + step.outs for step in second])
        first = passes.fuse(first, lasting)
        movable = {key: block for key, block in scratch.items() if key not in unmoved}
        blocks, sizes = passes.share_memory(first + second, movable, lasting), dict[int, int]()

        def memory(value: Tensor) -> np.ndarray:
            block = blocks.get(storage(value), value)
            if storage(value) in scratch:
                sizes[storage(block)] = block.untyped_storage().nbytes()
            return view_of(block, value).numpy()

        needed = storages([self.reads, kept])
        self.inputs = [(n, memory(v)) for n, v in enumerate(inputs) if storage(v) in needed]
        self._actions = [launches.bind(step, memory) for step in first + second]
        self._calls = launches.link(self._actions)
        self._draw = _lone_draw(first + second)
        self._noise = memory(self._draw.outs[0]) if self._draw else np.empty(0)
        self._drawn: list[np.ndarray] = []  # numbers for the coming runs, from last to first
        self._after_draw = self._calls[1:]
        self._second_stage = launches.link(self._actions[len(first) :])
        self._last_input = memory(inputs[-1]) if staged else np.empty(0)
        self.results = list(map(memory, tensors_in(outputs)))
        self._outputs = [
            memory(output).copy if isinstance(output, Tensor) else repeat(output).__next__
            for output in outputs
        ]
        self.nbytes = sum(sizes.values())

    def __bool__(self) -> bool:
        """Whether running it does anything."""
        return bool(self.inputs or self._calls or self._outputs)

    def run(self) -> list[Any]:
        calls = self._calls
        if self._drawn:
            calls, self._noise[...] = self._after_draw, self._drawn.pop()
        for call in calls:
            call()
        return [output() for output in self._outputs]

    def draw_ahead(self, runs: int) -> None:
        """Draw the random numbers of the next `runs` runs now, in place of any that are left.

        A draw takes four times as long between other work, when the CPU has forgotten its code.
        """
        self._drawn = []
        if self._draw and runs:
            like = self._draw.outs[0]
            rows = like.new_empty((runs, *like.shape, 2))[..., 0]  # With gaps, so one at a time.
            self._draw.function(rows)
            self._drawn = list(rows.numpy()[::-1])

    def __call__(self, arrays: Sequence[np.ndarray]) -> list[Any]:
        for position, buffer in self.inputs:
            buffer[...] = arrays[position]
        return self.run()

    def rerun(self, last_input: np.ndarray) -> list[Any]:
        return _run(self._last_input, self._second_stage, self._outputs, last_input)

    def over_rows(self, arrays: Sequence[np.ndarray], count: int) -> Callable[..., list[Any]]:
        """The program as a function of which `count` rows of `arrays` are its inputs.

        A row that is negative or too large raises `IndexError`.
        """
        rows, gathers = np.zeros(count, np.int64), []
        for position, buffer in self.inputs:
            source = arrays[position]
            if (buffer.shape, buffer.dtype) != ((count, *source.shape[1:]), source.dtype):
                raise ValueError("The rows are not of the shape and dtype of the program's input.")
            if buffer.size:
                index = rows.reshape(count, *[1] * (buffer.ndim - 1))
                gathers.append(launches.gather(source, index, 0, buffer))
        return partial(_run, rows, launches.link([*gathers, *self._actions]), self._outputs)


def _lone_draw(steps: list[Step]) -> Step | None:
    """The first step, if it draws a few random numbers and no other step may draw any."""
    if not steps or [x for x in steps if x.kind == "call" and x.has_effect] != steps[:1]:
        return None
    draw = steps[0]
    is_small = not draw.args and draw.outs[0].numel() < _BLOCK and draw.outs[0].is_contiguous()
    return draw if is_small else None


def _run(buffer: np.ndarray, calls: list[Any], outputs: list[Any], given: np.ndarray) -> list[Any]:
    buffer[...] = given
    for call in calls:
        call()
    return [output() for output in outputs]
