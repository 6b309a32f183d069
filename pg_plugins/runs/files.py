"""Writing and locking the files of a run or a study."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pg_plugins.runs.yaml_data import dump_yaml


def write_file(path: Path, content: bytes | str | dict[str, Any]) -> None:
    """Replace the file atomically. A dict is written as YAML."""
    from pg_plugins.sb3.checkpoints.files import writing  # Imports torch, which would slow --help.

    content = dump_yaml(content) if isinstance(content, dict) else content
    with writing(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def refuse_overwriting(files: Iterable[Path], by: str = "") -> None:
    for file in files:
        if file.exists():
            raise ValueError(f"{file} would be overwritten{by}. Choose another folder with --out")


@contextmanager
def lock_file(path: Path, blocking: bool) -> Iterator[None]:
    """Hold a lock on `path`, then remove the file. Raises `TimeoutError` if it cannot wait.

    The system releases the lock of a killed process, but its file stays.
    """
    from filelock import FileLock  # Slow to import, and --help has no use for it.

    with FileLock(path).acquire(blocking=blocking):
        try:
            yield
        finally:
            with suppress(OSError):
                path.unlink()  # Safe: filelock tries again if the file it opened was removed.
