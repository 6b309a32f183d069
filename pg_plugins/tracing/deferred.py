"""Computes the distribution that a replay leaves on a policy only if someone looks at it."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import islice
from threading import Lock
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pg_plugins.compiler.builder import Builder
from pg_plugins.compiler.ir import Step, map_tensors, storage, tensors_in, view_of
from pg_plugins.compiler.passes import live_steps
from pg_plugins.compiler.program import Program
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
        self._lock = Lock()  # Its program has one set of arrays.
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
        with self._lock:
            return self._build(map(torch.from_numpy, self._program(copies)))

    @cached_property
    def _program(self) -> Program:
        """The remaining steps, in memory of their own."""
        blocks = {storage(x): _whole(x).clone() for x in (*self.needs, *self._made.values())}

        def moved(tree: Any) -> Any:
            return map_tensors(lambda x: view_of(blocks.get(storage(x), x), x), tree)

        steps = [replace(x, args=moved(x.args), outs=moved(x.outs)) for x in self._steps]
        return Program(steps, {}, moved(self.needs), moved(self._values))


def _whole(value: Tensor) -> Tensor:
    return torch.empty(0, dtype=value.dtype).set_(value.untyped_storage())
