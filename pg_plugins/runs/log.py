"""A run's log: one row of SB3's logger values for each update, kept as CSV."""

import csv
import io
from pathlib import Path
from typing import Any

from stable_baselines3.common.logger import KVWriter, filter_excluded_keys

from pg_plugins.runs.files import write_file

STEPS = "time/total_timesteps"
RETURN = "rollout/ep_rew_mean"
_ELAPSED = "time/time_elapsed"


class RunLog(KVWriter):
    """Continues the log at `path` from `step`. It drops rows newer than the checkpoint."""

    def __init__(self, path: Path, step: int) -> None:
        self.path = path
        self.rows = _read(path, step) if step and path.exists() else []
        self._seconds_before = int(self.rows[-1].get(_ELAPSED) or 0) if self.rows else 0

    def write(
        self, key_values: dict[str, Any], key_excluded: dict[str, Any], step: int = 0
    ) -> None:
        row = {STEPS: step} | filter_excluded_keys(key_values, key_excluded, "csv")
        if _ELAPSED in row:
            row[_ELAPSED] += self._seconds_before
        self.rows.append(row)

    def save(self) -> None:
        """Replace the file atomically, so that a killed process leaves no half-written row."""
        columns = {STEPS: None} | {key: None for row in self.rows for key in row}
        text = io.StringIO()
        writer = csv.DictWriter(text, columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows(self.rows)
        write_file(self.path, text.getvalue())

    def close(self) -> None:
        """There is no open file."""

    def returns(self) -> dict[int, float]:
        """The mean return of the latest episodes, by step."""
        rows = (row for row in self.rows if row.get(RETURN) not in (None, ""))
        return {int(row[STEPS]): float(row[RETURN]) for row in rows}


def _read(path: Path, last_step: int) -> list[dict[str, Any]]:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            return [row for row in csv.DictReader(file) if int(row[STEPS]) <= last_step]
    except (KeyError, TypeError, ValueError, csv.Error) as error:
        raise ValueError(f"{path} is damaged ({error!r}): move it away to resume") from error
