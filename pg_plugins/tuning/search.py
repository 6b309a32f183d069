"""The search: asks Optuna for trials, hands them to workers, and sends their heartbeats.

Each command that shares a study runs one of these. They communicate only through the storage.
"""

import math
import time
import warnings
from contextlib import suppress
from functools import partial
from pathlib import Path

import optuna
from optuna.exceptions import ExperimentalWarning, UpdateFinishedTrialError
from optuna.storages import RDBStorage
from optuna.trial import FrozenTrial, TrialState
from tqdm import tqdm

from pg_plugins.runs.workers import Workers
from pg_plugins.tuning.plan import StudyPlan
from pg_plugins.tuning.presence import killed, present
from pg_plugins.tuning.space import SearchSpace
from pg_plugins.tuning.storage import HEARTBEAT_SECONDS, one_commit
from pg_plugins.tuning.tasks import Tasks, TrialOutcome

COUNTED = (TrialState.COMPLETE, TrialState.PRUNED)
_POLL_SECONDS = 0.5


class _Study(optuna.Study):
    """Grid samplers call `stop` when they run out, which Optuna allows only in `optimize`."""

    exhausted = False

    def stop(self) -> None:
        self.exhausted = True


class Search:
    def __init__(
        self, name: str, storage: RDBStorage, plan: StudyPlan, space: SearchSpace, tasks: Tasks
    ) -> None:
        self._study = _Study(name, storage, plan.make_sampler())
        self._storage, self._total, self._space, self._tasks = storage, plan.trials, space, tasks
        self._ours: set[int] = set()  # Ids of the trials that our workers have.
        self._seen: set[int] = set()
        self._asked = 0
        self._last_beat = -math.inf

    def run(self, workers: Workers, bar: tqdm, folder: Path) -> None:
        """Return when the study has its total, whichever commands ran the trials."""
        dead = killed(folder)
        for running in self._running():
            if _owner(running) in dead:
                self._give_back(running._trial_id)
        # Queue the defaults first, and again if a broken env has used up their trial's retries.
        trials = self._trials()
        if all(trial.state == TrialState.FAIL for trial in trials):
            self._study.enqueue_trial(self._space.default_params, skip_if_exists=not trials)
        with present(folder) as self._name:
            try:
                while self._advance(workers, bar):
                    if not workers.busy:
                        time.sleep(_POLL_SECONDS)
                    for trial, outcome in workers.finished(HEARTBEAT_SECONDS):
                        self._tell(trial, outcome)
            finally:
                for trial_id in self._ours:
                    self._give_back(trial_id)

    def _advance(self, workers: Workers, bar: tqdm) -> bool:
        """Give trials to the free workers. Return False once there is nothing to wait for."""
        while True:
            self._beat()
            trials = self._trials()
            counted = [trial for trial in trials if trial.state in COUNTED]
            running = sum(trial.state == TrialState.RUNNING for trial in trials)
            _show(bar, counted, elsewhere=running - len(self._ours))
            if self._study.exhausted or len(counted) + running >= self._total:
                return bool(running) or workers.busy
            if not workers.free:
                return True
            self._start(workers)
            if not workers.free:  # Reading the study again would change nothing.
                return True

    def _start(self, workers: Workers) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Heartbeat of storage")  # `_beat` sends them.
            trial = self._study.ask()
        if self._is_surplus(trial.number):
            self._study.tell(trial, state=TrialState.FAIL)
            return
        self._ours.add(trial._trial_id)
        self._storage.record_heartbeat(trial._trial_id)
        self._storage.set_trial_system_attr(trial._trial_id, _owner_key(trial.number), self._name)
        if trial.number != self._asked:  # Another command has made the same seeded draws.
            self._study.sampler.reseed_rng()
        self._asked += 1
        with one_commit(self._storage):
            settings = self._space.settings(self._space.sample(trial))
            trial.set_user_attr("arguments", settings.arguments)
        workers.submit(trial, partial(self._tasks.trial, trial._trial_id, settings))

    def _is_surplus(self, number: int) -> bool:
        """Whether the trial is one too many, as when two commands both start the last one."""
        if number < self._total:
            return False
        earlier = (t for t in self._trials() if t.number < number)
        return sum(t.state != TrialState.FAIL for t in earlier) >= self._total

    def _tell(self, trial: optuna.Trial, outcome: TrialOutcome) -> None:
        state = TrialState.PRUNED if outcome.value is None else TrialState.COMPLETE
        with suppress(UpdateFinishedTrialError):  # Another command took it for dead.
            if outcome.diverged:
                trial.set_user_attr("diverged", outcome.diverged)
            self._study.tell(trial, outcome.value, state, skip_if_finished=True)
        self._ours.remove(trial._trial_id)

    def _beat(self) -> None:
        if time.monotonic() - self._last_beat < HEARTBEAT_SECONDS:
            return
        self._last_beat = time.monotonic()
        # Optuna never fails a trial that was killed before its first beat, so it is given one.
        unowned = {trial._trial_id for trial in self._running() if not _owner(trial)}
        for trial_id in self._ours | (unowned - self._seen):
            self._storage.record_heartbeat(trial_id)
        self._seen |= unowned
        with warnings.catch_warnings(action="ignore", category=ExperimentalWarning):
            optuna.storages.fail_stale_trials(self._study)

    def _give_back(self, trial_id: int) -> None:
        """Fail an unfinished trial and queue it again, as if its heartbeat had stopped."""
        retry = self._storage.get_heartbeat_stale_trial_callback()
        assert retry is not None
        with suppress(UpdateFinishedTrialError):
            self._storage.set_trial_state_values(trial_id, TrialState.FAIL)
            retry(self._study, self._storage.get_trial(trial_id))

    def _trials(self) -> list[FrozenTrial]:
        return self._study.get_trials(deepcopy=False)

    def _running(self) -> list[FrozenTrial]:
        return self._study.get_trials(deepcopy=False, states=[TrialState.RUNNING])


def _owner(trial: FrozenTrial) -> str | None:
    return trial.system_attrs.get(_owner_key(trial.number))


def _owner_key(number: int) -> str:
    """The key has the trial's number in it, since a retry inherits the failed trial's keys."""
    return f"owner of {number}"


def _show(bar: tqdm, counted: list[FrozenTrial], elsewhere: int) -> None:
    complete = [trial for trial in counted if trial.state == TrialState.COMPLETE]
    notes = [f"{len(counted) - len(complete)} pruned"]
    if complete:
        best = max(complete, key=lambda trial: trial.values[0])
        notes.insert(0, f"best {best.value:.5g} (trial {best.number})")
    if elsewhere > 0:
        notes.append(f"{elsewhere} running elsewhere or not yet timed out")
    bar.set_postfix_str(", ".join(notes), refresh=False)
    bar.update(len(counted) - bar.n)
