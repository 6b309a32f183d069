"""The fast callable, which replays a function when it can and otherwise just calls it."""

from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from copy import copy
from dataclasses import replace
from functools import partial
from operator import attrgetter
from threading import RLock
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pg_plugins._torch import set_grad_enabled
from pg_plugins.functional.transfers import on_device, take_rows
from pg_plugins.tracing.cache import PlanCache, Watched
from pg_plugins.tracing.call_state import CallState, IslandReached
from pg_plugins.tracing.cutting import Options
from pg_plugins.tracing.errors import Deviation, FailedCheck, Untraceable
from pg_plugins.tracing.islands import Island
from pg_plugins.tracing.plan import ReplayPlan
from pg_plugins.tracing.shortcuts import shortcuts_in
from pg_plugins.tracing.validation import unvalidated

_layout = attrgetter("shape", "dtype")
MAX_BRANCHES = 4  # plans for one set of shapes. Any further way through the branches runs eagerly.


class _Branch(NamedTuple):
    shapes: Hashable
    number: int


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
        shows_ignored: whether a replay sets those attributes too.
        prepare: puts the modules into the mode that the function needs. Called only when needed.
        enabled: False always calls the function itself.
        stays_on_device: whether, on an accelerator, results stay there as tensors. Distributions
            then do not validate their arguments, so that the host never waits.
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
        stays_on_device: bool = False,
    ) -> None:
        self._function: Callable[..., Any] = function
        self._gradients, self._trains, self._prepare = gradients or trains, trains, prepare
        self._watched = Watched(watch, self._gradients, ignored)
        self._plans = PlanCache(self._watched, Options(self._admit, shows_ignored))
        self._device = torch.device(device)
        why_off = "" if self._device.type == "cpu" else f"it runs on {self._device.type}"
        self._why_off = why_off if enabled else "tracing is turned off"
        self._stays_on_device = stays_on_device and enabled and bool(why_off)
        self._lock = RLock()  # A program has one set of arrays, which threads cannot share.
        self._others: dict[Hashable, Traced] = {}

    def alongside(
        self, function: Callable[..., Any], *constants: Hashable, shows_ignored: bool = False
    ) -> Traced:
        """Traces `function(*constants, ...)` of the same modules. One `check` serves both."""
        other = self._others.get((function, constants))
        if other is None:
            other = self._others[function, constants] = copy(self)
            other._function = partial(function, *constants)
            other._plans = PlanCache(self._watched, Options(self._admit, shows_ignored))
        return other

    @property
    def replayed(self) -> bool:
        """Whether the latest call was a replay, with or without islands."""
        return isinstance(self._plans.latest, ReplayPlan)

    @property
    def met_foreign_code(self) -> bool:
        """Whether the latest call had an island."""
        return isinstance(plan := self._plans.latest, ReplayPlan) and bool(plan.island_steps)

    @property
    def status(self) -> str:
        """The latest call's path, which is "traced" and any islands, or "eager" and the reason."""
        if isinstance(latest := self._plans.latest, str):
            return f"eager: {latest}"
        return f"traced, with islands: {', '.join(latest.names)}" if latest.names else "traced"

    def __call__(self, *arrays: np.ndarray) -> list[Any]:
        with self._lock:
            # The guard does not see the mode of a module that only foreign code uses.
            if isinstance(latest := self._plans.latest, str) or latest.islands:
                self._prepare()
                self._watched.check()
            elif not self._watched.holds():
                self.check()
            return self.unchecked(*arrays)

    def holds(self) -> bool:
        """Whether the traces are still valid. Unlike `check`, it never drops them."""
        return self._watched.holds()

    def check(self) -> bool:
        """Whether the traces are still valid. If not, they are dropped."""
        if self._watched.holds():
            return True
        self._prepare()
        return self._watched.check()

    def unchecked(self, *arrays: np.ndarray) -> list[Any]:
        """A call that skips `check`, for loops in which no other code can run."""
        plans = self._plans
        plan = plans.whole
        if not (plan and plan.take(arrays)):
            plan = plans.get(key := tuple(map(_layout, arrays)))
            if plan is None or plan.island_steps:
                return self._with_real_code(key, plan, arrays)
            plans.whole = plan
            plan.take(arrays)
        self._watched.replays += 1
        plans.latest, last = plan, plan.last
        try:
            outputs = last.program.run()
        except FailedCheck as failure:
            return self._other_branch(tuple(map(_layout, arrays)), arrays, failure)
        return outputs if len(outputs) == last.count else last.finish(outputs)

    def draw_ahead(self, calls: int) -> None:
        """Draw the random numbers of so many calls like the latest, if it was all replayed.

        The numbers are the same only if nothing else draws from torch's generator meanwhile.
        """
        for plan in self._plans.values():
            plan.last.program.draw_ahead(calls if plan is self._plans.whole else 0)

    def over_rows(self, *arrays: np.ndarray) -> Callable[[np.ndarray], list[Any]]:
        """`unchecked`, as a function of which rows of `arrays` to use. Unread arrays are free."""
        keys, plans = dict[int, Hashable](), self._plans
        bound: dict[int, tuple[ReplayPlan, Callable[..., list[Any]]]] = {}
        if self._why_off:
            return lambda rows: self.unchecked(*take_rows(arrays, rows))

        def call(rows: np.ndarray) -> list[Any]:
            if (count := len(rows)) not in keys:
                keys[count] = tuple([((count, *x.shape[1:]), x.dtype) for x in arrays])
            plan = plans.get(keys[count])
            if plan is None or plan.island_steps:
                chosen = [x[rows] if plan is None else x.take(rows, 0) for x in arrays]
                return self._with_real_code(keys[count], plan, chosen)
            if count not in bound or bound[count][0] is not plan:
                bound[count] = plan, plan.last.program.over_rows(arrays, count)
            self._watched.replays += 1
            plans.latest = plan
            try:
                return plan.last.finish(bound[count][1](rows))
            except FailedCheck as failure:
                return self._other_branch(keys[count], [x[rows] for x in arrays], failure)

        return call

    def has_no_islands(self, *arrays: np.ndarray) -> bool:
        """Whether a call would run no foreign code, and so may be moved or split. Runs none."""

        def decline(island: Island) -> Any:
            self._admit(island)
            raise IslandReached(f"{island.reason} must really run")

        key, plans = tuple(map(_layout, arrays)), self._plans
        if key not in plans and not self._why_off:
            try:
                with self._modes():
                    plans.record(key, self._begin(arrays), replace(plans.options, admit=decline))
            except (IslandReached, Untraceable) as failure:
                plans.latest = str(failure)
        return key in plans and not plans[key].names

    def staged(self, *arrays: np.ndarray) -> Callable[[np.ndarray], list[Any]]:
        """`unchecked`, for a function that returns a function of one more tensor.

        What the outer function computes from `arrays` is done once, not at each call. The inner
        one must draw no random numbers.
        """
        if not self._plans.options.staged:
            self._outer, self._plans.options.staged = self._function, True
            self._function = lambda *tensors: self._outer(*tensors[:-1])(tensors[-1])
        rerun: Callable[[np.ndarray], list[Any]] | None = None

        def call(last: np.ndarray) -> list[Any]:
            nonlocal rerun
            try:
                if rerun is not None:
                    return rerun(last)
                if self.has_no_islands(*arrays, last):
                    plan = self._plans.latest = self._plans[tuple(map(_layout, (*arrays, last)))]
                    rerun = plan.last.program.rerun
                    self._watched.replays += 1
                    return plan.last.finish(plan.last.program((*arrays, last)))
            except FailedCheck as failure:
                self._plans.latest = str(failure)
            self._plans.latest = self._why_off or self._plans.latest
            with self._modes():
                inner = self._outer(*map(self._tensor, arrays))
            rerun = lambda last: _arrays(inner(self._tensor(last)))  # noqa: E731
            return rerun(last)

        return call

    def _with_real_code(self, key: Hashable, plan: ReplayPlan | None, arrays: Any) -> list[Any]:
        """A call that is not one program: a recording, a replay with islands, or an eager call."""
        state, plans = self._begin(arrays), self._plans
        if self._why_off:
            return self._eagerly(state, self._why_off)
        grad_mode = torch.is_grad_enabled()
        try:
            if plan is None or torch.is_inference_mode_enabled():
                with self._modes():
                    return plans.call(key, plan, state)
            set_grad_enabled(self._gradients)  # `_modes` would cost a tenth of the call.
            if not plan.replays_nothing:
                return plans.call(key, plan, state)
            self._watched.replays, plans.latest = self._watched.replays + 1, plan
            outputs = self._function(*state.inputs)
            self._watched.check()
            return _arrays(outputs)
        except (FailedCheck, Untraceable) as failure:
            if isinstance(failure, FailedCheck) and not (state.effects or state.island_calls):
                return self._other_branch(key, arrays, failure)
            reason = str(failure)
        except Deviation as deviation:
            reason = str(deviation)
            plans.note_deviation(key, reason)
        finally:
            set_grad_enabled(grad_mode)
        return self._eagerly(state, reason)

    def _other_branch(self, key: Any, arrays: Any, failure: FailedCheck) -> list[Any]:
        """Tries the next plan for these shapes, whose branches went another way, or records one."""
        key = _Branch(key.shapes, key.number + 1) if isinstance(key, _Branch) else _Branch(key, 1)
        if key.number == MAX_BRANCHES:
            return self._eagerly(self._begin(arrays), str(failure))
        return self._with_real_code(key, self._plans.get(key), arrays)

    def _eagerly(self, state: CallState, reason: str) -> list[Any]:
        self._plans.latest = reason
        with self._modes():
            outputs = state.call_eagerly()
        self._watched.check()  # The function may have changed its modules.
        return outputs if self._stays_on_device else _arrays(outputs)

    def _admit(self, island: Island) -> Any:
        if torch.is_grad_enabled() and not self._trains:
            raise Untraceable(f"{island.reason} must really run, and be differentiated by torch")
        return shortcuts_in(island, self._watched.ignored)

    @contextmanager
    def _modes(self) -> Iterator[None]:
        # A gradient that overflows must fail in the same way, whether or not it is traced.
        checks = unvalidated() if self._gradients or self._stays_on_device else nullcontext()
        with torch.inference_mode(False), torch.set_grad_enabled(self._gradients), checks:
            yield

    def _begin(self, arrays: Sequence[np.ndarray]) -> CallState:
        if self._why_off or torch.is_inference_mode_enabled():
            with torch.inference_mode(False):
                tensors = list(map(self._tensor, arrays))
            plain = [] if self._why_off else [x.numpy() for x in tensors]
        else:
            plain = [x if x.flags.carray else x.copy() for x in arrays]
            tensors = list(map(torch.from_numpy, plain))
        return CallState(self._function, tensors, tensors.copy(), plain, [], [])

    def _tensor(self, array: np.ndarray | Tensor) -> Tensor:
        return on_device(array, self._device)


def _arrays(outputs: Sequence[Any]) -> list[Any]:
    return [x.numpy(force=True).copy() if isinstance(x, Tensor) else x for x in outputs]
