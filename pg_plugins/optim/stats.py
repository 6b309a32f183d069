"""The statistics of gradient steps, and the refusal of those that are not finite."""

import math
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from pg_plugins.functional.errors import NotFinite

Stats = Mapping[str, float]


class StatsQueue:
    """Statistics that are still on an accelerator. Reading any of them fetches all, in one wait."""

    def __init__(self) -> None:
        self._unread: list[_LateStats] = []

    def add(self, names: Sequence[str], numbers: Tensor) -> Stats:
        self._unread.append(_LateStats(self, names, numbers.clone()))
        return self._unread[-1]

    def read(self) -> None:
        """Fetch the numbers. Raises `NotFinite` for the first step that overflowed."""
        unread, self._unread = self._unread, []
        numbers = iter(torch.cat([stats.numbers for stats in unread]).tolist() if unread else ())
        for stats in unread:
            stats.known = dict(zip(stats.names, numbers, strict=False))
        for stats in unread:
            checked(stats.known)


class _LateStats(Stats):
    def __init__(self, queue: StatsQueue, names: Sequence[str], numbers: Tensor) -> None:
        self._queue, self.names, self.numbers = queue, names, numbers
        self.known: dict[str, float] = {}

    def __getitem__(self, name: str) -> float:
        if not self.known:
            self._queue.read()
        return self.known[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)


def checked(stats: Stats) -> Stats:
    """The statistics, unless the loss or the gradient is not finite."""
    if not math.isfinite(stats["loss"] + stats["grad_norm"]):
        bad = [name for name, x in stats.items() if not math.isfinite(x)]
        raise overflow(f"{bad[0]} is {stats[bad[0]]}")
    return stats


def overflow(cause: str) -> NotFinite:
    return NotFinite(
        f"The update overflowed: {cause}. The weights are as they were before it. "
        "Lower the learning rate, or scale down the rewards or observations."
    )
