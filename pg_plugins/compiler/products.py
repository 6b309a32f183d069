"""Chooses how to multiply matrices, given their sizes and how they lie in memory."""

import math

from torch import Tensor

from pg_plugins.compiler.builder import SHORT, Builder

LARGEST = 2**25  # multiply-adds. Beyond this, torch's threads and use of the cache are better.
_MOVE = 16  # Transposing an element takes as long as this many multiply-adds.
_PIECE = 128  # So many rows of each factor stay in the nearest cache.


def product(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    """`x @ y`, for two stacks of matrices."""
    if x.shape[2] == 1:
        return b.map("mul", x, y)
    # The next step may have to move each element of a transposed result, unless that is narrow.
    turning = 0 if y.shape[2] < SHORT else _MOVE * x.shape[1] * y.shape[2]
    if _cost(y.mT, x.mT) + turning < _cost(x, y):
        return product(b, y.mT, x.mT).mT
    (matrices, rows, inner), columns = x.shape, y.shape[2]
    if not x.is_floating_point() or (rows < SHORT and not _is_dense(y)):
        return b.reduce("add", [2], x.unsqueeze(3), y.unsqueeze(1)).squeeze(2)
    y = y if _is_dense(y) else b.copy(y)
    if matrices == 1 and inner >= 4 * _PIECE and inner % _PIECE == 0 and x.stride(2) > 1:
        pieces = x[0].unflatten(1, (-1, _PIECE)).transpose(0, 1), y[0].unflatten(0, (-1, _PIECE))
        return b.reduce("add", [0], product(b, *pieces))
    return b.add("product", None, (x, y), (matrices, rows, columns), x.dtype)


def _is_dense(y: Tensor) -> bool:
    """Whether the kernel can load a vector from each row."""
    return y.stride(2) == 1 and y.shape[2] > 1


def _cost(x: Tensor, y: Tensor) -> float:
    """Roughly the time of `x @ y`, in multiply-adds."""
    (rows, inner), columns = x.shape[1:], y.shape[2]
    padded = 16 * math.ceil(columns / 16)
    if not _is_dense(y) and rows < SHORT:
        return 3 * rows * inner * columns
    copied = 0 if _is_dense(y) else inner * columns
    return rows * inner * padded + _MOVE * copied
