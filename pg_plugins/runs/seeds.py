"""Several seeds of one run, each in a folder and a process of its own."""

import sys
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from pg_plugins.ranks import is_launched
from pg_plugins.runs import tracking
from pg_plugins.runs.folder import RunFolder
from pg_plugins.runs.interrupts import Interrupted, deferred_signals
from pg_plugins.runs.log import STEPS, Table
from pg_plugins.runs.progress import progress_bar
from pg_plugins.runs.request import Request
from pg_plugins.runs.training import train
from pg_plugins.runs.workers import Workers


def train_seeds(
    request: Request, out: Path, seeds: Sequence[int], worker_count: int
) -> dict[int, list[str] | Exception]:
    """Finish every seed. Returns each one's diagnosis, or the error that stopped it alone."""
    if is_launched():
        raise ValueError("--seeds starts its own processes, so it cannot run under torchrun")
    if worker_count > 1:  # The seeds have the cores.
        request = replace(request, env_workers=request.env_workers or 1)
    if RunFolder(out).settings.exists():
        raise ValueError(f"{out} holds a single run. Choose another folder with --out")
    with closing(Workers(worker_count)) as workers, TemporaryDirectory() as scratch:
        # In a worker, so that this process holds no env and no database when it forks.
        if isinstance(
            left := workers.call(partial(_or_error, _unfinished, request, out, seeds)), Exception
        ):
            raise left
        reports: dict[int, list[str] | Exception] = {seed: [] for seed in seeds}
        if left:
            board = _Board(Path(scratch) / "board", list(left.values()))
            reports |= _train_all(request, out, list(left), workers, board)
    return reports


class _Board:
    """Numbers that all the processes see: each seed's steps, and then any signal to stop."""

    def __init__(self, path: Path, steps: list[int]) -> None:
        self._path = path
        np.array([*steps, 0], np.int64).tofile(path)

    def open(self) -> np.ndarray:
        return np.memmap(self._path, np.int64)


def _train_all(
    request: Request, out: Path, seeds: list[int], workers: Workers, board: _Board
) -> dict[int, list[str] | Exception]:
    settings, shared, waiting = request.settings, board.open(), deque(enumerate(seeds))
    if request.preset and not shared.any():
        print(request.preset.note, file=sys.stderr)
    title = f"{settings.algo} on {settings.env}, {len(seeds)} seeds"
    reports = {}
    with (
        deferred_signals() as stop,
        progress_bar(title, int(shared.sum()), settings.steps * len(seeds)) as show,
    ):
        while workers.busy or (waiting and not stop.signal_number):
            while waiting and workers.free and not stop.signal_number:
                index, seed = waiting.popleft()
                workers.submit(
                    seed, partial(_or_error, _train_one, request, out, seed, board, index)
                )
            for seed, report in workers.finished(timeout=0.2):
                if isinstance(report, int):  # A signal reached that worker, so all of them stop.
                    stop.signal_number = stop.signal_number or report
                else:
                    reports[seed] = report
            shared[-1] = stop.signal_number
            show(int(shared[:-1].sum()), None)
    if len(reports) < len(seeds):
        message = f"saved the seeds in {out}. The same command resumes them."
        raise Interrupted(message, stop.signal_number)
    return reports


def _or_error(function: Callable[..., Any], *arguments: Any) -> Any:
    """The result, or else the one line about bad input, where a worker would give a traceback."""
    try:
        return function(*arguments)
    except (ValueError, OSError) as error:
        return ValueError(str(error))


def _unfinished(request: Request, out: Path, seeds: Sequence[int]) -> dict[int, int]:
    """The seeds that have work left, and how far they are. No folder may hold another run."""
    tracking.prepare(request.track)
    request.check_env()
    left = {}
    for seed in seeds:
        folder = RunFolder(out).of_seed(seed)
        saved = folder.saved_settings()
        if not (saved and _with_seed(request, seed).is_finished_in(folder, saved)):
            log = Table(folder.log, request.settings.steps, STEPS)
            left[seed] = max(log.column(STEPS), default=0)
    return left


def _train_one(
    request: Request, out: Path, seed: int, board: _Board, index: int
) -> list[str] | int:
    """The run's diagnosis, or the number of the signal that stopped it."""
    shared, folder = board.open(), RunFolder(out).of_seed(seed)
    with deferred_signals() as stop:

        def progress(step: int, mean_return: Any) -> None:
            shared[index] = step
            stop.signal_number = stop.signal_number or int(shared[-1])

        try:
            outcome = train(_with_seed(request, seed), folder.path, progress)
            return outcome.diagnosis if outcome else []
        except Interrupted as interrupted:
            return interrupted.signal_number


def _with_seed(request: Request, seed: int) -> Request:
    return replace(request, settings=replace(request.settings, seed=seed))
