"""Computes the distribution that a replay leaves on a policy only if someone looks at it."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pg_plugins.tracing.builder import Builder, Step, storage, tensors_in, view_of
from pg_plugins.tracing.program import live_steps
from pg_plugins.tracing.trees import builder


class LazyDistribution:
    """Makes distributions of the `shape` that `flatten` gave, whose tensors are the `values`.

    Of a stage's `steps`, those whose ids are `done` run in any case. The others that the
    distribution depends on are put off. It is called with copies of the memory that it `needs`.
    """

    def __init__(
        self, b: Builder, steps: list[Step], done: set[int], shape: Any, values: list[Tensor]
    ) -> None:
        self._steps = [step for step in live_steps(steps, values) if id(step) not in done]
        self._values, self._kind, self._build = values, shape[2], builder(shape[1][0])
        self._made = {storage(x): x for step in self._steps for x in step.outs}
        read = tensors_in([values, [step.args for step in self._steps]])
        given = {storage(x): x for x in read if not b.is_constant(x)}
        self.needs = [_whole(x) for key, x in given.items() if key not in self._made]

        def finish(instance: Any, name: str) -> Any:
            blocks = object.__getattribute__(instance, "__dict__")["blocks"]
            instance.__class__, instance.__dict__ = self._kind, self._attributes(blocks)
            return getattr(instance, name)

        self._unfinished = type(self._kind.__name__, (self._kind,), {"__getattribute__": finish})

    def __call__(self, arrays: Iterator[np.ndarray]) -> Any:
        instance: Any = object.__new__(self._unfinished)
        instance.blocks = list(islice(arrays, len(self.needs)))
        return instance

    def _attributes(self, copies: list[np.ndarray]) -> dict[str, Any]:
        blocks = {key: _whole(x).clone() for key, x in self._made.items()}
        blocks |= zip(map(storage, self.needs), map(torch.from_numpy, copies), strict=True)

        def memory(value: Tensor) -> np.ndarray:
            return view_of(blocks.get(storage(value), value), value).numpy()

        with np.errstate(all="ignore"):
            for step in self._steps:
                step.function(*step.bind(memory))
        return self._build(torch.from_numpy(memory(value).copy()) for value in self._values)


def _whole(value: Tensor) -> Tensor:
    return torch.empty(0, dtype=value.dtype).set_(value.untyped_storage())
