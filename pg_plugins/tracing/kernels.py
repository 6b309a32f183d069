"""NumPy calls in the shape that a replay needs: arguments first, the output array last."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from pg_plugins.functional.errors import NotFinite
from pg_plugins.tracing.errors import FailedCheck


def maximum(x: ndarray, y: ndarray, out: ndarray) -> None:
    np.maximum(x, y, out=out)


def minimum(x: ndarray, y: ndarray, out: ndarray) -> None:
    np.minimum(x, y, out=out)


def relu(x: ndarray, out: ndarray) -> None:
    out.fill(0)
    np.maximum(x, out, out=out)


def negative_part(x: ndarray, out: ndarray) -> None:
    out.fill(0)
    np.fmin(x, out, out=out)  # NaN is not negative


def where(condition: ndarray, x: ndarray, y: ndarray, out: ndarray) -> None:
    out[...] = np.where(condition, x, y)


def total(x: ndarray, axes: tuple[int, ...], out: ndarray) -> None:
    np.add.reduce(x, axes, out=out, keepdims=True)


def long_total(x: Tensor, axes: tuple[int, ...], out: Tensor) -> None:
    torch.sum(x, axes, keepdim=True, dtype=out.dtype, out=out)


def peak(x: ndarray, axes: tuple[int, ...], out: ndarray) -> None:
    np.maximum.reduce(x, axes, out=out, keepdims=True)


def best(scores: ndarray, axis: int, out: ndarray) -> None:
    """The argmax of logits. Like a torch distribution, it refuses a row that has no finite peak."""
    flat = scores.ravel()
    total = sum(flat.tolist()) if len(flat) <= 8 else flat.dot(flat)  # whichever is quicker
    if not math.isfinite(total) and not np.isfinite(scores.max(axis)).all():
        raise NotFinite("The logits of a categorical distribution are NaN or infinite.")
    scores.argmax(axis, out)


def expect(outcome: ndarray, expected: bool) -> None:
    if outcome != expected:
        raise FailedCheck("a check of its data came out differently")


def count(out: ndarray) -> None:
    out[...] = np.arange(len(out))


def positions(rows: ndarray, columns: ndarray, shape: tuple[int, int], out: ndarray) -> None:
    try:
        out[...] = np.ravel_multi_index((rows, columns), shape)
    except ValueError:
        raise IndexError(f"An index of {columns} is outside 0 to {shape[1] - 1}.") from None


def take(x: ndarray, positions: ndarray, out: ndarray) -> None:
    x.take(positions, None, out, "clip")


def place(positions: ndarray, values: ndarray, out: ndarray) -> None:
    out.fill(0)
    out[positions] = values


def fill(method: Callable[..., Any], args: tuple[Any, ...], out: Tensor) -> None:
    method(out, *args)
