"""A finished trace: the steps that matter, compiled and bound to the memory that they run in."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import repeat, takewhile
from typing import Any

import numpy as np
from torch import Tensor

from pg_plugins.compiler import launches, passes
from pg_plugins.compiler.ir import Step, storage, storages, tensors_in, view_of

_FEW_NUMBERS = 256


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
        draws = takewhile(lambda step: step.kind == "call" and not step.args, first)
        self._noise = [memory(step.outs[0]) for step in draws]
        self._draws_only_at_start = not any(step.has_effect for step in first[len(self._noise) :] if step.kind == 'call')
        self._after_draws = self._calls[len(self._noise) :]
        self._drawn: list[list[tuple[np.ndarray, np.ndarray]]] = []  # The next run's are last.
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
            calls = self._after_draws
            for buffer, numbers in self._drawn.pop():
                buffer[...] = numbers
        for call in calls:
            call()
        return [output() for output in self._outputs]

    def draw_ahead(self, runs: int) -> None:
        """Draw the random numbers of the next `runs` runs now, in place of any that are left.

        A draw takes four times as long between other work, when the CPU has forgotten its code.
        """
        draws, noise, self._drawn = self._calls[: len(self._noise)], self._noise, []
        if self._draws_only_at_start and 0 < sum(x.size for x in noise) <= _FEW_NUMBERS:
            for _ in range(runs):
                for draw in draws:
                    draw()
                self._drawn.append([(buffer, buffer.copy()) for buffer in noise])
            self._drawn.reverse()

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


def _run(buffer: np.ndarray, calls: list[Any], outputs: list[Any], given: np.ndarray) -> list[Any]:
    buffer[...] = given
    for call in calls:
        call()
    return [output() for output in outputs]
