"""Running normalisation of observations, inside the policy."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import Tensor, nn

from pg_plugins.functional.transfers import has_float64, on_host
from pg_plugins.ranks import ALONE, Moments, Ranks

CLIP = 10.0
EPSILON = 1e-8


class Standardizer(nn.Module):
    """``clip((x - mean) / std, -10, 10)``, with the statistics of all that `update` has seen."""

    row_wise = True
    mean: Tensor
    var: Tensor
    count: Tensor
    shift: Tensor
    scale: Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        # The first rollout replaces these. They count for nothing beside data of any scale.
        for name, value in {"mean": np.zeros(shape), "var": np.ones(shape), "count": 0.0}.items():
            self.register_buffer(name, torch.tensor(value, dtype=torch.float64, device="cpu"))
        self.register_buffer("shift", torch.zeros(shape))
        self.register_buffer("scale", torch.ones(shape))

    def forward(self, x: Tensor) -> Tensor:
        return ((x - self.shift) * self.scale).clamp(-CLIP, CLIP)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Only what `forward` reads moves to a device, which may have no double precision."""
        self.shift, self.scale = fn(self.shift), fn(self.scale)
        return self

    def update(self, rows: np.ndarray | Tensor, ranks: Ranks = ALONE) -> None:
        if isinstance(rows, Tensor) and len(rows):
            precise = rows.to(torch.float64 if has_float64(rows.device) else torch.float32)
            var, mean = on_host(torch.var_mean(precise, 0, correction=0))
            own = Moments(mean, var, len(rows))
        else:
            own = Moments.of(on_host(rows))
        if not (seen := ranks.pooled(own)).n:  # Every env spent the rollout on its reset.
            return
        moments = RunningMeanStd()
        moments.mean, moments.var = self.mean.numpy(force=True), self.var.numpy(force=True)
        moments.count = self.count.item()
        moments.update_from_moments(*seen)
        new = vars(moments) | {"shift": moments.mean, "scale": (moments.var + EPSILON) ** -0.5}
        for name, buffer in self.named_buffers():
            buffer.copy_(torch.as_tensor(new[name], dtype=buffer.dtype, device="cpu"))


class ObservationNormalizer(nn.Module):
    """Standardises every Box of an observation that is not an image."""

    row_wise = True

    def __init__(self, space: spaces.Space) -> None:
        super().__init__()
        parts: dict[Any, Any] = space.spaces if isinstance(space, spaces.Dict) else {None: space}
        self._keys = [
            key
            for key, part in parts.items()
            if isinstance(part, spaces.Box) and not is_image_space(part)
        ]
        self.parts = nn.Sequential(*(Standardizer(parts[key].shape) for key in self._keys))

    def forward(self, observation: Any) -> Any:
        for key, part in zip(self._keys, self.parts, strict=True):
            if key is None:
                return part(observation)
            if key in observation:  # An actor may be given only the keys that it reads.
                observation = observation | {key: part(observation[key])}
        return observation

    def update(
        self, observations: dict[Any, np.ndarray], mask: np.ndarray | None, ranks: Ranks = ALONE
    ) -> None:
        """`observations` has rows under the keys that a rollout gives them. `mask` picks some."""
        for key, part in zip(self._keys, self.parts, strict=True):
            rows = observations["observation" if key is None else ("observation", key)]
            part.update(rows if mask is None else rows[mask.ravel()], ranks)  # type: ignore[operator]


class Normalized(BaseFeaturesExtractor):
    """An extractor that sees normalised observations."""

    row_wise = True

    def __init__(self, normalizer: ObservationNormalizer, extractor: BaseFeaturesExtractor) -> None:
        super().__init__(extractor._observation_space, extractor.features_dim)
        self.normalizer, self.extractor = normalizer, extractor

    def forward(self, observation: Any) -> Tensor:
        return self.extractor(self.normalizer(observation))
