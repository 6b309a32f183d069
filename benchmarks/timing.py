"""Interleaved rounds, medians and tables."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping


def rates(runs: Mapping[str, Callable[[], int]], rounds: int) -> dict[str, float]:
    """Each run's median count per second. They take turns, so that they share any slow spell."""
    samples: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            start = time.perf_counter()
            count = run()
            samples[name].append(count / (time.perf_counter() - start))
    return {name: statistics.median(values) for name, values in samples.items()}


def row(cells: Iterable[object]) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*cells: str) -> None:
    print()
    row(cells)
    row(["---"] * len(cells))
