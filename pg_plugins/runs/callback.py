"""The callback that logs, checkpoints and shows the progress of a run between updates."""

import math
import time
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback
from tqdm import tqdm

from pg_plugins.runs.files import write_file
from pg_plugins.runs.folder import RunFolder
from pg_plugins.runs.interrupts import StopRequest
from pg_plugins.runs.log import RETURN, RunLog
from pg_plugins.runs.settings import Settings

CHECKPOINT_SECONDS = 10.0
MAX_LOG_ROWS = 2000


class RunCallback(BaseCallback):
    """Logs after each update. Pass `log_interval=None`, since SB3 would log before it."""

    passive = True

    def __init__(
        self,
        folder: RunFolder,
        settings: Settings,
        command: dict[str, Any] | None,
        log: RunLog,
        bar: tqdm,
        stop: StopRequest,
    ) -> None:
        super().__init__()
        self._folder, self._settings, self._log = folder, settings, log
        self._command, self._bar, self._stop = command, bar, stop
        self._updated_step = 0  # `num_timesteps` after the latest finished update.
        self._saved_step = 0
        self._saved_time = -math.inf  # The first update is saved, so a bad folder shows early.
        self._rollout_ended = False

    def _on_training_start(self) -> None:
        self._updated_step = self._saved_step = self.model.num_timesteps
        self.logger.output_formats.append(self._log)

    def _on_rollout_start(self) -> None:
        self._record_update()
        if time.monotonic() - self._saved_time >= CHECKPOINT_SECONDS:
            self._checkpoint()

    def _on_step(self) -> bool:
        return not self._stop.signal_number

    def _on_rollout_end(self) -> None:
        self._rollout_ended = True

    def _on_training_end(self) -> None:
        self._record_update()
        self.model.num_timesteps = self._updated_step  # Leave out an unfinished rollout.
        self._checkpoint()

    def _record_update(self) -> None:
        if not self._rollout_ended:
            return
        self._rollout_ended = False
        previous, step, total = self._updated_step, self.model.num_timesteps, self._settings.steps
        self._updated_step = step
        if step * MAX_LOG_ROWS // total > previous * MAX_LOG_ROWS // total:
            self.model.dump_logs()
            if (mean := self._log.rows[-1].get(RETURN)) is not None:
                self._bar.set_postfix_str(f"mean return {mean:.5g}", refresh=False)
        self._bar.update(min(step, total) - previous)

    def _checkpoint(self) -> None:
        """Save the model last, so that a saved model always has its settings and its log."""
        if self._updated_step == self._saved_step:
            return
        if not self._folder.settings.exists():
            write_file(self._folder.settings, self._settings.to_data())
            if self._command is not None:
                write_file(self._folder.command, self._command)
        self._log.save()
        self.model.save(self._folder.model)
        self._saved_step, self._saved_time = self._updated_step, time.monotonic()
