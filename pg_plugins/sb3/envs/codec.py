"""Translation between an env's own spaces and the plain ones that SB3's policies take."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space, is_image_space_channels_first

# SB3 insists on finite action bounds. Clipping to these changes no float32 action.
_FLOAT32_MAX = np.finfo(np.float32).max


class SpaceCodec:
    """Encodes observations for the policy and decodes its actions, singly or in batches.

    Tuples and nested Dicts become one flat Dict, with keys such as ``"0"`` or ``"arm/angle"``.
    Discrete values count from 0 along one axis, and images have their channels first.
    """

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        self.env_observation_space = observation_space
        self.env_action_space = action_space
        self.action_space = _plain_action_space(action_space)
        leaves = list(_leaves(observation_space))
        self._parts = {
            "/".join(map(str, path)): (path, leaf, _plain_observation_space(leaf))
            for path, leaf in leaves
        }
        if len(self._parts) < len(leaves):
            raise ValueError(f"Two keys of {observation_space} are the same once joined with '/'")
        plain = {key: space for key, (_, _, space) in self._parts.items()}
        self._composite = bool(_children(observation_space))
        self.observation_space = spaces.Dict(list(plain.items())) if self._composite else plain[""]

    def encode(self, observation: Any) -> Any:
        """Return the env's observation as the policy takes it."""
        try:
            parts = {key: self._encode_part(observation, *at) for key, at in self._parts.items()}
        except (LookupError, TypeError, ValueError) as error:
            raise ValueError(
                f"Expected an observation of {self.env_observation_space}, or a batch with the "
                f"same structure and a leading axis in every array ({error!r})"
            ) from error
        return parts if self._composite else parts[""]

    def decode(self, action: np.ndarray) -> np.ndarray:
        """Return the policy's action as the env takes it."""
        own: Any = self.env_action_space
        if own is self.action_space or isinstance(own, spaces.Box):
            return action
        action = _reshape(action, self.action_space.shape, own.shape)
        return np.asarray(action + getattr(own, "start", 0), dtype=own.dtype)

    def _encode_part(self, value: Any, path: tuple[Any, ...], own: Any, plain: Any) -> Any:
        space: Any = self.env_observation_space
        for key in path:
            if isinstance(space, spaces.Tuple) and len(value) != len(space):
                raise ValueError(f"got {len(value)} parts in place of {len(space)}")
            value, space = value[key], space[key]
        if own is plain:
            return value
        if _has_channels_last(own):
            return np.moveaxis(value, -1, -3)
        value = _reshape(np.asarray(value), own.shape, plain.shape)
        return value if isinstance(own, spaces.Box) else value - own.start.reshape(plain.shape)


def sb3_takes_observations(space: spaces.Space) -> bool:
    """Whether SB3 reads observations of this space rightly as they are."""
    if isinstance(space, spaces.Tuple) or is_nested(space):
        return False
    return all(
        _has_channels_last(leaf) or _plain_observation_space(leaf) is leaf
        for _, leaf in _leaves(space)
    )


def sb3_takes_actions(space: spaces.Space) -> bool:
    """Whether SB3 produces right actions of this space."""
    return _plain_action_space(space) is space


def is_nested(space: spaces.Space) -> bool:
    """Whether a Dict or Tuple holds another."""
    return any(_children(child) for child in _children(space).values())


def _children(space: spaces.Space) -> dict[Any, spaces.Space]:
    if isinstance(space, spaces.Tuple):
        return dict(enumerate(space.spaces))
    return space.spaces if isinstance(space, spaces.Dict) else {}


def _leaves(
    space: spaces.Space, path: tuple[Any, ...] = ()
) -> Iterator[tuple[tuple[Any, ...], spaces.Space]]:
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        yield path, space
    for key, child in _children(space).items():
        yield from _leaves(child, (*path, key))


def _has_channels_last(space: Any) -> bool:
    return is_image_space(space) and not is_image_space_channels_first(space)


def _plain_observation_space(space: Any) -> spaces.Space:
    if _has_channels_last(space):
        return spaces.Box(0, 255, (space.shape[2], *space.shape[:2]), np.uint8)
    if isinstance(space, spaces.Box) and space.shape == ():
        return spaces.Box(space.low[None], space.high[None], dtype=space.low.dtype.type)
    return _counted_from_zero(space)


def _plain_action_space(space: spaces.Space) -> spaces.Space:
    if isinstance(space, spaces.Box) and not np.isfinite([space.low, space.high]).all():
        low, high = np.clip([space.low, space.high], -_FLOAT32_MAX, _FLOAT32_MAX)
        return spaces.Box(low, high, space.shape, space.low.dtype.type)
    if isinstance(space, spaces.MultiBinary) and not isinstance(space.n, int):
        return spaces.MultiBinary(int(np.prod(space.shape)))
    return _counted_from_zero(space)


def _counted_from_zero(space: spaces.Space) -> spaces.Space:
    if isinstance(space, spaces.Discrete) and space.start != 0:
        return spaces.Discrete(int(space.n))
    if isinstance(space, spaces.MultiDiscrete) and (space.nvec.ndim != 1 or space.start.any()):
        return spaces.MultiDiscrete(space.nvec.ravel())
    return space


def _reshape(value: np.ndarray, old: Any, new: Any) -> np.ndarray:
    """Replace the trailing axes ``old`` with ``new``, keeping a batch axis if there is one."""
    batch = value.shape[: value.ndim - len(old)]
    if value.shape != batch + old:
        raise ValueError(f"got shape {value.shape} in place of {old}")
    return value.reshape(batch + new)
