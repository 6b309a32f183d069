"""Linear and tabular policies."""

import math
from functools import reduce
from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import (
    BaseFeaturesExtractor,
    CombinedExtractor,
    FlattenExtractor,
)
from stable_baselines3.common.type_aliases import Schedule
from torch import Tensor, nn


class LinearPolicy(ActorCriticPolicy):
    """The distribution's parameters and the value are affine in the flattened observation."""

    def __init__(self, observation_space: spaces.Space, *args: Any, **kwargs: Any) -> None:
        is_dict = isinstance(observation_space, spaces.Dict)
        extractor = CombinedExtractor if is_dict else FlattenExtractor
        defaults: dict[str, Any] = {"net_arch": [], "features_extractor_class": extractor}
        super().__init__(observation_space, *args, **defaults | kwargs)


class StateIndicator(BaseFeaturesExtractor):
    """One feature for each combination of a discrete observation's values."""

    row_wise = True
    MAX_STATES = 100_000

    def __init__(self, observation_space: spaces.Space) -> None:
        is_dict = isinstance(observation_space, spaces.Dict)
        space: Any = observation_space
        parts: list[Any] = list(space.values()) if is_dict else [space]
        if not all(isinstance(part, spaces.Discrete | spaces.MultiDiscrete) for part in parts):
            raise ValueError(f"A table needs discrete observations, not {observation_space}.")
        sizes = [int(n) for p in parts for n in (p.nvec if hasattr(p, "nvec") else [p.n])]
        if (states := math.prod(sizes)) > self.MAX_STATES:
            raise ValueError(f"A table holds up to {self.MAX_STATES:,} states, not {states:,}.")
        super().__init__(observation_space, states)
        self._sizes, self._keys = sizes, list(space.keys()) if is_dict else []

    def forward(self, one_hots: Any) -> Tensor:
        parts = [one_hots[key] for key in self._keys] or [one_hots]
        factors = torch.cat([part.flatten(1) for part in parts], 1).split(self._sizes, 1)
        return reduce(lambda a, b: (a[:, :, None] * b[:, None]).flatten(1), factors)


class TabularPolicy(ActorCriticPolicy):
    """Each state has its own parameters and value, which start at 0."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        defaults: dict[str, Any] = {"net_arch": [], "features_extractor_class": StateIndicator}
        super().__init__(*args, **defaults | kwargs)

    def _build(self, lr_schedule: Schedule) -> None:
        super()._build(lr_schedule)
        for table in (self.action_net, self.value_net):
            table.register_parameter("bias", None)
            nn.init.zeros_(table.weight)  # type: ignore[arg-type]
        renew_optimizer(self, lr_schedule)


def renew_optimizer(policy: ActorCriticPolicy, lr_schedule: Schedule) -> None:
    """Give a policy a new optimiser, over the parameters that it has now."""
    options = {"lr": lr_schedule(1), **policy.optimizer_kwargs}
    policy.optimizer = policy.optimizer_class(policy.parameters(), **options)
