"""Dict and Tuple actions, as the flat vectors that a policy and a buffer hold."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from pg_plugins.sb3.envs.structure import choice_counts, leaves

_KINDS = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def flat_space(space: spaces.Space) -> spaces.Box:
    """The parts end to end: a Box's numbers, and each choice as its index from 0."""
    bounds: list[tuple[Any, Any]] = []
    for path, leaf in leaves(space):
        if not isinstance(leaf, _KINDS):
            raise ValueError(
                f"The action's part {'/'.join(map(str, path))!r} is {leaf}. A part must be a Box, "
                "Discrete, MultiDiscrete or MultiBinary."
            )
        if isinstance(leaf, spaces.Box):
            bounds += zip(leaf.low.flat, leaf.high.flat, strict=True)
        else:
            bounds += [(0, count - 1) for count in choice_counts(leaf)]
    if not bounds:
        raise ValueError(f"The action space {space} has no parts.")
    return spaces.Box(*finite_bounds(np.array(bounds, np.float64)).astype(np.float32).T)


def finite_bounds(bounds: np.ndarray) -> np.ndarray:
    """SB3 insists on finite action bounds. Clipping to these changes no float32 action."""
    largest = np.finfo(np.float32).max
    return bounds.clip(-largest, largest)


def unflatten(space: spaces.Space, actions: np.ndarray) -> Any:
    """The action of `space` for a vector, or a list of them for a batch, as a VecEnv takes."""
    rows = actions.reshape(-1, actions.shape[-1])
    batch = _each_env(space, action_parts(space, rows), len(rows))
    return batch if actions.ndim > 1 else batch[0]


def action_parts(space: spaces.Space, rows: np.ndarray) -> Iterator[np.ndarray]:
    """From a batch of vectors, a batch for each of the space's `leaves`."""
    end = 0
    for _, leaf in leaves(space):
        start, end = end, end + math.prod(leaf.shape)
        values = rows[:, start:end].reshape((rows.shape[0], *leaf.shape))
        if isinstance(leaf, spaces.Box):  # Its own dtype may hold its bounds more exactly.
            values = values if leaf.low.dtype.kind == "f" else values.round()
            values = np.minimum(np.maximum(values, leaf.low), leaf.high)
        values = values.astype(leaf.dtype)
        yield values + leaf.start if hasattr(leaf, "start") else values


def _each_env(space: Any, batches: Iterator[np.ndarray], count: int) -> list[Any]:
    if isinstance(space, spaces.Dict):
        parts = {key: _each_env(part, batches, count) for key, part in space.items()}
        return [{key: part[env] for key, part in parts.items()} for env in range(count)]
    if isinstance(space, spaces.Tuple):
        items = [_each_env(part, batches, count) for part in space.spaces]
        return [tuple(item[env] for item in items) for env in range(count)]
    values = next(batches)
    if hasattr(space, "start"):
        return list(values)
    return [values[env, ...] for env in range(count)]  # A Box of shape () takes an array too.
