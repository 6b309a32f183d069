"""PPO with a KL penalty in place of clipping."""

from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from tensordict.utils import NestedKey
from torch import Tensor

from pg_plugins.functional.distributions import kl_divergence, parameters
from pg_plugins.functional.surrogates import approximate_kl, ratio_objective
from pg_plugins.objectives.base import PolicyLoss


class PPOPenaltyLoss(PolicyLoss):
    """``-r A + beta KL(pi_old || pi)``, with the exact KL (Schulman et al., 2017).

    Call :meth:`remember` on each rollout before its first update. ``beta`` is ``kl_coeff``;
    :class:`PolicyLoss` describes the other arguments.
    """

    @dataclass
    class _AcceptedKeys(PolicyLoss._AcceptedKeys):
        old_distribution: NestedKey = "old_distribution"

    default_keys = _AcceptedKeys
    policy_in_keys = ("sample_log_prob", "old_distribution")
    policy_out_keys = ("loss_objective", "loss_kl", "kl", "kl_approx")
    kl_coeff: Tensor

    def __init__(
        self,
        actor_network: TensorDictModuleBase,
        critic_network: TensorDictModuleBase | None = None,
        *,
        kl_coeff: float = 1.0,
        **options: Any,
    ) -> None:
        super().__init__(actor_network, critic_network, **options)
        self.register_coefficient("kl_coeff", kl_coeff)

    @torch.no_grad()
    def remember(self, batch: TensorDictBase) -> TensorDictBase:
        """Write the present policy into ``batch`` as the old one."""
        distribution = self.actor_network.get_dist(batch.copy())
        old = parameters(distribution, self.decision_shape(batch))
        return batch.set(self.tensor_keys.old_distribution, old)

    def kl(self, batch: TensorDictBase) -> Tensor:
        """``KL(pi_old || pi)`` at each step."""
        if (old := batch.get(self.tensor_keys.old_distribution, None)) is None:
            raise KeyError("The batch has no old distribution: call `remember` on the rollout.")
        distribution = self.actor_network.get_dist(batch.copy())
        new = parameters(distribution, self.decision_shape(batch))
        return kl_divergence(distribution, old.reshape(new.shape), new)

    def policy_terms(
        self, batch: TensorDictBase, log_prob: Tensor, advantage: Tensor
    ) -> dict[str, Tensor]:
        log_ratio, kl = self.log_ratio(batch, log_prob), self.kl(batch)
        return {
            "loss_objective": -ratio_objective(log_ratio, advantage),
            "loss_kl": self.kl_coeff * kl,
            "kl": kl,
            "kl_approx": approximate_kl(log_ratio),
        }
