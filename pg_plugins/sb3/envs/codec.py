"""Translation between an env's own spaces and the plain ones that SB3's policies take."""

from collections.abc import Collection
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space, is_image_space_channels_first

from pg_plugins.sb3.envs.mixed_actions import finite_bounds, flat_space, unflatten
from pg_plugins.sb3.envs.structure import children, is_composite, is_nested, leaves


class SpaceCodec:
    """Encodes observations for the policy and decodes its actions, singly or in batches.

    Tuples and nested Dicts become one flat Dict, with keys such as ``"0"`` or ``"arm/angle"``.
    Discrete values count from 0 along one axis, and images have their channels first. A Dict or
    Tuple action is one flat Box.
    """

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        self.env_observation_space = observation_space
        self.action_space = _plain_action_space(action_space)
        same = self.action_space is action_space or isinstance(action_space, spaces.Box)
        self._env_actions: Any = None if same else action_space
        paths = [path for path, _ in leaves(observation_space)]
        parts = {"/".join(map(str, path)): _Part(observation_space, path) for path in paths}
        if len(parts) < len(paths):
            raise ValueError(f"Two keys of {observation_space} are the same once joined with '/'")
        self._parts = parts
        self._whole = None if children(observation_space) else parts[""]
        plain = [(key, part.plain) for key, part in parts.items()]
        self.observation_space = self._whole.plain if self._whole else spaces.Dict(plain)

    def encode(self, observation: Any, keys: Collection[str] | None = None) -> Any:
        """Return the env's observation, or only its plain ``keys``, as the policy takes it."""
        try:
            if self._whole:
                return self._whole.encode(observation)
            return {key: self._parts[key].encode(observation) for key in keys or self._parts}
        except (LookupError, TypeError, ValueError) as error:
            raise ValueError(
                f"Expected an observation of {self.env_observation_space}, or a batch with the "
                f"same structure and a leading axis in every array ({error!r})"
            ) from error

    def decode(self, action: np.ndarray) -> Any:
        """Return the policy's action as the env takes it."""
        if (own := self._env_actions) is None:
            return action
        if is_composite(own):
            return unflatten(own, action)
        action = _reshape(action, self.action_space.shape, own.shape)
        return _as_array(action + getattr(own, "start", 0)).astype(own.dtype, copy=False)


class _Part:
    """Encodes the array at ``path`` in an observation. It inspects the spaces only once."""

    def __init__(self, space: Any, path: tuple[Any, ...]) -> None:
        self._route = []
        for key in path:
            self._route.append((key, len(space) if isinstance(space, spaces.Tuple) else None))
            space = space[key]
        self._own = space
        self.plain: Any = _plain_observation_space(space)
        self._is_image = _has_channels_last(space)
        self._start = space.start.reshape(self.plain.shape) if hasattr(space, "start") else None

    def encode(self, value: Any) -> Any:
        for key, length in self._route:
            if length is not None and len(value) != length:
                raise ValueError(f"got {len(value)} parts in place of {length}")
            value = value[key]
        if self.plain is self._own:
            return value
        if self._is_image:
            return np.moveaxis(value, -1, -3)
        value = _reshape(_as_array(value), self._own.shape, self.plain.shape)
        return value if self._start is None else value - self._start


def sb3_takes_observations(space: spaces.Space) -> bool:
    """Whether SB3 reads observations of this space rightly as they are."""
    if isinstance(space, spaces.Tuple) or is_nested(space):
        return False
    return all(
        _has_channels_last(leaf) or _plain_observation_space(leaf) is leaf
        for _, leaf in leaves(space)
    )


def sb3_takes_actions(space: spaces.Space) -> bool:
    """Whether SB3 produces right actions of this space."""
    return _plain_action_space(space) is space


def _has_channels_last(space: Any) -> bool:
    return is_image_space(space) and not is_image_space_channels_first(space)


def _plain_observation_space(space: Any) -> spaces.Space:
    if _has_channels_last(space):
        return spaces.Box(0, 255, (space.shape[2], *space.shape[:2]), np.uint8)
    if isinstance(space, spaces.Box) and space.shape == ():
        return spaces.Box(space.low[None], space.high[None], dtype=space.low.dtype.type)
    return _counted_from_zero(space)


def _plain_action_space(space: spaces.Space) -> spaces.Space:
    if is_composite(space):
        return flat_space(space)
    if isinstance(space, spaces.Box) and not np.isfinite(np.array([space.low, space.high])).all():
        low, high = finite_bounds(np.array([space.low, space.high]))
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


def _as_array(value: Any) -> Any:
    """`np.asarray`, except for what already acts as an array, as the inputs of an export do."""
    return value if hasattr(value, "__array_function__") else np.asarray(value)


def _reshape(value: np.ndarray, old: Any, new: Any) -> np.ndarray:
    """Replace the trailing axes ``old`` with ``new``, keeping a batch axis if there is one."""
    batch = value.shape[: value.ndim - len(old)]
    if value.shape != batch + old:
        raise ValueError(f"got shape {value.shape} in place of {old}")
    return value.reshape(batch + new)
