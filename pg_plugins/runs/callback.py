"""The callback that keeps a run's folder: between updates, it logs, evaluates and checkpoints."""

import math
import time
from collections.abc import Callable

from pg_plugins.runs.best import Budget, Evaluations
from pg_plugins.runs.diagnosis import record_scales
from pg_plugins.runs.folder import RunFolder
from pg_plugins.runs.interrupts import StopRequest
from pg_plugins.runs.learning import StopCallback
from pg_plugins.runs.log import RETURN, RunLog
from pg_plugins.runs.progress import Progress
from pg_plugins.runs.tracking import Trackers

CHECKPOINT_SECONDS = 10.0
MAX_LOG_ROWS = 2000


class RunCallback(StopCallback):
    """Logs after each update. Pass `log_interval=None`, since SB3 would log before it.

    Args:
        record_start: Writes the run's settings. It is called just before the first checkpoint.
    """

    def __init__(
        self,
        folder: RunFolder,
        total: int,
        record_start: Callable[[], None],
        log: RunLog,
        evaluations: Evaluations,
        trackers: Trackers,
        progress: Progress,
        stop: StopRequest,
    ) -> None:
        super().__init__(stop)
        self._folder, self._total, self._record_start = folder, total, record_start
        self._log, self._evaluations, self._trackers = log, evaluations, trackers
        self._progress = progress
        self._saved_time = -math.inf  # The first update is saved, so a bad folder shows early.
        self._rollout_ended = False

    def _on_training_start(self) -> None:
        super()._on_training_start()
        # `num_timesteps` at the start, after the latest finished update, and in model.zip.
        self._start = self._updated_step = self._saved_step = self.model.num_timesteps
        self._log.start_clock()
        self._budget = Budget(self._total)
        self.logger.output_formats += [self._log, self._trackers]

    def _on_rollout_start(self) -> None:
        if self._record_update() and self._evaluations.is_on:
            self._evaluate()
        if time.monotonic() - self._saved_time >= CHECKPOINT_SECONDS:
            self._checkpoint()

    def _on_rollout_end(self) -> None:
        super()._on_rollout_end()
        self._rollout_ended = True
        if self._is_row_due():
            record_scales(self.model)

    def _on_training_end(self) -> None:
        super()._on_training_end()
        self._record_update()
        self._checkpoint()

    def _is_row_due(self) -> bool:
        steps = self._updated_step, self.model.num_timesteps
        before, now = (step * MAX_LOG_ROWS // self._total for step in steps)
        return now > before

    def _record_update(self) -> bool:
        """Returns whether an update has finished since the last call."""
        if not self._rollout_ended:
            return False
        self._rollout_ended = False
        if self._is_row_due():
            self.model.dump_logs()
        self._updated_step = self.model.num_timesteps
        latest = self._log.rows[-1] if self._log.rows else {}
        self._progress(self._updated_step, latest.get(RETURN))
        return True

    def _evaluate(self) -> None:
        """Evaluate if there is time for it. Saving a new best model counts as part of that."""
        step, seconds = self._updated_step, round(self._log.now(), 4)
        if not (allowance := self._budget.allowance(step, seconds, self.model)):
            return
        start = time.perf_counter_ns()
        with self._log.paused():
            mean = self._evaluations.add(self.model, seconds, allowance, self._stop)
            self._trackers.evaluated(step, mean)
            if self._evaluations.best_step == step:
                self._checkpoint()
        self.model.start_time += (nanoseconds := time.perf_counter_ns() - start)  # for time/fps
        self._budget.spend(step, nanoseconds / 1e9, self._evaluations.set_up_seconds)

    def _checkpoint(self) -> None:
        """Save the model after its settings and its tables, so that it always has them."""
        if self._updated_step == self._saved_step:
            return
        if self._saved_step == self._start:
            self._record_start()
        self._log.save()
        if self._evaluations.rows or self._folder.evaluations.exists():
            self._evaluations.save()
        self.model.save(self._folder.model)
        self._evaluations.keep_best(self._updated_step)
        self._saved_step, self._saved_time = self._updated_step, time.monotonic()
        self._trackers.flush()
