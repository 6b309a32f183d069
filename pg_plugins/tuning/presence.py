"""Lock files that show which earlier `tune` commands in a folder were killed."""

import secrets
import socket
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pg_plugins.runs.files import lock_file

# A shared disk may not pass locks on to other machines, so each reads only its own.
_PREFIX = f".lock-{zlib.crc32(socket.gethostname().encode()):08x}-"


@contextmanager
def present(folder: Path) -> Iterator[str]:
    """A name for this command, under which it holds a lock until it ends or dies."""
    path = folder / f"{_PREFIX}{secrets.token_hex(8)}"
    with lock_file(path, blocking=True):
        yield path.name


def killed(folder: Path) -> set[str]:
    """The names of the commands killed in this folder. Their lock files are removed."""
    names = set()
    for path in folder.glob(f"{_PREFIX}*"):
        with suppress(TimeoutError, PermissionError), lock_file(path, blocking=False):
            names.add(path.name)
    return names
