"""Splits a batch to save memory, and pads one so that a few traces serve all sizes.

Images are stored as bytes and take four times the memory as floats. So a large batch of them goes
through the networks a piece at a time.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pg_plugins.functional.transfers import take_rows
from pg_plugins.optim.batches import Arrays, as_tensordict
from pg_plugins.training.rollout import MASK

WHOLE_BYTES = 2**23  # 256 stacks of four 84 x 84 frames fit.
PIECE_BYTES = 2**21
PIECE_ROWS = 1024  # for a pass over a whole rollout that has few images or none


def piece_size(arrays: Iterable[Any], count: int) -> int | None:
    """How many of `count` rows to take at a time, or None if they can all go at once."""
    row = sum(array[0].nbytes for array in arrays if _holds_images(array))
    return max(PIECE_BYTES // row, 1) if row * count > WHOLE_BYTES else None


def in_pieces(call: Callable[..., Sequence[Any]], arrays: Sequence[Any], size: int) -> list[Any]:
    """The outputs of `call(*arrays)`, from calls on `size` rows at a time."""
    starts = range(0, len(arrays[0]), size)
    pieces = [call(*(array[start : start + size] for array in arrays)) for start in starts]
    join: Any = torch.cat if isinstance(pieces[0][0], Tensor) else np.concatenate
    return [join(outputs) for outputs in zip(*pieces, strict=True)]


@torch.no_grad()
def for_each_row(
    function: Callable[[Any], Tensor], rows: Arrays, size: int, device: torch.device
) -> Any:
    """A function of tensordicts, over `size` rows at a time. It may write to what it is given."""

    def call(*piece: Any) -> list[Tensor]:
        return [function(as_tensordict(rows, piece).to(device).clone())]

    (result,) = in_pieces(call, list(rows.values()), size)
    return result.numpy() if result.is_cpu else result


class SplitBatch:
    """The `rows` of `data` as pieces of equal `size`, whose weighted losses add up to the whole's.

    Once its advantages are scaled, `loss` must be a mean of terms that depend on one row each.
    """

    def __init__(self, loss: Any, data: Arrays, rows: np.ndarray, size: int) -> None:
        self._keys, self._data, self._rows, self._size = loss.tensor_keys, data, rows, size
        keys = self._keys.advantage, self._keys.weight, self._keys.scaled_advantage
        read = [key for key in keys if key in data]
        numbers = as_tensordict(read, [data[key][rows] for key in read])
        self._advantage = loss.scaled_advantage(numbers).numpy()

    def __iter__(self) -> Iterator[tuple[float, Arrays]]:
        for start in range(0, len(self._rows), self._size):
            span = slice(start, start + self._size)
            piece = padded(self._data, self._rows[span], self._size)
            piece[self._keys.scaled_advantage] = np.resize(self._advantage[span], self._size)
            yield len(self._rows[span]) / len(self._rows), piece


def padded(data: Arrays, rows: np.ndarray, size: int | None = None) -> Arrays:
    """The `rows` of `data`, then masked repeats of them up to `size` or the next power of two."""
    size = size or 1 << (len(rows) - 1).bit_length()
    batch = take(data, np.resize(rows, size))
    batch.setdefault(MASK, np.ones(size, dtype=bool))[len(rows) :] = False
    return batch


def take(data: Arrays, rows: np.ndarray) -> Arrays:
    return dict(zip(data, take_rows(data.values(), rows), strict=True))


def end_to_end(batches: Sequence[Arrays]) -> tuple[Arrays, list[np.ndarray]]:
    """The batches as one, and the rows that each has in it."""
    ends = np.cumsum([len(next(iter(batch.values()))) for batch in batches])
    data = {key: np.concatenate([batch[key] for batch in batches]) for key in batches[0]}
    return data, np.split(np.arange(ends[-1]), ends[:-1])


def _holds_images(rows: Any) -> bool:
    return rows.ndim > 3 or (rows.ndim == 3 and rows.dtype == np.uint8)
