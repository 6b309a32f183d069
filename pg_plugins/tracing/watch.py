"""Decides whether the traces over a set of modules still hold."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

from pg_plugins.tracing.program import Program
from pg_plugins.tracing.snapshot import Snapshot

PAYBACK_CALLS = 100  # about how many replays repay one recording
MAX_WAIT = 4096  # eager calls between two attempts to trace


@dataclass
class Setback:
    """Why calls run eagerly, and for how many more before the next attempt."""

    reason: str = ""
    count: int = 0
    wait: int = 0

    def add(self, reason: str) -> None:
        self.reason, self.wait = reason, min(4**self.count - 1, MAX_WAIT)
        self.count = min(self.count + 1, 16)


class Watch:
    """One snapshot, and the programs that rely on it."""

    def __init__(self, take_snapshot: Callable[[], Snapshot]) -> None:
        self._take_snapshot = take_snapshot
        self.snapshot: Snapshot | None = None
        self.programs: list[dict[Hashable, Program]] = []
        self.churn = Setback()
        self.replays = 0

    def holds(self) -> bool:
        return self.snapshot is not None and self.snapshot.holds()

    def current(self) -> Snapshot:
        return self.snapshot or self._take_snapshot()

    def drop(self) -> None:
        """Forget every program. If they did not pay, wait longer before making the next."""
        if self.snapshot is None:
            return
        if self.replays >= PAYBACK_CALLS:
            self.churn = Setback()
        else:
            self.churn.add("its modules change too often for a trace to pay")
        self.snapshot, self.replays = None, 0
        for programs in self.programs:
            programs.clear()
