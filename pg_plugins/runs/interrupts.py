"""Turns Ctrl-C and SIGTERM into requests to stop, so that no update is left half done."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

# Launchers such as `timeout` deliver one request twice: to the process, and to its group.
ECHO_SECONDS = 1.0


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run. `status` is the exit status that a shell expects of that."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number, self.status = signal_number, 128 + signal_number


class StopRequest:
    """A signal handler. It notes the first signal, and raises on a second in case an env hangs."""

    def __init__(self) -> None:
        self.signal_number = 0
        self._time = 0.0

    def __call__(self, signal_number: int, frame: FrameType | None) -> None:
        if not self.signal_number:
            self.signal_number, self._time = signal_number, time.monotonic()
        elif time.monotonic() - self._time > ECHO_SECONDS:
            raise Interrupted("stopped at once, without a new checkpoint", signal_number)


@contextmanager
def deferred_signals() -> Iterator[StopRequest]:
    """The request that signals make in this block. An inner block shares an outer one's."""
    outer = signal.getsignal(signal.SIGINT)
    request = outer if isinstance(outer, StopRequest) else StopRequest()
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # Only it may set handlers.
            for number in (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, number, signal.signal(number, request))
        yield request
