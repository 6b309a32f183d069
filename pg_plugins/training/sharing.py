"""Treats the rows of all ranks as one batch, where a row's result depends on the others."""

from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
from torch import Tensor

from pg_plugins.functional.transfers import on_device, on_host
from pg_plugins.objectives import PolicyLoss
from pg_plugins.optim.averaging import Share
from pg_plugins.optim.batches import Arrays
from pg_plugins.ranks import Moments, Ranks
from pg_plugins.training.batching import padded
from pg_plugins.training.rollout import MASK

_NO_ROWS = Moments(0.0, 0.0, 0)


def shared(
    ranks: Ranks, loss: Any, data: Arrays, batches: Sequence[np.ndarray]
) -> tuple[list[Share], Arrays]:
    """Joins each of these batches of rows to the batch that every other rank has in that place.

    Returns this rank's share of each joint batch, which is 0 once it has run out of batches. If the
    loss standardises advantages, the data that is returned has that done for the joint batches.
    """
    scales = isinstance(loss, PolicyLoss) and loss.normalize_advantage
    if scales:
        keys = loss.tensor_keys
        given = on_host(data[keys.advantage])
        advantage = given.reshape(len(given), -1).copy()  # It has a column for each agent.
        width = advantage.shape[1] if loss.normalize_advantage_exclude_dims else 1
        own = [Moments.of(advantage[rows].reshape(-1, width)) for rows in batches]
    else:
        own = [Moments(0.0, 0.0, len(rows)) for rows in batches]
    joint = list(map(Moments.pooled, zip_longest(*ranks.gather(own), fillvalue=_NO_ROWS)))

    adds_up = getattr(loss, "reduction", None) == "sum"
    pairs = zip_longest(own, joint, fillvalue=_NO_ROWS)
    shares = [Share(ranks, part.n and (1.0 if adds_up else part.n / x.n)) for part, x in pairs]
    if not scales:
        return shares, data
    for rows, (mean, var, n) in zip(batches, joint, strict=False):
        if n > 1:  # As in `standardized`.
            advantage[rows] = (advantage[rows] - mean) / (np.sqrt(var * n / (n - 1)) + 1e-8)
    if keys.weight in data:
        advantage *= on_host(data[keys.weight]).reshape(len(given), -1)
    scaled = _beside(data[keys.advantage], advantage.reshape(given.shape))
    return shares, {keys.scaled_advantage: scaled} | data


def side_by_side(ranks: Ranks, estimate: Callable[[Arrays], list[Any]], steps: Arrays) -> list[Any]:
    """This rank's columns of what `estimate` makes of all ranks' `[steps, envs, ...]` entries."""
    length, envs = steps["reward"].shape
    everyones = ranks.gather({MASK: np.ones((length, envs), dtype=bool)} | on_host(steps))
    longest = max(len(part[MASK]) for part in everyones)
    parts = [padded(part, np.arange(len(part[MASK])), longest) for part in everyones]
    results = estimate({key: np.concatenate([x[key] for x in parts], axis=1) for key in parts[0]})
    first = sum(part[MASK].shape[1] for part in parts[: ranks.rank])
    own = (result[:length, first : first + envs].copy() for result in results)
    return [_beside(steps["state_value"], result) for result in own]


def _beside(entry: Any, array: np.ndarray) -> Any:
    """The array, on the entry's accelerator if it is on one."""
    return on_device(array, entry.device) if isinstance(entry, Tensor) else array
