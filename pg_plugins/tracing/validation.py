"""Turns off torch's checks of a distribution's arguments, in this thread alone."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import Lock, get_ident
from typing import Any

from torch.distributions import Distribution

_LOCK = Lock()


@contextmanager
def unvalidated() -> Iterator[None]:
    """The checks are slow, and wait for an accelerator. Callers check their results instead."""
    with _LOCK:
        setting: Any = Distribution._validate_args
        if not isinstance(setting, _OffInThreads):
            setting = Distribution._validate_args = _OffInThreads(setting)  # type: ignore[assignment]
        setting.threads.append(get_ident())
    try:
        yield
    finally:
        with _LOCK:
            setting.threads.remove(get_ident())
            if not setting.threads:
                Distribution._validate_args = setting.elsewhere


class _OffInThreads:
    def __init__(self, elsewhere: bool) -> None:
        self.elsewhere = elsewhere
        self.threads: list[int] = []

    def __bool__(self) -> bool:
        return get_ident() not in self.threads and self.elsewhere
