"""The fast callable: when to replay, and when to just call the function."""

from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from copy import copy
from functools import partial
from operator import attrgetter
from threading import RLock
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pg_plugins.tracing.cutting import Cutter
from pg_plugins.tracing.errors import Deviation, FailedCheck, Untraceable
from pg_plugins.tracing.islands import Island
from pg_plugins.tracing.plan import Ending, Plan
from pg_plugins.tracing.run import Run
from pg_plugins.tracing.shortcuts import add_shortcuts
from pg_plugins.tracing.validation import unvalidated
from pg_plugins.tracing.watch import Plans, Watch

_layout = attrgetter("shape", "dtype")


class _Declined(BaseException):
    """Ends a recording that was wanted only if it had no islands."""


class Traced:
    """Calls `function` on NumPy arrays, by replaying the library code that it runs.

    Any other code that its modules hold is an island, which really runs at every call. The
    function's own code is replayed too, so it must depend only on its inputs and on `watch`.

    Args:
        function: takes tensors and returns a sequence of tensors, which come back as arrays. It
            may also return constants.
        watch: the modules and tensors that it uses. Their values are read afresh at every call,
            and any other change to them makes a new trace.
        gradients: whether the function differentiates. If not, it runs under `no_grad`.
        trains: whether it does so by :func:`differentiate` alone, which can pass through islands.
        ignored: attributes of plain objects that the function sets before it reads them.
        shows_ignored: whether a replay sets those too.
        prepare: puts the modules into the mode that the function needs. Called only when needed.
        enabled: False always calls the function itself.
    """

    def __init__(
        self,
        function: Callable[..., Sequence[Any]],
        watch: Sequence[Any],
        *,
        gradients: bool = False,
        trains: bool = False,
        ignored: Collection[str] = (),
        shows_ignored: bool = False,
        prepare: Callable[[], Any] = lambda: None,
        device: torch.device | str = "cpu",
        enabled: bool = True,
    ) -> None:
        self._gradients, self._trains, self._prepare = gradients or trains, trains, prepare
        self._watch = Watch(watch, self._gradients, ignored)
        self._device = torch.device(device)
        self._off = "" if self._device.type == "cpu" else f"it runs on {self._device.type}"
        self._off = self._off if enabled else "tracing is turned off"
        self._lock = RLock()  # a program has one set of arrays
        self._others: dict[Hashable, Traced] = {}
        self._start(function, shows_ignored)

    def alongside(
        self, function: Callable[..., Any], *constants: Hashable, shows_ignored: bool = False
    ) -> Traced:
        """Another function of the same modules, after `constants`. One `check` serves both."""
        other = self._others.get((function, constants))
        if other is None:
            other = self._others[function, constants] = copy(self)
            other._start(partial(function, *constants), shows_ignored)
        return other

    def _start(self, function: Callable[..., Any], shows_ignored: bool) -> None:
        self._function, self._shows_ignored = function, shows_ignored
        self._staged = self._declines_islands = False
        self._plans = Plans(self._watch, self._end, self._admit)
        self._latest: Plan | str = "it has not run yet"

    @property
    def replayed(self) -> bool:
        """Whether the latest call was a replay, with or without islands."""
        return isinstance(self._latest, Plan)

    @property
    def met_foreign_code(self) -> bool:
        """Whether the latest call had an island."""
        return isinstance(self._latest, Plan) and bool(self._latest.crossings)

    @property
    def status(self) -> str:
        """The latest call's path, which is "traced" and any islands, or "eager" and the reason."""
        if isinstance(self._latest, str):
            return f"eager: {self._latest}"
        names = ", ".join(self._latest.names)
        return f"traced, with islands: {names}" if names else "traced"

    def __call__(self, *arrays: np.ndarray) -> list[Any]:
        with self._lock:
            # No guard knows the mode of a module that only foreign code uses.
            if isinstance(self._latest, str) or self._latest.islands:
                self._prepare()
                if not self._watch.holds():
                    self._watch.drop()
            else:
                self.check()
            return self.unchecked(*arrays)

    def holds(self) -> bool:
        """Whether the traces still hold. They are kept in any case."""
        return self._watch.holds()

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
        plan = self._plans.get(key)
        if plan is None or plan.crossings:
            return self._with_real_code(key, plan, arrays)
        program = plan.last.program
        for position, buffer in program.inputs:
            buffer[...] = arrays[position]
        self._watch.replays += 1
        self._latest = plan
        try:
            outputs = program.run()
        except Deviation as deviation:
            return self._eagerly(self._run(arrays), str(deviation))
        return outputs if len(outputs) == plan.last.count else plan.last.finish(outputs)

    def over_rows(self, *arrays: np.ndarray) -> Callable[[np.ndarray], list[Any]]:
        """`unchecked`, as a function of which rows of `arrays` to use. Unread ones cost nothing."""
        layout = tuple((array.shape[1:], array.dtype) for array in arrays)
        keys: dict[int, Hashable] = {}
        bound: dict[int, tuple[Plan, Callable[..., list[Any]]]] = {}

        def call(rows: np.ndarray) -> list[Any]:
            if (count := len(rows)) not in keys:
                keys[count] = tuple([((count, *shape), dtype) for shape, dtype in layout])
            plan = self._plans.get(keys[count])
            if plan is None:
                return self.unchecked(*[array[rows] for array in arrays])
            if plan.crossings:
                return self._with_real_code(keys[count], plan, [x.take(rows, 0) for x in arrays])
            if count not in bound or bound[count][0] is not plan:
                bound[count] = plan, plan.last.program.over_rows(arrays, count)
            self._watch.replays += 1
            self._latest = plan
            try:
                return plan.last.finish(bound[count][1](rows))
            except Deviation as deviation:
                return self._eagerly(self._run([array[rows] for array in arrays]), str(deviation))

        return call

    def has_no_islands(self, *arrays: np.ndarray) -> bool:
        """Whether a call would replay everything, and so may be moved or split. Runs nothing."""
        key = tuple(map(_layout, arrays))
        if key not in self._plans and not self._off:
            self._declines_islands = True
            try:
                with self._running():
                    self._plans.record(key, self._run(arrays))
            except (_Declined, Untraceable) as failure:
                self._latest = str(failure)
            finally:
                self._declines_islands = False
        return key in self._plans and not self._plans[key].names

    def staged(self, *arrays: np.ndarray) -> Callable[[np.ndarray], list[Any]]:
        """`unchecked`, for a function that returns a function of one more tensor.

        What the outer function computes from `arrays` is done once, not at each call. The inner
        one must draw no random numbers.
        """
        if not self._staged:
            self._outer, self._staged, self._plans.allows_checks = self._function, True, False
            self._function = lambda *tensors: self._outer(*tensors[:-1])(tensors[-1])
        rerun: Callable[[np.ndarray], list[Any]] | None = None

        def call(last: np.ndarray) -> list[Any]:
            nonlocal rerun
            if rerun is None and self.has_no_islands(*arrays, last):
                rerun = self._plans[tuple(map(_layout, (*arrays, last)))].last.program.rerun
                return self.unchecked(*arrays, last)
            if rerun is None:
                self._latest = self._off or self._latest
                with self._running():
                    inner = self._outer(*map(self._tensor, arrays))
                rerun = lambda last: _arrays(inner(self._tensor(last)))  # noqa: E731
            return rerun(last)

        return call

    def _with_real_code(self, key: Hashable, plan: Plan | None, arrays: Any) -> list[Any]:
        run, plans = self._run(arrays), self._plans
        if self._off:
            return self._eagerly(run, self._off)
        grad_mode = torch.is_grad_enabled()
        try:
            if plan is None:
                with self._running():
                    plan = plans.record(key, run)
            elif torch.is_inference_mode_enabled():
                with self._running():
                    plan.cross(run, self._watch.holds)
            else:  # That context manager would cost a tenth of the call.
                torch._C._set_grad_enabled(self._gradients)
                if plan.is_all_islands:
                    self._watch.replays, self._latest = self._watch.replays + 1, plan
                    return self._after_real_code(self._function(*run.inputs))
                plan.cross(run, self._watch.holds)
            self._watch.replays += 1
            self._latest = plan
            return plan.last(run)
        except (FailedCheck, Untraceable) as failure:
            reason = str(failure)
        except Deviation as deviation:
            reason = str(deviation)
            plans.note_deviation(key, deviation)
        finally:
            torch._C._set_grad_enabled(grad_mode)
        return self._eagerly(run, reason)

    def _eagerly(self, run: Run, reason: str) -> list[Any]:
        self._latest = reason
        with self._running():
            outputs = run.again()
        return self._after_real_code(outputs)

    def _after_real_code(self, outputs: Sequence[Any]) -> list[Any]:
        if not self._watch.holds():  # That code may have changed something.
            self._watch.drop()
        return _arrays(outputs)

    def _end(self, cutter: Cutter, outputs: Sequence[Any]) -> Ending:
        return cutter.ending(outputs, self._shows_ignored, self._staged)

    def _admit(self, island: Island) -> None:
        if torch.is_grad_enabled() and not self._trains:
            raise Untraceable(f"{island.reason} must really run, and be differentiated by torch")
        if self._declines_islands:
            raise _Declined(f"{island.reason} must really run")
        add_shortcuts(island, self._watch.ignored)

    @contextmanager
    def _running(self) -> Iterator[None]:
        # A gradient that overflows must fail in the same way, whether or not it is traced.
        checks = unvalidated() if self._gradients else nullcontext()
        with torch.inference_mode(False), torch.set_grad_enabled(self._gradients), checks:
            yield

    def _run(self, arrays: Sequence[np.ndarray]) -> Run:
        if self._off or torch.is_inference_mode_enabled():
            with torch.inference_mode(False):
                tensors = list(map(self._tensor, arrays))
            return Run(self._function, tensors, [] if self._off else [x.numpy() for x in tensors])
        plain = [x if x.flags.carray else x.copy() for x in arrays]
        return Run(self._function, list(map(torch.from_numpy, plain)), plain)

    def _tensor(self, array: np.ndarray | Tensor) -> Tensor:
        if isinstance(array, Tensor):  # already on an accelerator
            return array
        return torch.as_tensor(np.require(array, requirements=["C", "W"]), device=self._device)


def _arrays(outputs: Sequence[Any]) -> list[Any]:
    return [x.numpy(force=True).copy() if isinstance(x, Tensor) else x for x in outputs]
