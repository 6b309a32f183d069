"""The first call of a function, in which known code is recorded and islands really run.

The known code is recorded on shadows: tensors that only it ever sees. At an island, what it has
done is taken back, and done again by the new stage. So the island gets the very bits, and the very
graph, that later calls will give it. What it returns gets shadows in turn.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from types import FrameType
from typing import Any, NoReturn

from torch import Tensor

from pg_plugins.tracing.cutting import Cutter
from pg_plugins.tracing.errors import Deviation, NeedsIsland, Untraceable
from pg_plugins.tracing.gradients import Rest, current
from pg_plugins.tracing.islands import Island, Islands
from pg_plugins.tracing.observer import Observer
from pg_plugins.tracing.plan import Crossing, Plan
from pg_plugins.tracing.recorder import Recorder
from pg_plugins.tracing.run import Run, intercepting
from pg_plugins.tracing.settings import current_settings, settings_since
from pg_plugins.tracing.survey import Slot, Survey
from pg_plugins.tracing.trees import opaque_items


class Recording:
    """One attempt to make a plan. Use it in a `with` block.

    Args:
        admit: Is shown each island before it runs, and may raise `Untraceable`.
        allows_checks: Whether a replay may be called off by a check of its data.
        takes_arrays: Whether the function's inputs are always laid out alike in memory.

    Attributes:
        changed: What the islands have changed.
        found_island: Whether it has failed in a way that one more island may mend.
    """

    def __init__(
        self,
        run: Run,
        survey: Survey,
        islands: Islands,
        admit: Callable[[Island], None],
        allows_checks: bool,
        takes_arrays: bool,
    ) -> None:
        self._run, self._survey, self._islands, self._admit = run, survey, islands, admit
        run.islands, run.scratch = list(islands.found.values()), survey.scratch
        self.recorder = Recorder(survey.storages, bool(run.islands), self._fail)
        self.recorder.allows_checks = allows_checks
        self.observer = Observer(self._fail)
        self.changed: list[Slot] = []
        self.found_island = False
        self._cutter = Cutter(self.recorder, survey, self._watched, takes_arrays)
        self._crossings: list[Crossing] = []
        self._patches = intercepting(run.islands, self._cross)
        self._settings, self._watching = current_settings(), ExitStack()
        self._failure: Untraceable | None = None

    def record(self, end: Callable[[Cutter, Any], Any]) -> Plan:
        """Runs all but the last stage, which `end` makes of the function's result.

        If it raises `Untraceable`, `run.again` gives the result.
        """
        run, recorder, cutter = self._run, self.recorder, self._cutter
        try:
            with recorder.attempt():
                shadows = cutter.shadows(run.inputs, are_inputs=True)
            with self._patches:
                self._survey.look()
                try:
                    with self._watched():
                        result = run.function(*shadows)
                    self._require_same_state()
                except Exception as error:  # The real call will raise it again.
                    self._survey.restore()
                    raise Untraceable(f"it raises {type(error).__name__}") from error
                except BaseException:
                    self._survey.restore()
                    raise
            with recorder.attempt():
                last = end(cutter, result)
                cutter.compile(self._crossings, last)
        finally:
            recorder.effects.restore()
            cutter.scratch.put_back_real_values()
        names = [self._islands.name(crossing.island) for crossing in self._crossings]
        names += ["a hook on a parameter"] * cutter.has_hooks
        return Plan(self._crossings, last, run.islands, run.scratch, list(dict.fromkeys(names)))

    def __enter__(self) -> Recording:
        return self

    def __exit__(self, *_: Any) -> None:
        """Its parts refer to each other, and would keep every tensor until the collector ran."""
        for part in (self._cutter, self.recorder, self.observer, self):
            vars(part).clear()

    def differentiate(
        self, loss: Tensor, parameters: Sequence[Tensor | None]
    ) -> tuple[list[Tensor | None], Rest]:
        return self._cutter.differentiate(loss, parameters)

    def _cross(self, island: Island, args: Any, kwargs: Any) -> Any:
        island = replace(island)  # Each crossing has shortcuts of its own.
        with self._unwatched():
            self._require_same_state()
            with self.recorder.attempt():
                self._admit(island)
                handed = args, kwargs, settings_since(self._settings)
                with self._refusing(island):
                    stage, tensors = self._cutter.stage(handed, is_last=False)
                crossing = Crossing(stage, island)
                crossing.copies = self._cutter.copies(stage)
            self._cutter.scratch.put_back_real_values()
            try:
                visit = self._patches.without(crossing.visit, self._run)
            except Deviation as error:
                self._fail(Untraceable(str(error)))
            finally:
                self.changed += self._survey.changes()
                self._survey.look()
                self._cutter.scratch.note_real_values()
            crossing.outcome = visit.outcome
            with self.recorder.attempt(), self._refusing(island):
                if isinstance(visit.outcome, Exception):
                    raise Untraceable(f"{island.reason} raises an error")
                if visit.hooks_a_copy:
                    raise NeedsIsland
                self._cutter.require_watched(opaque_items(visit.outcome[0]))
                shadows = self._cutter.shadows(visit.outputs)
            crossing.copies = [(n, None if n in visit.edits else x) for n, x in crossing.copies]
            crossing.layouts = [(x.shape, x.dtype, x.requires_grad) for x in shadows]
            self._crossings.append(crossing)
            self._run.receive(visit)
            self._cutter.scratch.put_back_inputs()
        return visit.deliver(args, kwargs, tensors, shadows)

    @contextmanager
    def _watched(self) -> Iterator[None]:
        outer, self._watching = self._watching, ExitStack()
        try:
            with self._watching:
                self._watch()
                yield
        finally:
            self._watching = outer

    @contextmanager
    def _unwatched(self) -> Iterator[None]:
        self._watching.close()
        yield
        self._watch()

    def _watch(self) -> None:
        self._watching.callback(setattr, current, "recording", current.recording)
        current.recording = self
        self._watching.enter_context(self.recorder.listening())
        self._watching.enter_context(self.observer.watching())

    def _fail(self, failure: Untraceable, frame: FrameType | None = None) -> NoReturn:
        if self._failure is None:
            self._failure = failure
            if isinstance(failure, NeedsIsland):
                self.found_island = self._islands.add_around(frame or sys._getframe(), str(failure))
        raise self._failure

    @contextmanager
    def _refusing(self, island: Island) -> Iterator[None]:
        """If this island cannot be cut out of the function, a larger one must take its place."""
        try:
            yield
        except NeedsIsland as error:
            self._islands.refuse(island)
            raise NeedsIsland(island.reason) from error

    def _require_same_state(self) -> None:
        scratch = {(id(holder), name) for holder, name in self._survey.scratch}
        changes = {(id(container), key) for container, key in self._survey.changes()}
        if self._failure or changes - scratch:  # Python drops an error that a finaliser raises.
            self._fail(Untraceable("it changes Python state"))
