"""The fast callable: when to record, when to replay, and when to just call the function."""

from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from copy import copy
from functools import partial
from operator import attrgetter, is_
from threading import RLock
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pg_plugins.tracing.errors import Deviation, Untraceable
from pg_plugins.tracing.program import Program
from pg_plugins.tracing.recorder import Recorder
from pg_plugins.tracing.snapshot import Snapshot
from pg_plugins.tracing.validation import unvalidated
from pg_plugins.tracing.watch import Setback, Watch

MAX_SHAPES = 32  # programs kept; further input shapes run eagerly
_layout = attrgetter("shape", "dtype")


class Traced:
    """Calls `function` on NumPy arrays, by replaying a trace wherever that gives the same result.

    Args:
        function: takes tensors and returns a sequence of tensors, which come back as arrays. It
            may also return constants.
        watch: the modules and tensors that it uses. Their values are read afresh at every call,
            and any other change to them makes a new trace.
        gradients: whether the function differentiates. If not, it runs under `no_grad`.
        ignored: attributes of plain objects that the function sets before it reads them.
        unused: submodules that the function never reaches, which need no checking.
        prepare: puts the modules into the mode that the function needs. Called only when needed.
        enabled: False always calls the function itself.
    """

    def __init__(
        self,
        function: Callable[..., Sequence[Any]],
        watch: Sequence[Any],
        *,
        gradients: bool = False,
        ignored: Collection[str] = (),
        unused: Sequence[Any] = (),
        prepare: Callable[[], Any] = lambda: None,
        device: torch.device | str = "cpu",
        enabled: bool = True,
    ) -> None:
        self._watch = Watch(partial(Snapshot, watch, gradients, ignored, unused))
        self._gradients, self._prepare = gradients, prepare
        self._device = torch.device(device)
        self._off = "" if self._device.type == "cpu" else f"it runs on {self._device.type}"
        self._off = self._off if enabled else "tracing is turned off"
        self._lock = RLock()  # a program has one set of arrays
        self._others: dict[Hashable, Traced] = {}
        self._start(function)

    def alongside(self, function: Callable[..., Any], *constants: Hashable) -> "Traced":
        """Another function of the same modules, after `constants`. One `check` serves both."""
        other = self._others.get((function, constants))
        if other is None:
            other = self._others[function, constants] = copy(self)
            other._start(partial(function, *constants))
        return other

    def _start(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._staged = False
        self._programs: dict[Hashable, Program] = {}
        self._setbacks: dict[Hashable, Setback] = {}
        self._reason: str | None = "it has not run yet"
        self._watch.programs.append(self._programs)

    @property
    def replayed(self) -> bool:
        """Whether the latest call was a replay."""
        return self._reason is None

    @property
    def status(self) -> str:
        """The latest call's path, which is "traced", or "eager" and the reason."""
        return "traced" if self._reason is None else f"eager: {self._reason}"

    def __call__(self, *arrays: np.ndarray) -> list[Any]:
        with self._lock:
            if not self._watch.holds():
                self.check()
            return self.unchecked(*arrays)

    def check(self) -> bool:
        """Whether the traces still hold. If not, they are dropped."""
        if self._watch.holds():
            return True
        self._prepare()
        if self._watch.holds():
            return True
        self._watch.drop()
        return False

    def unchecked(self, *arrays: np.ndarray) -> list[Any]:
        """A call that skips `check`, for loops in which no other code can run."""
        key = tuple(map(_layout, arrays))
        program = self._programs.get(key)
        if program is None:
            return self._first_call(key, arrays)
        for position, buffer in program.inputs:
            buffer[...] = arrays[position]
        self._watch.replays += 1
        self._reason = None
        try:
            return program.run()
        except Deviation:
            return self._deviate(arrays)

    def over_rows(self, *arrays: np.ndarray) -> Callable[[np.ndarray], list[Any]]:
        """`unchecked`, as a function of which rows of `arrays` to use. Unread ones cost nothing."""
        layout = tuple((array.shape[1:], array.dtype) for array in arrays)
        keys: dict[int, Hashable] = {}

        def call(rows: np.ndarray) -> list[Any]:
            if (count := len(rows)) not in keys:
                keys[count] = tuple([((count, *shape), dtype) for shape, dtype in layout])
            program = self._programs.get(keys[count])
            if program is None:
                return self.unchecked(*(array[rows] for array in arrays))
            for position, buffer in program.inputs:
                arrays[position].take(rows, 0, buffer, "clip")
            self._watch.replays += 1
            self._reason = None
            try:
                return program.run()
            except Deviation:
                return self._deviate([array[rows] for array in arrays])

        return call

    def staged(self, *arrays: np.ndarray) -> Callable[[np.ndarray], list[Any]]:
        """`unchecked`, for a function that returns a function of one more tensor.

        What the outer function computes from `arrays` is done once, not at each call. The inner
        one must draw no random numbers.
        """
        if not self._staged:
            self._outer, self._staged = self._function, True
            self._function = lambda *tensors: self._outer(*tensors[:-1])(tensors[-1])
        rerun: Callable[[np.ndarray], list[Any]] | None = None

        def call(last: np.ndarray) -> list[Any]:
            nonlocal rerun
            if rerun is not None:
                return rerun(last)
            outputs = self.unchecked(*arrays, last)
            if self.replayed:
                rerun = self._programs[tuple(map(_layout, (*arrays, last)))].rerun
            else:
                with torch.set_grad_enabled(self._gradients):
                    inner = self._outer(*map(self._tensor, arrays))
                rerun = lambda last: _arrays(inner(self._tensor(last)))  # noqa: E731
            return outputs

        return call

    def _first_call(self, key: Hashable, arrays: Sequence[np.ndarray]) -> list[Any]:
        with self._running():
            inputs = [self._tensor(array) for array in arrays]
            self._reason = self._reason_not_to_trace(key)
            outputs = self._function(*inputs) if self._reason else self._trace(key, inputs)
        if outputs is None:
            return self.unchecked(*arrays)
        return _arrays(outputs)

    def _deviate(self, arrays: Sequence[np.ndarray]) -> list[Any]:
        self._reason = "a check of its data came out differently"
        with self._running():
            outputs = _arrays(self._function(*map(self._tensor, arrays)))
        self.check()  # The other branch may have changed something.
        return outputs

    @contextmanager
    def _running(self) -> Iterator[None]:
        # A gradient that overflows must fail in the same way, whether or not it is traced.
        checks = unvalidated() if self._gradients else nullcontext()
        with torch.inference_mode(False), torch.set_grad_enabled(self._gradients), checks:
            yield

    def _tensor(self, array: np.ndarray | Tensor) -> Tensor:
        if isinstance(array, Tensor):  # already on an accelerator
            return array
        return torch.as_tensor(np.require(array, requirements=["C", "W"]), device=self._device)

    def _reason_not_to_trace(self, key: Hashable) -> str | None:
        if self._off:
            return self._off
        for setback in (self._watch.churn, self._setbacks.get(key)):
            if setback and setback.wait:
                setback.wait -= 1
                return setback.reason
        known = self._programs.keys() | self._setbacks.keys()
        return "it has had too many shapes" if len(known - {key}) >= MAX_SHAPES else None

    def _trace(self, key: Hashable, inputs: list[Tensor]) -> Sequence[Any] | None:
        """Make a program and leave no other mark, or else return one ordinary call's result.

        So the first result of a traceable function is a replay's, the same to the bit as later
        ones, and the side effects of any other function happen once.
        """
        outputs = None
        try:
            snapshot = self._watch.current()
            transcripts = []
            for _ in range(2):
                recorder = Recorder(inputs, snapshot.storages, allows_checks=not self._staged)
                gradients = snapshot.gradients()
                outputs = recorder.run(self._function, inputs)
                if not (snapshot.holds() and all(map(is_, gradients, snapshot.gradients()))):
                    raise Untraceable("it changes Python state")
                if recorder.failure:
                    raise recorder.failure
                values = [recorder.value(x) if isinstance(x, Tensor) else x for x in outputs]
                transcripts.append(recorder.transcript)
                if transcripts[0] != transcripts[-1]:
                    raise Untraceable("it runs differently from call to call")
                recorder.undo()
        except Untraceable as failure:
            self._reason = str(failure)
            self._setbacks.setdefault(key, Setback()).add(self._reason)
            return self._function(*inputs) if outputs is None else outputs
        self._watch.snapshot = snapshot
        self._programs[key] = Program(recorder.builder, recorder.inputs, values, self._staged)
        self._setbacks.pop(key, None)
        return None


def _arrays(outputs: Sequence[Any]) -> list[Any]:
    return [x.numpy(force=True).copy() if isinstance(x, Tensor) else x for x in outputs]
