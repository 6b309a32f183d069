"""A view of a tensordict in the layout that `pg_plugins.functional.returns` takes."""

from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.utils import NestedKey, expand_as_right
from torch import Tensor

from pg_plugins.functional.shapes import require_same_shape


class TimeFirstView:
    """Reads a tensordict's entries with time first, shapes checked and padding set to zero.

    If any is ``[*batch, agents, 1]``, those that are ``[*batch, 1]`` are repeated for each agent.
    """

    def __init__(self, data: TensorDictBase, keys: Any, time_dim: int) -> None:
        self.data, self.keys, self.time_dim = data, keys, time_dim
        self._reward = data["next", keys.reward]
        q_key = getattr(keys, "state_action_value", keys.value)
        for key in (keys.value, q_key, ("next", keys.done), ("next", keys.terminated)):
            self._reward = self._for_each_agent(self._reward, data.get(key, self._reward))
        if (mask := data.get(keys.mask, None)) is not None:
            column = mask if mask.shape[-1] == 1 else mask.unsqueeze(-1)
            self._reward = self._for_each_agent(self._reward, column)
        self.mask = None if mask is None else self.time_first(expand_as_right(mask, self._reward))
        self.reward = self.read(("next", keys.reward))
        self._ratio: Tensor | None = None
        self.done = self.terminated = self.read(("next", keys.done))
        if data.get(("next", keys.terminated), None) is not None:
            self.terminated = self.read(("next", keys.terminated))
        if self.mask is not None:
            # Count padding and the step before it as done, so that no sum runs across padding.
            followed = torch.cat([self.mask[1:], self.mask[-1:]])
            self.done = self.done | ~(self.mask & followed)

    @property
    def value(self) -> Tensor:
        return self.read(self.keys.value)

    @property
    def next_value(self) -> Tensor:
        return self.read(("next", self.keys.value))

    def reweight(self, ratio_key: NestedKey) -> None:
        """Turn each ``y = r + gamma y'`` into ``y = rho (r + gamma y') + (1 - rho) V(s)``.

        That is per-decision importance sampling. The last term has mean 0, and cuts the variance.
        """
        self._ratio = self.read(ratio_key).to(self.reward.dtype)
        self.reward = self._ratio * self.reward + (1 - self._ratio) * self.value

    def discount(self, gamma: Tensor) -> Tensor:
        return gamma if self._ratio is None else gamma * self._ratio

    def read(self, key: NestedKey) -> Tensor:
        """The entry at ``key``, which must have the reward's shape, or be the whole team's."""
        entry = self._for_each_agent(self.data[key], self._reward)
        require_same_shape(**{"reward": self._reward, str(key): entry})
        return self.zero_padding(self.time_first(entry))

    def zero_padding(self, x: Tensor) -> Tensor:
        return x if self.mask is None else torch.where(self.mask, x, torch.zeros_like(x))

    def time_first(self, x: Tensor) -> Tensor:
        return x.movedim(self.time_dim, 0)

    def restore(self, x: Tensor) -> Tensor:
        """Undo :meth:`time_first`."""
        return x.movedim(0, self.time_dim)

    def _for_each_agent(self, x: Tensor, like: Tensor) -> Tensor:
        batch = self.data.shape
        is_shared = x.shape == (*batch, 1) and like.shape[len(batch) + 1 :] == (1,)
        return x.unsqueeze(-2).expand(like.shape) if is_shared else x
