"""Passes messages one way between two processes, with no system call while both are awake."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any

_CAPACITY = 2**18  # bytes. A longer message goes through a pipe.
_SPIN = 0.001  # seconds. Waking a sleeping process can take a tenth of this.
_MOST_SKIPS = 255
_NAP = 0.1  # seconds between looks at whether the other process is still there
_LENGTH, _POSTED = range(2)


def new_storage(context: Any) -> tuple[Any, Any, Any]:
    """What both ends of a `Mailbox` share. It can be an argument of a new process."""
    return context.RawArray("B", _CAPACITY), context.RawArray("q", 2), context.Semaphore(0)


class Mailbox:
    """Holds one message at a time. Its semaphore also orders the two processes' views of memory.

    Attributes:
        posted: How many messages this end has posted.
        is_torn: Whether a message was cut off in the pipe, which is then of no further use.
    """

    def __init__(self, storage: tuple[Any, Any, Any], pipe: Connection) -> None:
        self._storage = data, header = storage[:2]  # A view alone would not keep them allocated.
        self._data = memoryview(data).cast("B")
        self._header = memoryview(header).cast("B").cast("q")
        # Dropping the Semaphore removes its name from the system, so that no crash can leak it.
        self._acquire, self._release = storage[2].acquire, storage[2].release
        self._pipe = pipe
        self._skips = self._skips_left = self.posted = 0
        self.is_torn = False

    def post(self, message: bytes) -> None:
        length = self._header[_LENGTH] = len(message)
        if length <= _CAPACITY:
            self._data[:length] = message
        self.is_torn = length > _CAPACITY
        # Python looks for Ctrl-C only after a call, so it cannot come between these two lines.
        self.posted += 1
        self._release()
        self._header[_POSTED] = self.posted
        if length > _CAPACITY:
            with self._piping():
                self._pipe.send_bytes(message)

    def take(self, check: Callable[[], None]) -> bytes | memoryview:
        """Wait for a message, which is valid until the next. `check` may raise to end the wait."""
        if not (self._acquire(False) or self._spin()):
            while not self._acquire(True, _NAP):
                check()
        return self._read()

    def discard(self, count: int, check: Callable[[], None]) -> None:
        """Wait until `count` messages have come, and drop the last, however far `take` got."""
        while self._header[_POSTED] < count:
            check()
            time.sleep(_SPIN)
        self._acquire(False)
        self._read()

    def _read(self) -> bytes | memoryview:
        if (length := self._header[_LENGTH]) <= _CAPACITY:
            return self._data[:length]
        with self._piping():
            self._header[_LENGTH] = 0
            return self._pipe.recv_bytes()

    @contextmanager
    def _piping(self) -> Iterator[None]:
        self.is_torn = True
        try:
            yield
        except OSError as error:
            raise EOFError("The other process has gone.") from error
        self.is_torn = False

    def _spin(self) -> bool:
        """Try for a moment without sleeping. Each failure in a row doubles the waits that skip it.

        So a process hardly spins if its partner is slow, or needs the very core that it is on.
        """
        if self._skips_left:
            self._skips_left -= 1
            return False
        acquire, now = self._acquire, time.perf_counter
        deadline = now() + _SPIN
        while not (arrived := acquire(False)) and now() < deadline:
            pass
        in_time = now() < deadline
        self._skips = self._skips_left = 0 if in_time else min(2 * self._skips + 1, _MOST_SKIPS)
        return arrived
