"""Keeps the plans for replaying a function, and decides when to record one and when to drop it."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from contextlib import closing
from typing import Any

from pg_plugins import _torch
from pg_plugins.tracing.call_state import CallState
from pg_plugins.tracing.cutting import Options
from pg_plugins.tracing.errors import Deviation, Untraceable
from pg_plugins.tracing.guard import SPECIAL_MODES, Guard
from pg_plugins.tracing.islands import IslandFinder
from pg_plugins.tracing.plan import ReplayPlan
from pg_plugins.tracing.recording import RecordedCall
from pg_plugins.tracing.snapshot import Snapshot

PAYBACK_CALLS = 100  # About this many replays repay the cost of one recording.
MAX_MISSES = 3  # A plan is dropped when this many replays in a row have deviated from it.
MAX_WAIT = 4096  # The most eager calls between two attempts to record.
# Once a function's plans are this many or this large, further input shapes run eagerly.
MAX_SHAPES, MAX_BYTES = 32, 64 * 2**20


class Backoff:
    """Makes calls run eagerly for a while after a failure, four times as long after each."""

    reason, failures, wait = "", 0, 0

    def fail(self, reason: str) -> None:
        self.reason, self.wait = reason, min(4**self.failures - 1, MAX_WAIT)
        self.failures = min(self.failures + 1, 16)


class Watched:
    """The modules and tensors that some functions use. A change to them drops all their plans."""

    def __init__(self, roots: Sequence[Any], gradients: bool, ignored: Collection[str]) -> None:
        self.roots, self.gradients, self.ignored = roots, gradients, ignored
        self.islands, self.backoff = IslandFinder(), Backoff()
        self.guard: Guard | None = None
        self.caches: list[PlanCache] = []
        self.replays = 0

    def holds(self) -> bool:
        return self.guard is not None and self.guard.holds()

    def check(self) -> bool:
        """Whether the plans are still valid. If not, they are dropped."""
        if self.guard is None:
            return False
        if not (holds := self.guard.holds()):
            self._drop()
        return holds

    def add_guard(self, recording: RecordedCall, read: set[int]) -> None:
        """Raises `Untraceable` if the recording's own islands have put it out of date already."""
        self.check()
        self.guard = self.guard or Guard(self.roots, self.gradients, self.ignored)
        called = [step.island.owner for step in recording.island_steps]
        try:
            self.guard.add(recording.observer, read, called, recording.changed)
        except Untraceable:
            self._drop()
            raise

    def _drop(self) -> None:
        if self.replays >= PAYBACK_CALLS:
            self.backoff = Backoff()
        else:
            self.backoff.fail("its modules change too often for a trace to pay")
        self.guard, self.replays = None, 0
        for cache in self.caches:
            cache.clear()
            cache.whole = None


class PlanCache(dict[Hashable, ReplayPlan]):
    """One function's plans. Each key describes the shapes and dtypes of the inputs."""

    def __init__(self, watched: Watched, options: Options) -> None:
        self._watched, self.options = watched, options
        self._backoffs: dict[Hashable, Backoff] = defaultdict(Backoff)
        self.latest: ReplayPlan | str = "it has not run yet"  # A string says why it ran eagerly.
        self.whole: ReplayPlan | None = None  # The latest plan that has no islands.
        watched.caches.append(self)

    @property
    def nbytes(self) -> int:
        return sum(plan.nbytes for plan in self.values())

    def call(self, key: Hashable, plan: ReplayPlan | None, state: CallState) -> Any:
        """Replays `plan`, or records one if it is None.

        After `Untraceable` or `Deviation`, `state.call_eagerly` gives the function's result.
        """
        if plan is None:
            plan = self.record(key, state, self.options)
        else:
            state.islands, state.scratch = plan.islands, plan.scratch
            for step in plan.island_steps:
                call = step.run(state)
                if not step.expects(call):
                    raise Deviation(f"{step.island.reason} gives results of changing kinds")
                if not self._watched.holds():
                    raise Deviation(f"{step.island.reason} changes what library code uses")
                state.receive(call)
            plan.misses = 0
        self._watched.replays += 1
        self.latest = plan
        return plan.last(state)

    def record(self, key: Hashable, state: CallState, options: Options) -> ReplayPlan:
        """Makes a plan, in the course of which all but its last stage run."""
        self._require_worth_trying(key)
        given = [*state.arrays]
        try:
            plan = self[key] = self._record(state, options)
        except Untraceable as failure:
            self._backoffs[key].fail(str(failure))
            raise
        buffers = dict(plan.last.program.inputs)
        plan.inputs = [(n, x.shape, x.dtype, buffers.get(n)) for n, x in enumerate(given)]
        return plan

    def note_deviation(self, key: Hashable, reason: str) -> None:
        """Drops a plan that keeps deviating. If it has not paid, the next one waits longer."""
        if (plan := self.get(key)) is None:
            return
        plan.misses += 1
        if plan.misses >= MAX_MISSES:
            del self[key]
            self.whole = None
            if plan.island_steps and plan.island_steps[0].stage.calls >= PAYBACK_CALLS:
                self._backoffs.pop(key, None)
            self._backoffs[key].fail(reason)

    def _require_worth_trying(self, key: Hashable) -> None:
        for backoff in (self._watched.backoff, self._backoffs.get(key)):
            if backoff and backoff.wait:
                backoff.wait -= 1
                raise Untraceable(backoff.reason)
        # `torch.set_default_device` is a mode too, but a recording sees all that it does.
        modes = set(map(type, _torch.function_modes())) - {_torch.DefaultDeviceMode}
        if modes or any(mode() for mode in SPECIAL_MODES):
            raise Untraceable("it runs in a special mode of torch's")
        is_large = len(self) > 1 and self.nbytes > MAX_BYTES
        if is_large or len((self.keys() | self._backoffs.keys()) - {key}) >= MAX_SHAPES:
            raise Untraceable("it has had too many shapes")

    def _record(self, state: CallState, options: Options) -> ReplayPlan:
        watched, transcripts = self._watched, []
        while True:
            snapshot = Snapshot(watched.roots, watched.ignored)
            with closing(RecordedCall(state, snapshot, watched.islands, options)) as recording:
                try:
                    plan = recording.record()
                except Untraceable:
                    if recording.found_island and not state.effects:
                        continue
                    raise
                # A function from outside the libraries is replayed on its caller's word.
                # Recording it twice catches the commonest mistakes.
                transcripts.append(recording.recorder.transcript)
                if transcripts[0] != transcripts[-1]:
                    raise Untraceable("it runs differently from call to call")
                if state.island_calls or len(transcripts) > 1 or not recording.observer.own_code:
                    watched.add_guard(recording, recording.recorder.used & {*snapshot.storages})
                    return plan
