"""Runs a recurrent layer over rows that form sequences of unequal lengths."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

# `[time, sequences, features]` and the first states, to the outputs of every step.
Recurrence = Callable[[Tensor, tuple[Tensor, ...]], Tensor]

_CALL_COST = 128  # one more call of the layer takes about as long as this many rows of padding


class Sequences:
    """Which rows of a batch follow which. The rows may be in any order.

    Args:
        step_index: Each row's step number. A row follows the row whose number is lower by 1.
        is_init: Marks the rows that start an episode, which follow no other row.
    """

    def __init__(self, step_index: Tensor, is_init: Tensor) -> None:
        index, starts = step_index.numpy(force=True), is_init.numpy(force=True) != 0
        order = index.argsort(kind="stable")
        follows = (np.diff(index[order]) == 1) & ~starts[order][1:]
        bounds = np.flatnonzero(np.concatenate([[True], ~follows, [True]]))
        begins, lengths = bounds[:-1], np.diff(bounds)

        self._batches: list[Tensor] = []  # the row at each time of each sequence
        places, size = np.empty_like(order), 0  # where each row's output will be
        for group in _similar(lengths):
            times = np.arange(lengths[group[0]])[:, None]
            real = times < lengths[group]
            rows = order[begins[group] + times * real]
            places[rows[real]] = size + np.flatnonzero(real)
            size += rows.size
            self._batches.append(torch.as_tensor(rows, device=step_index.device))
        self._places = torch.as_tensor(places, device=step_index.device)

    def run(self, layer: Recurrence, inputs: Tensor, states: Sequence[Tensor]) -> Tensor:
        """The output for each row. Sequences are padded at their ends for the layer only.

        `states` are `[layers, rows, size]`. A sequence starts from those of its first row.
        """
        outputs = [
            layer(
                inputs.index_select(0, rows.flatten()).unflatten(0, rows.shape),
                tuple(state.index_select(1, rows[0]) for state in states),
            ).flatten(0, 1)
            for rows in self._batches
        ]
        return torch.cat(outputs).index_select(0, self._places)


def _similar(lengths: np.ndarray) -> Iterator[np.ndarray]:
    """Groups of sequences, longest first, whose padding is in proportion to their real rows."""
    rest = np.argsort(-lengths, kind="stable")
    while len(rest):
        real = lengths[rest].cumsum()
        padding = lengths[rest[0]] * np.arange(1, len(rest) + 1) - real
        count = np.count_nonzero(np.logical_and.accumulate(padding <= real // 2 + _CALL_COST))
        yield rest[:count]
        rest = rest[count:]
