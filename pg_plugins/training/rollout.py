"""The experience that one update learns from."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from pg_plugins.functional.transfers import on_host
from pg_plugins.optim.batches import Arrays, as_arrays

MASK = ("collector", "mask")
STEP_INDEX = "step_index"  # tells a recurrent policy which rows follow each other


@dataclass(eq=False)
class Rollout:
    """Some steps of some envs.

    Attributes:
        entries: Arrays, or tensors on an accelerator, of shape ``[steps, envs, ...]``. An entry
            that you add reaches the loss in each minibatch, under the same key.
        mask: Which of the ``[steps, envs]`` count, or ``None`` if all do.
    """

    entries: Arrays = field(default_factory=dict)
    mask: np.ndarray | None = None
    # Whether only library code will see the rows, so that their order and grouping cannot show.
    is_private = True
    batch_dims = 1  # of each of `own_minibatches`

    @staticmethod
    def of(data: Rollout | TensorDictBase) -> Rollout:
        """A rollout as it is, or the steps of a tensordict of any shape as those of one env."""
        if isinstance(data, Rollout):
            return data
        entries = as_arrays(data.reshape(-1, 1))
        mask = entries.pop(MASK, None)
        return Rollout(entries, None if mask is None else on_host(mask).reshape(-1, 1))

    @property
    def size(self) -> int:
        """The number of rows: one for each step of each env."""
        return math.prod(next(iter(self.entries.values())).shape[:2])

    def steps(self) -> Arrays:
        """Everything that a loss may read, by step and env."""
        return self.entries

    def rows(self) -> Arrays:
        """Everything that a loss may read, with the steps and the envs along one axis."""
        steps = self.steps()
        shape = tuple(next(iter(steps.values())).shape[:2])
        for key, entry in self.entries.items():
            if (found := tuple(entry.shape))[:2] != shape:
                raise ValueError(f"{key!r} has shape {found}, but [steps, envs] is {shape}.")
            if torch.is_tensor(entry) and entry.is_cpu:
                steps[key] = on_host(entry)
        return {key: flat(entry) for key, entry in steps.items()}

    def masked_rows(self) -> Arrays:
        """:meth:`rows`, with the mask if there is one."""
        return self.rows() if self.mask is None else self.rows() | {MASK: self.mask.ravel()}

    def counted(self, rows: np.ndarray) -> np.ndarray:
        """Those of these rows' indices that the mask lets count."""
        return rows if self.mask is None else rows[self.mask.ravel()[rows]]

    def shuffled_rows(self) -> np.ndarray:
        """The indices of all rows, in a random order for one epoch."""
        return torch.randperm(self.size, device="cpu").numpy()

    def own_minibatches(self, batch_size: int | None) -> Iterator[Arrays] | None:
        """An epoch's minibatches, if a subclass must draw them in a way of its own."""
        return None


def flat(array: Any) -> Any:
    """An array or a tensor of shape `[steps, envs, ...]`, with those two axes as one."""
    return array.reshape(-1, *array.shape[2:])
