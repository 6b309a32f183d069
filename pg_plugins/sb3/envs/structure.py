"""The parts of a Dict or Tuple space."""

import math
from collections.abc import Iterator
from typing import Any

from gymnasium import spaces

KeyPath = tuple[Any, ...]


def is_composite(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Dict | spaces.Tuple)


def is_nested(space: spaces.Space) -> bool:
    """Whether a Dict or Tuple holds another."""
    return any(children(child) for child in children(space).values())


def children(space: spaces.Space) -> dict[Any, spaces.Space]:
    if isinstance(space, spaces.Tuple):
        return dict(enumerate(space.spaces))
    return space.spaces if isinstance(space, spaces.Dict) else {}


def leaves(space: spaces.Space, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Each space inside `space` that holds no other, in order, with the keys that lead to it."""
    if not is_composite(space):
        yield path, space
    for key, child in children(space).items():
        yield from leaves(child, (*path, key))


def has_box(space: spaces.Space) -> bool:
    """Whether any part is continuous."""
    return any(isinstance(leaf, spaces.Box) for _, leaf in leaves(space))


def choice_counts(space: spaces.Space) -> list[int]:
    """How many options each discrete choice of an action has. A bit has two."""
    counts: list[int] = []
    for _, leaf in leaves(space):
        if isinstance(leaf, spaces.Discrete):
            counts.append(int(leaf.n))
        elif isinstance(leaf, spaces.MultiDiscrete):
            counts += leaf.nvec.ravel().tolist()
        elif isinstance(leaf, spaces.MultiBinary):
            counts += [2] * math.prod(leaf.shape)
    return counts
