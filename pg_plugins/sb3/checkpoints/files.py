"""Where a checkpoint lives, and how it replaces the previous one."""

import errno
import io
import os
import secrets
import shutil
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import BinaryIO

from stable_baselines3.common.save_util import open_path

Location = str | os.PathLike[str] | io.BufferedIOBase


def reading(location: Location) -> AbstractContextManager[BinaryIO]:
    """Open what `writing` wrote at this location, or else what SB3 would read."""
    if not isinstance(location, str | os.PathLike):
        return nullcontext(open_path(location, "r"))
    path = Path(location)
    candidates = (_target(path), path, Path(f"{path}.zip"))
    return next(filter(Path.is_file, candidates), candidates[0]).open("rb")


def writing(location: Location) -> AbstractContextManager[BinaryIO]:
    """Open a buffer as it is, or a path so that it changes only once the block has succeeded."""
    if not isinstance(location, str | os.PathLike):
        return nullcontext(open_path(location, "w"))
    path = _target(Path(location))
    if path.name not in (Path(location).name, f"{Path(location).name}.zip"):
        warnings.warn(f"Path '{location}' is a folder. Saving to '{path}'.", stacklevel=3)
    if path.exists() and not path.is_file():
        return path.open("wb")  # A device or a pipe must not be replaced by a file.
    return _replacing(path.resolve())


def _target(path: Path) -> Path:
    """SB3's naming rule."""
    if not path.suffix:
        path = Path(f"{path}.zip")
    while path.is_dir():
        path = Path(f"{path}_2")
    return path


@contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    if path.exists() and not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".checkpoint-{secrets.token_hex(8)}.tmp")
    try:
        with temporary.open("xb") as file:
            if path.exists():
                shutil.copymode(path, temporary)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    _sync_folder(path.parent)


def _sync_folder(folder: Path) -> None:
    """Make the rename survive a power cut, on systems that can."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
