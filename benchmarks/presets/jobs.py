"""Held-out seeds, and runs that are kept as JSON so that a measurement can be continued."""

import hashlib
import json
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from pg_plugins.runs.files import write_file
from pg_plugins.runs.workers import Workers
from pg_plugins.tuning.plan import EVALUATION_OFFSET

Job = dict[str, Any]  # A function's keyword arguments, as plain data.
_BLOCKS = 30_000


def held_out_seeds(run: dict[str, Any], count: int) -> list[int]:
    """Seeds that the settings choose, so a preset that was changed gets new ones.

    As in a study, each run owns a block of env seeds. These lie far below the studies'.
    """
    first = int(_digest(run), 16) % _BLOCKS
    return [2 * EVALUATION_OFFSET * (first + i) for i in range(count)]


def results(function: Callable[..., Any], jobs: list[Job], out: Path, workers: int) -> list[Any]:
    """The jobs start in order. One with a result in `out` is not run again."""
    out.mkdir(parents=True, exist_ok=True)
    run = partial(_kept, function, out)
    if workers == 1:
        return list(map(run, jobs))
    with closing(Workers(workers)) as pool:
        return list(pool.map(partial(run, job) for job in jobs))


def _kept(function: Callable[..., Any], out: Path, job: Job) -> Any:
    # The name depends on every setting, so a changed preset is measured afresh.
    label = "{algo}-{env}-{seed}".format(**job["run"]).replace("/", "_")
    file = out / f"{function.__name__}-{label}-{_digest(job)}.json"
    if not file.exists():
        write_file(file, json.dumps(job | {"result": function(**job)}))
    return json.loads(file.read_text())["result"]


def _digest(data: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:12]
