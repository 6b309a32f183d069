"""Several seeds of one run, each in a folder and a process of its own."""

import signal
import sys
from collections import deque
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from pg_plugins.runs import tracking
from pg_plugins.runs.folder import RunFolder
from pg_plugins.runs.interrupts import Interrupted, deferred_signals
from pg_plugins.runs.progress import progress_bar
from pg_plugins.runs.request import Request
from pg_plugins.runs.training import train
from pg_plugins.runs.workers import Workers


def train_seeds(
    request: Request, out: Path, seeds: Sequence[int], worker_count: int
) -> dict[int, list[str] | Exception]:
    """Finish every seed. Returns each one's diagnosis, or the error that stopped it alone."""
    if RunFolder(out).settings.exists():
        raise ValueError(f"{out} holds a single run. Choose another folder with --out")
    with closing(Workers(worker_count)) as workers, TemporaryDirectory() as scratch:
        # In a worker, so that this process holds no env and no database when it forks.
        if isinstance(left := workers.call(partial(_unfinished, request, out, seeds)), Exception):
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
                workers.submit(seed, partial(_train_one, request, out, seed, board, index))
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


def _unfinished(request: Request, out: Path, seeds: Sequence[int]) -> dict[int, int] | Exception:
    """The seeds that have work left, with the steps of their checkpoints, or what is wrong."""
    left = {}
    try:
        tracking.prepare(request.track)
        request.goal  # noqa: B018  A bad env is the same error for every seed.
        for seed in seeds:
            folder, own = RunFolder(out).of_seed(seed), _with_seed(request, seed)
            saved = folder.saved_settings()
            if not (saved and own.is_finished_in(folder, saved)):
                left[seed] = folder.logged_steps()
    except (ValueError, OSError) as error:
        return ValueError(str(error))
    return left


def _train_one(
    request: Request, out: Path, seed: int, board: _Board, index: int
) -> list[str] | Exception | int:
    """The run's diagnosis, its error, or the number of the signal that stopped it."""
    shared = board.open()

    def progress(step: int, mean_return: Any) -> None:
        shared[index] = step
        if shared[-1]:  # The run takes this as it would take the signal itself.
            signal.raise_signal(int(shared[-1]))

    if shared[-1]:
        return int(shared[-1])
    try:
        own = _with_seed(request, seed)
        return train(own, RunFolder(out).of_seed(seed).path, progress).diagnosis
    except Interrupted as stop:
        return stop.status - 128
    except (ValueError, OSError) as error:
        return ValueError(str(error))


def _with_seed(request: Request, seed: int) -> Request:
    return replace(request, settings=replace(request.settings, seed=seed))
