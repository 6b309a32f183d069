"""Cores, fresh processes, peak memory and the rate of matrix products, on Linux."""

import os
import time
import timeit
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing import get_context
from operator import matmul
from pathlib import Path
from typing import Any

import torch
from threadpoolctl import threadpool_limits

CORES = os.sched_getaffinity(0)


def prepare() -> None:
    """One thread and no warnings, here and in every process started from here."""
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", PYTHONWARNINGS="ignore")
    torch.set_num_threads(1)
    threadpool_limits(1)
    warnings.simplefilter("ignore")


@contextmanager
def pinned(cores: set[int]) -> Iterator[None]:
    """Holds every thread, and any new process, to these cores. JAX has no thread setting."""

    def move(to: set[int]) -> None:
        for thread in os.listdir("/proc/self/task"):
            with suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), to)

    before = os.sched_getaffinity(0)
    move(cores)
    try:
        yield
    finally:
        move(before)


def in_fresh_process(function: Callable[..., Any], *arguments: Any) -> dict[str, Any]:
    """A call's "value", and its process's "seconds" and "peak_mb", imports included."""
    start = time.perf_counter()
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        value, peak = pool.submit(_with_peak, function, *arguments).result()
    return {"value": value, "seconds": time.perf_counter() - start, "peak_mb": peak}


def _with_peak(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    value = function(*arguments)
    # Unlike `ru_maxrss`, this owes nothing to the parent's size.
    kilobytes = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
    return value, int(kilobytes) * 1024 / 1e6


def matmul_rate(size: int = 1024) -> float:
    """Float32 operations per second in a large product: the best of MKL, NumPy and oneDNN."""
    matrix = torch.rand(size, size)
    products = [partial(matmul, x, x) for x in (matrix, matrix.numpy())]
    products.append(partial(torch.ops.aten.mkldnn_linear, *[matrix.to_mkldnn()] * 2))
    tries = (timeit.repeat(product, number=1, repeat=5) for product in products)
    return 2 * size**3 / min(map(min, tries))
