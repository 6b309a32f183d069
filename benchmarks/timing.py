"""Interleaved rounds, medians and tables."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping

# Does at least this much work, in whole rollouts if it trains, and says how much it did.
Work = Callable[[int], int]


def rates(runs: Mapping[str, Callable[[], int]], rounds: int) -> dict[str, float]:
    """Each run's median count per second. They take turns, so that they share any slow spell."""
    samples: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            start = time.perf_counter()
            count = run()
            samples[name].append(count / (time.perf_counter() - start))
    return {name: statistics.median(values) for name, values in samples.items()}


def paced(work: Work, seconds: float) -> Callable[[], int]:
    """A run for `rates` that lasts about so long, however fast the work is. It comes warmed up."""
    rate = 0.0

    def run() -> int:
        nonlocal rate
        start, total, spent = time.perf_counter(), 0, 0.0
        while not total or spent < 0.8 * seconds:
            # Few calls, each sized to fill the time, since `learn` has a cost of its own.
            count = work(max(int(rate * (seconds - spent)), 1))
            before, spent = spent, time.perf_counter() - start
            rate, total = count / (spent - before), total + count
        return total

    run()
    return run


def repeated(call: Callable[[], object]) -> Work:
    def work(count: int) -> int:
        for _ in range(count):
            call()
        return count

    return work


def row(cells: Iterable[object]) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*cells: str) -> None:
    print()
    row(cells)
    row(["---"] * len(cells))
