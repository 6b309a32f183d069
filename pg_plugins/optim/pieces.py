"""A batch too large to copy or convert at once, as pieces whose losses add up to its own."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch

from pg_plugins.objectives import PolicyLoss
from pg_plugins.optim.batches import Arrays, as_batch

Shares = Iterable[tuple[float, Arrays]]  # Batches, each with its weight in a mean over them all.


class Pieces:
    """The `rows` of `data`, `size` at a time. The last piece is filled up with masked repeats.

    Once its advantages are scaled, `loss` must be a mean of terms that depend on one row each.
    """

    def __init__(self, loss: PolicyLoss, data: Arrays, rows: np.ndarray, size: int) -> None:
        self._keys, self._data, self._rows, self._size = loss.tensor_keys, data, rows, size
        read = [key for key in (self._keys.advantage, self._keys.weight) if key in data]
        numbers = as_batch(read, 1, [torch.from_numpy(data[key][rows]) for key in read])
        self._advantage = loss.scaled_advantage(numbers).numpy()

    def __iter__(self) -> Iterator[tuple[float, Arrays]]:
        count = len(self._rows)
        for start in range(0, count, self._size):
            places = np.arange(start, start + self._size)
            real, places = places < count, places % count
            piece = {key: array[self._rows[places]] for key, array in self._data.items()}
            piece |= {self._keys.mask: real, self._keys.scaled_advantage: self._advantage[places]}
            yield int(real.sum()) / count, piece
