"""Turns off torch's checks of a distribution's arguments, in this thread alone."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import Lock, get_ident

from torch.distributions import Distribution

from pg_plugins._torch import VALIDATE_ARGS

_LOCK = Lock()


@contextmanager
def unvalidated() -> Iterator[None]:
    """The checks are slow, and wait for an accelerator. Callers check their results instead."""
    with _LOCK:
        setting = getattr(Distribution, VALIDATE_ARGS)
        if not isinstance(setting, _OffInThreads):
            setattr(Distribution, VALIDATE_ARGS, setting := _OffInThreads(setting))
        setting.threads.append(get_ident())
    try:
        yield
    finally:
        with _LOCK:
            setting.threads.remove(get_ident())
            if not setting.threads:
                setattr(Distribution, VALIDATE_ARGS, setting.elsewhere)


class _OffInThreads:
    """Stands in for torch's global flag. It is false in `threads`, and as before elsewhere."""

    def __init__(self, elsewhere: bool) -> None:
        self.elsewhere = elsewhere
        self.threads: list[int] = []

    def __bool__(self) -> bool:
        return get_ident() not in self.threads and self.elsewhere
