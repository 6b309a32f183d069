"""The first call of a function, in which library code is recorded and islands really run.

Library code is recorded on shadows: stand-in tensors that foreign code never sees. At each island,
what the library code has done is undone, and done again by replaying it. So the island gets the
same bits and the same autograd graph as in later calls. Its results get shadows in turn.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from types import FrameType
from typing import Any, NoReturn

from pg_plugins.tracing.call_state import CallState, intercepting
from pg_plugins.tracing.cutting import Options, StageCutter
from pg_plugins.tracing.errors import Deviation, NeedsIsland, Untraceable
from pg_plugins.tracing.gradients import current_cutter
from pg_plugins.tracing.island_call import IslandCall, current_settings, settings_since
from pg_plugins.tracing.islands import Island, IslandFinder
from pg_plugins.tracing.observer import Observer
from pg_plugins.tracing.plan import IslandStep, ReplayPlan
from pg_plugins.tracing.recorder import OperatorRecorder, PythonCallMode
from pg_plugins.tracing.snapshot import Slot, Snapshot
from pg_plugins.tracing.validation import unvalidated


class RecordedCall:
    """One attempt to make a plan. Close it afterwards."""

    def __init__(
        self, state: CallState, snapshot: Snapshot, islands: IslandFinder, options: Options
    ) -> None:
        self._state, self._snapshot, self._islands = state, snapshot, islands
        state.islands, state.scratch = islands.find(snapshot.objects), snapshot.scratch
        self.recorder = OperatorRecorder(snapshot.storages, bool(state.islands), self._fail)
        self.observer = Observer(self._fail)
        self.island_steps: list[IslandStep] = []
        self.changed: list[Slot] = []  # The Python state that islands have changed.
        self.found_island = False  # Whether it has failed in a way that a new island may mend.
        self._cutter = StageCutter(self.recorder, snapshot, self._listen, options)
        self._patches, self._admit = intercepting(state.islands, self._at_island), options.admit
        self._settings, self._listening = current_settings(), ExitStack()
        self._failure: Untraceable | None = None

    def record(self) -> ReplayPlan:
        """Runs all but the plan's last stage, or raises `Untraceable`."""
        state, recorder, cutter, snapshot = self._state, self.recorder, self._cutter, self._snapshot
        try:
            with recorder.bookkeeping():
                shadows = cutter.shadows(state.inputs, are_inputs=True)
            with self._patches:
                snapshot.take()
                try:
                    with self._listen():
                        result = state.function(*shadows)
                    self._require_same_state()
                except BaseException as error:
                    snapshot.restore()
                    if isinstance(error, Exception):  # The eager call will raise it again.
                        raise Untraceable(f"it raises {type(error).__name__}") from error
                    raise
            if not self.observer.code:  # It would have seen `contextlib` at the very least.
                raise Untraceable("Python hides its calls, as it does at a debugger's prompt")
            with recorder.bookkeeping():
                last = cutter.finish(result)
        finally:
            recorder.effects.restore()
            snapshot.restore_scratch()
        names = [self._islands.describe(step.island) for step in self.island_steps]
        names = list(dict.fromkeys(names + ["a hook on a parameter"] * cutter.has_hooks))
        return ReplayPlan(self.island_steps, last, state.islands, state.scratch, names)

    def close(self) -> None:
        """Frees the tensors at once, which the cycles among these objects would otherwise keep."""
        for part in (self._cutter, self.recorder, self.observer, self):
            vars(part).clear()

    def _at_island(self, island: Island, args: Any, kwargs: Any) -> Any:
        """Ends a stage, replays it, runs the island, and gives its result in shadows."""
        cutter = self._cutter
        self._listening.close()
        self._require_same_state()
        with self.recorder.bookkeeping():
            island = replace(island, shortcuts=self._admit(island))
            with self._refusing(island):
                stage, tensors = cutter.stage((args, kwargs, settings_since(self._settings)))
        call = self._really_run(step := IslandStep(stage, island))
        with self.recorder.bookkeeping(), self._refusing(island):
            if isinstance(call.outcome, Exception):
                raise Untraceable(f"{island.reason} raises an error")
            if call.hooks_a_copy:
                raise NeedsIsland
            cutter.require_watched(call.outcome[0])
            shadows = cutter.shadows(call.outputs)
        stage.copies = [(n, None if n in call.edits else x) for n, x in stage.copies]
        step.outcome = call.outcome
        step.layouts = [(x.shape, x.dtype, x.requires_grad) for x in shadows]
        self.island_steps.append(step)
        self._state.receive(call)
        self._listen()
        return call.deliver(args, kwargs, tensors, shadows)

    def _really_run(self, step: IslandStep) -> IslandCall:
        """Runs a stage and its island with no shadow left in any scratch attribute."""
        snapshot = self._snapshot
        taken_out = snapshot.restore_scratch()
        try:
            call = self._patches.without(step.run, self._state)
        except Deviation as error:
            self._fail(Untraceable(str(error)))
        finally:
            self.changed += snapshot.changes()
            snapshot.take()
        # No stage sets an attribute that holds an input, so it gets its shadow back.
        for holder, name, shadow, real in taken_out:
            if holder.get(name) is real and self._cutter.is_input(shadow):
                holder[name] = shadow
        return call

    def _listen(self) -> ExitStack:
        """Records what runs from now until the result is closed."""
        modes = unvalidated(), PythonCallMode(self.recorder), self.recorder
        for block in (current_cutter.set(self._cutter), *modes, self.observer.watching()):
            self._listening.enter_context(block)
        return self._listening

    def _fail(self, failure: Untraceable, frame: FrameType | None = None) -> NoReturn:
        if self._failure is None:
            self._failure = failure
            if isinstance(failure, NeedsIsland):
                self.found_island = self._islands.add_around(frame or sys._getframe(), str(failure))
        raise self._failure

    @contextmanager
    def _refusing(self, island: Island) -> Iterator[None]:
        """If this call cannot be cut out of the function, one around it must be the island."""
        try:
            yield
        except NeedsIsland as error:
            self._islands.refused.add(island.key)
            raise NeedsIsland(island.reason) from error

    def _require_same_state(self) -> None:
        scratch = {(id(holder), name) for holder, name in self._snapshot.scratch}
        changes = {(id(container), key) for container, key in self._snapshot.changes()}
        if self._failure or changes - scratch:  # A failure inside a finaliser is not raised.
            self._fail(Untraceable("it changes Python state"))
