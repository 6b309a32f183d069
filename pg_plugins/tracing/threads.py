"""Keeps small computations on one thread, where a pool would cost more than it saves.

Large ones get torch's pool but not that of NumPy's BLAS. The idle threads of each pool keep a core
busy, so using both in turn can be ten times as slow.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache

import torch
from threadpoolctl import LibController, ThreadpoolController

# Multiply-adds in one pass. Below this range no library starts threads; above it, they pay.
_CONTENDED = range(200_000, 50_000_000)
_UNLIMITED = nullcontext()


@cache
def _blas_libraries() -> list[LibController]:
    return ThreadpoolController().select(user_api="blas").lib_controllers


@contextmanager
def one_thread(*, torch_too: bool = True) -> Iterator[None]:
    """Run NumPy's BLAS, and torch too, on one thread. Then restore the user's settings."""
    pools = [(torch.set_num_threads, torch.get_num_threads())] if torch_too else []
    pools += [(blas.set_num_threads, blas.num_threads) for blas in _blas_libraries()]
    pools = [(resize, size) for resize, size in pools if size > 1]
    for resize, _ in pools:
        resize(1)
    try:
        yield
    finally:
        for resize, size in pools:
            resize(size)


def threads_for(work: int, enabled: bool = True) -> AbstractContextManager[None]:
    """A block with as many threads as suit a pass of `work` multiply-adds."""
    if work < _CONTENDED.start or not enabled:
        return _UNLIMITED
    return one_thread(torch_too=work in _CONTENDED)
