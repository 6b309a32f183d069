"""A critic that is linear in fixed features."""

from collections.abc import Callable

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from tensordict.utils import NestedKey, unravel_key_list
from torch import Tensor, nn


class LinearValue(TensorDictModuleBase):
    """``V(s) = weight' phi(s)``, starting at 0. With one-hot features, it is a table.

    Args:
        n_features: The size of ``phi(s)``.
        features: ``phi``, from observations to ``[*batch, n_features]``. It is never trained. By
            default, the observation is the features.
    """

    def __init__(
        self,
        n_features: int,
        features: Callable[[Tensor], Tensor] | None = None,
        *,
        in_key: NestedKey = "observation",
        out_key: NestedKey = "state_value",
    ) -> None:
        super().__init__()
        self.in_keys, self.out_keys = unravel_key_list([in_key]), unravel_key_list([out_key])
        self.weight = nn.Parameter(torch.zeros(n_features))
        self._features = nn.Identity() if features is None else features

    def features(self, tensordict: TensorDictBase) -> Tensor:
        features = self._features(tensordict[self.in_keys[0]]).detach()
        expected = [*tensordict.batch_size, len(self.weight)]
        if list(features.shape) != expected:
            raise ValueError(f"Expected features of shape {expected}, got {list(features.shape)}.")
        return features.to(self.weight.dtype)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        return tensordict.set(self.out_keys[0], self.features(tensordict) @ self.weight[:, None])
