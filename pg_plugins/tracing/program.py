"""A finished trace: the steps that matter, bound to the memory that they run in."""

from collections import defaultdict
from collections.abc import Sequence
from contextvars import Context
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from pg_plugins.tracing.builder import Step, storage, tensors_in, view_of
from pg_plugins.tracing.threads import one_thread

_THREADED_PRODUCT = 2**18  # multiply-adds, above which OpenBLAS may share out a product


class Program:
    """Call it, or fill `inputs` and `run`. Outputs that are not tensors are the same every time.

    Args:
        kept: Values that later programs read, which stay where they were recorded.
        staged: Whether it can `rerun` with another last input, doing only what depends on that.

    Attributes:
        reads: The values that its steps and outputs need.
        computes: Whether it has any steps.
        results: The memory of each output that is a tensor.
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
        steps = live_steps(steps, [outputs, kept])
        self.reads = list(tensors_in([outputs, [step.args for step in steps]]))
        needed = set(map(storage, [*self.reads, *kept]))
        first, second = _stages(steps, inputs[-1]) if staged else (steps, [])
        steps, carried = first + second, [step.args for step in second]
        made_later = set(map(storage, tensors_in([step.outs for step in second])))
        lasting = [value for value in tensors_in(carried) if storage(value) not in made_later]
        memory = _Memory(scratch, steps, [*inputs, *tensors_in(outputs), *lasting], kept)
        self.inputs = [(n, memory(v)) for n, v in enumerate(inputs) if storage(v) in needed]
        self._calls = [partial(step.function, *step.bind(memory)) for step in steps]
        self.computes = bool(steps)
        self._second_stage = self._calls[len(first) :]
        self._last_input = memory(inputs[-1]) if staged else np.empty(0)
        self.results = list(map(memory, tensors_in(outputs)))
        self.nbytes = memory.nbytes()
        self._outputs = [
            memory(output).copy if isinstance(output, Tensor) else partial(_same, output)
            for output in outputs
        ]
        # Torch overflows and divides by zero in silence. NumPy keeps that choice in the context.
        self._context = Context()
        self._context.run(np.seterr, all="ignore")
        self._run = _run_on_one_blas_thread if any(map(_wakes_blas_threads, steps)) else _run

    def __bool__(self) -> bool:
        """Whether running it does anything."""
        return bool(self.inputs or self._calls or self._outputs)

    def run(self) -> list[Any]:
        return self._context.run(self._run, self._calls, self._outputs)

    def __call__(self, arrays: Sequence[np.ndarray]) -> list[Any]:
        for position, buffer in self.inputs:
            buffer[...] = arrays[position]
        return self._context.run(self._run, self._calls, self._outputs)

    def rerun(self, last_input: np.ndarray) -> list[Any]:
        self._last_input[...] = last_input
        return self._context.run(self._run, self._second_stage, self._outputs)


def _run(calls: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
    for call in calls:
        call()
    return [output() for output in outputs]


def _wakes_blas_threads(step: Step) -> bool:
    is_product = step.function in (np.ndarray.dot, np.matmul)
    return is_product and step.outs[0].numel() * step.args[0].shape[-1] > _THREADED_PRODUCT


def _run_on_one_blas_thread(calls: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
    with one_thread(torch_too=False):
        return _run(calls, outputs)


def _same(value: Any) -> Any:
    return value


def live_steps(steps: list[Step], outputs: Sequence[Any]) -> list[Step]:
    """The steps that an output or an effect depends on."""
    needed = set(map(storage, tensors_in(outputs)))
    live = []
    for step in reversed(steps):
        if step.has_effect or not needed.isdisjoint(map(storage, step.outs)):
            needed.update(map(storage, tensors_in(step.args)))
            live.append(step)
    return live[::-1]


def _stages(steps: list[Step], varying: Tensor) -> tuple[list[Step], list[Step]]:
    """The steps that do not depend on `varying`, and those that do."""
    stages: tuple[list[Step], list[Step]] = [], []
    dependent = {storage(varying)}
    for step in steps:
        depends = not dependent.isdisjoint(map(storage, tensors_in(step.args)))
        stages[depends].append(step)
        if depends:
            dependent.update(map(storage, step.outs))
    return stages


class _Memory:
    """Maps values to arrays. A result reuses a block whose contents are dead, to stay in cache."""

    def __init__(
        self,
        scratch: dict[int, Tensor],
        steps: list[Step],
        lasting: list[Tensor],
        unmoved: Sequence[Tensor],
    ) -> None:
        movable = scratch.keys() - set(map(storage, unmoved))
        self._scratch, self._held = scratch, dict[int, int]()
        last_use = {
            storage(value): step for step in steps for value in tensors_in((step.args, step.outs))
        }
        for value in lasting:
            last_use.pop(storage(value), None)
        dying = defaultdict(list)
        for key, step in last_use.items():
            dying[id(step)].append(key)

        self._blocks: dict[int, Tensor] = {}
        free: dict[int, list[Tensor]] = defaultdict(list)
        for step in steps:
            for key in filter(movable.__contains__, map(storage, step.outs)):
                spare = free[scratch[key].untyped_storage().nbytes()]
                self._blocks[key] = spare.pop() if spare else scratch[key]
            for key in filter(self._blocks.__contains__, dying[id(step)]):
                free[scratch[key].untyped_storage().nbytes()].append(self._blocks[key])

    def nbytes(self) -> int:
        """The size of the blocks that have been handed out."""
        return sum(self._held.values())

    def __call__(self, value: Tensor) -> np.ndarray:
        block = self._blocks.get(storage(value), value)
        if storage(value) in self._scratch:
            self._held[storage(block)] = block.untyped_storage().nbytes()
        return view_of(block, value).numpy()
