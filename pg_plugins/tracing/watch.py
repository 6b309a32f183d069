"""When to record: the plans over a set of modules, whether they still hold, and why not."""

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from pg_plugins.tracing.cutting import Cutter
from pg_plugins.tracing.errors import Deviation, Untraceable
from pg_plugins.tracing.guard import MODES, Guard
from pg_plugins.tracing.islands import Island, Islands
from pg_plugins.tracing.plan import Plan
from pg_plugins.tracing.recording import Recording
from pg_plugins.tracing.run import Run
from pg_plugins.tracing.survey import Survey

PAYBACK_CALLS = 100  # about how many replays repay one recording
MAX_MISSES = 3  # in a row, since an island may do something else now and then
MAX_WAIT = 4096  # eager calls between two attempts to trace
# Once a function's plans are this many or this large, further input shapes run eagerly.
MAX_SHAPES, MAX_BYTES = 32, 64 * 2**20


@dataclass
class Setback:
    """Why calls run eagerly, and for how many more before the next attempt."""

    reason: str = ""
    count: int = 0
    wait: int = 0

    def add(self, reason: str) -> None:
        self.reason, self.wait = reason, min(4**self.count - 1, MAX_WAIT)
        self.count = min(self.count + 1, 16)


class Watch:
    """One guard, and the plans that rely on it."""

    def __init__(self, roots: Sequence[Any], gradients: bool, ignored: Collection[str]) -> None:
        self.roots, self.gradients, self.ignored = roots, gradients, ignored
        self.islands = Islands()
        self.guard: Guard | None = None
        self.plans: list[Plans] = []
        self.churn = Setback()
        self.replays = 0

    def holds(self) -> bool:
        return self.guard is not None and self.guard.holds()

    def guard_too(self, plan: Plan, recording: Recording) -> None:
        """Raises `Untraceable` if the plan's own islands have put it out of date already."""
        if not self.holds():
            self.drop()
        guard = self.guard = self.guard or Guard(self.roots, self.gradients, self.ignored)
        crossed = [crossing.island.owner for crossing in plan.crossings]
        try:
            guard.add(recording.observer, recording.recorder.read(), crossed)
            guard.require_unaffected(recording.changed)
        except Untraceable:
            self.drop()
            raise

    def drop(self) -> None:
        """Forget every plan. If they did not pay, wait longer before making the next."""
        if self.guard is None:
            return
        if self.replays >= PAYBACK_CALLS:
            self.churn = Setback()
        else:
            self.churn.add("its modules change too often for a trace to pay")
        self.guard, self.replays = None, 0
        for plans in self.plans:
            plans.clear()


class Plans(dict[Hashable, Plan]):
    """One function's plans, each for one layout of its inputs.

    Args:
        end: Makes a plan's last stage, of the function's result.
        admit: Is shown each island before it runs, and may raise `Untraceable`.
    """

    def __init__(
        self, watch: Watch, end: Callable[[Cutter, Any], Any], admit: Callable[[Island], None]
    ) -> None:
        self._watch, self._end, self._admit = watch, end, admit
        self._setbacks: dict[Hashable, Setback] = {}
        self.allows_checks = True
        watch.plans.append(self)

    @property
    def nbytes(self) -> int:
        return sum(plan.nbytes for plan in self.values())

    def record(self, key: Hashable, run: Run, takes_arrays: bool = True) -> Plan:
        """Runs all but the last stage. After an `Untraceable`, `run.again` gives the result."""
        self._require_chance(key)
        try:
            plan = self[key] = self._record(run, takes_arrays)
        except Untraceable as failure:
            self._setbacks.setdefault(key, Setback()).add(str(failure))
            raise
        return plan

    def note_deviation(self, key: Hashable, deviation: Deviation) -> None:
        """Drops a plan that keeps missing. If it has not paid, the next one waits longer."""
        if (plan := self.get(key)) is None:
            return
        plan.misses += 1
        if plan.misses >= MAX_MISSES:
            del self[key]
            if plan.crossings and plan.crossings[0].stage.calls >= PAYBACK_CALLS:
                self._setbacks.pop(key, None)
            self._setbacks.setdefault(key, Setback()).add(str(deviation))

    def _require_chance(self, key: Hashable) -> None:
        for setback in (self._watch.churn, self._setbacks.get(key)):
            if setback and setback.wait:
                setback.wait -= 1
                raise Untraceable(setback.reason)
        if any(mode() for mode in MODES) or _has_foreign_mode():
            raise Untraceable("it runs in a special mode of torch's")
        is_large = len(self) > 1 and self.nbytes > MAX_BYTES
        if is_large or len((self.keys() | self._setbacks.keys()) - {key}) >= MAX_SHAPES:
            raise Untraceable("it has had too many shapes")

    def _record(self, run: Run, takes_arrays: bool) -> Plan:
        watch, transcripts = self._watch, []
        while True:
            survey = Survey(watch.roots, watch.ignored)
            watch.islands.find(survey.objects)
            options = self._admit, self.allows_checks, takes_arrays
            with Recording(run, survey, watch.islands, *options) as recording:
                try:
                    plan = recording.record(self._end)
                except Untraceable:
                    if recording.found_island and not run.effects:
                        continue
                    raise
                # The caller vouches for a function of its own. This catches the commonest mistakes.
                transcripts.append(recording.recorder.transcript)
                if transcripts[0] != transcripts[-1]:
                    raise Untraceable("it runs differently from call to call")
                if run.visits or len(transcripts) > 1 or not recording.observer.own_code:
                    watch.guard_too(plan, recording)
                    return plan


def _has_foreign_mode() -> bool:
    """`torch.set_default_device` is a mode too, but a recording sees all that it does."""
    modes = torch.overrides._get_current_function_mode_stack()
    return any(type(mode).__module__ != "torch.utils._device" for mode in modes)
