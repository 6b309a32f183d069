"""Only rank 0 writes files and shows progress, and the other ranks can load what it saved."""

import io
import os
from copy import copy
from pathlib import Path
from typing import Any

from stable_baselines3.common import callbacks
from torch.distributed import DistStoreError

from pg_plugins.ranks import Ranks
from pg_plugins.sb3.checkpoints import files

_WRITERS = (callbacks.CheckpointCallback, callbacks.EvalCallback, callbacks.ProgressBarCallback)
_SAVE_SECONDS = 120
# The saves that this rank left to rank 0, by file, each with the count of exchanges at the time.
_skipped: dict[str, tuple[Ranks, int]] = {}


class ProgressBar(callbacks.ProgressBarCallback):
    """Counts the steps of all ranks."""

    passive = True

    def _on_training_start(self) -> None:
        super()._on_training_start()
        self._start = self.num_timesteps

    def _on_step(self) -> bool:
        self.pbar.update(self.num_timesteps - self._start - self.pbar.n)
        return True


def callback_for(ranks: Ranks, callback: Any, progress_bar: bool = False) -> Any:
    """What this rank runs of `learn`'s callback, which is left as it is. None is no callback."""
    if progress_bar:
        if not isinstance(callback, list | callbacks.BaseCallback):
            callback = callbacks.ConvertCallback(callback)
        callback = [*(callback if isinstance(callback, list) else [callback]), ProgressBar()]
    if ranks.rank and isinstance(callback, _WRITERS):
        return None
    if type(callback) is callbacks.ProgressBarCallback:
        return ProgressBar()
    if isinstance(callback, list):
        return [kept for part in callback if (kept := callback_for(ranks, part)) is not None]
    if isinstance(callback, callbacks.CallbackList | callbacks.EventCallback):
        name = "callbacks" if isinstance(callback, callbacks.CallbackList) else "callback"
        if (kept := callback_for(ranks, vars(callback)[name])) != vars(callback)[name]:
            setattr(callback := copy(callback), name, kept)
    return callback


def note_save(ranks: Ranks, path: files.Location) -> None:
    """Rank 0 has saved there, or another rank would have. Nobody waits, as one may save alone."""
    if ranks.rank:
        _skipped[_name(path)] = ranks, ranks.exchanges
    else:
        ranks.announce(f"saved {_name(path)} after {ranks.exchanges}")


def wait_for_save(path: Any) -> None:
    """If this rank has just left it to rank 0 to write the file, wait until that is done."""
    if not (is_path(path) and _name(path) in _skipped):
        return
    ranks, exchanges = _skipped.pop(_name(path))
    try:
        if exchanges == ranks.exchanges:  # After a later exchange, rank 0 is past its `save`.
            ranks.wait_for(f"saved {_name(path)} after {exchanges}", _SAVE_SECONDS)
    except DistStoreError as error:
        raise FileNotFoundError(
            f"Only rank 0 writes files, and it has not saved {path}."
        ) from error


def read_on_first(ranks: Ranks, path: files.Location) -> io.BytesIO:
    """Rank 0's file, so that the machines need share no folder."""

    def read() -> bytes:
        with files.reading(path) as file:
            file.seek(0)
            return file.read()

    content = io.BytesIO(ranks.on_first(read))
    content.name = str(path)
    return content


def is_path(location: Any) -> bool:
    return isinstance(location, str | os.PathLike)


def _name(path: Any) -> str:
    return str(Path(path)).removesuffix(".zip")
