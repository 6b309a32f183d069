"""A run's tables, kept as CSV: SB3's logger values for each update, and the evaluations."""

import csv
import io
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from stable_baselines3.common.logger import KVWriter, filter_excluded_keys

from pg_plugins.runs.files import write_file

STEPS = "time/total_timesteps"
RETURN = "rollout/ep_rew_mean"
_ELAPSED = "time/time_elapsed"


class Table:
    """Continues the file at `path` from `step`. It drops rows newer than that checkpoint.

    The first of `columns` holds the steps. Those columns must hold numbers.
    """

    def __init__(self, path: Path, step: int, *columns: str) -> None:
        self.path, self._columns = path, columns
        self.rows: list[dict[str, Any]] = self._read(step) if step and path.exists() else []

    def save(self) -> None:
        """Replace the file atomically, so that a killed process leaves no half-written row."""
        columns = dict.fromkeys([*self._columns, *(key for row in self.rows for key in row)])
        text = io.StringIO()
        writer = csv.DictWriter(text, columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows(self.rows)
        write_file(self.path, text.getvalue())

    def column(self, name: str) -> dict[int, float]:
        """The column's numbers, by step."""
        rows = (row for row in self.rows if row.get(name) not in (None, ""))
        with self._checked():
            return {int(row[self._columns[0]]): float(row[name]) for row in rows}

    def _read(self, last_step: int) -> list[dict[str, Any]]:
        steps, *others = self._columns
        with self._checked(), self.path.open(encoding="utf-8-sig", newline="") as file:
            rows = [row for row in csv.DictReader(file) if int(row[steps]) <= last_step]
            return [row | {name: float(row[name]) for name in others} for row in rows]

    @contextmanager
    def _checked(self) -> Iterator[None]:
        try:
            yield
        except (KeyError, TypeError, ValueError, csv.Error) as error:
            problem = f"{self.path} is damaged ({error!r}): move it away to resume"
            raise ValueError(problem) from error


class RunLog(Table, KVWriter):
    """The logger's values, and the clock of the run, which counts only time spent on training."""

    def __init__(self, path: Path, step: int) -> None:
        super().__init__(path, step, STEPS)
        self._step = step
        self.start_clock()

    def start_clock(self) -> None:
        self._clock_start = time.perf_counter() - self.seconds_at(self._step)

    def seconds_at(self, step: int) -> float:
        """Those of the last row up to `step`."""
        return max((s for at, s in self.column(_ELAPSED).items() if at <= step), default=0.0)

    def now(self) -> float:
        return time.perf_counter() - self._clock_start

    @contextmanager
    def paused(self) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self._clock_start += time.perf_counter() - start

    def write(
        self, key_values: dict[str, Any], key_excluded: dict[str, Any], step: int = 0
    ) -> None:
        row = filter_excluded_keys(key_values, key_excluded, "csv")
        self.rows.append({STEPS: step} | row | {_ELAPSED: round(self.now(), 4)})

    def close(self) -> None:
        """There is no open file."""
