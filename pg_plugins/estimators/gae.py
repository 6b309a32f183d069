"""Generalized advantage estimation."""

import torch
from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from pg_plugins.estimators.base import Estimator
from pg_plugins.estimators.time_first import TimeFirstView
from pg_plugins.functional.returns import gae
from pg_plugins.functional.surrogates import standardized


class GAE(Estimator):
    """``A_t = sum_l (gamma lambda)^l delta_{t+l}`` (Schulman et al., 2016).

    The value target, ``A_t + V(s_t)``, is the TD(lambda) return. ``lmbda`` is kept as a buffer, and
    ``average_gae`` standardises the advantages. :class:`Estimator` describes the other arguments.
    """

    lmbda: Tensor

    def __init__(
        self,
        *,
        gamma: float | Tensor,
        lmbda: float | Tensor,
        value_network: TensorDictModuleBase | None,
        average_gae: bool = False,
        differentiable: bool = False,
        time_dim: int | None = None,
        device: torch.device | None = None,
    ) -> None:
        # No `**options` here: Python would report a misspelt `lmbda` without naming the typo.
        super().__init__(
            gamma=gamma,
            value_network=value_network,
            differentiable=differentiable,
            time_dim=time_dim,
            device=device,
        )
        self._register_fraction("lmbda", lmbda)
        self.average_gae = average_gae

    def _advantage_and_target(self, rollout: TimeFirstView) -> tuple[Tensor, Tensor]:
        value = rollout.value
        advantage = gae(
            rollout.reward,
            value,
            rollout.next_value,
            rollout.done,
            rollout.terminated,
            rollout.discount(self.gamma),
            self.lmbda,
        )
        target = advantage + value
        if self.average_gae:
            advantage = rollout.zero_padding(standardized(advantage, rollout.mask))
        return advantage, target

    def _target(self, rollout: TimeFirstView) -> Tensor:
        return self._advantage_and_target(rollout)[1]
