"""PPO's clipped surrogate."""

from typing import Any

from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from pg_plugins.functional.surrogates import approximate_kl, clipped_objective
from pg_plugins.objectives.base import PolicyLoss


class PPOClipLoss(PolicyLoss):
    """``-min(r A, clip(r, 1 - epsilon, 1 + epsilon) A)`` (Schulman et al., 2017).

    :class:`PolicyLoss` describes the other arguments.
    """

    policy_in_keys = ("sample_log_prob",)
    policy_out_keys = ("loss_objective", "kl_approx", "clip_fraction")
    clip_epsilon: Tensor

    def __init__(
        self,
        actor_network: TensorDictModuleBase,
        critic_network: TensorDictModuleBase | None = None,
        *,
        clip_epsilon: float = 0.2,
        **options: Any,
    ) -> None:
        super().__init__(actor_network, critic_network, **options)
        self.register_coefficient("clip_epsilon", clip_epsilon)

    def policy_terms(
        self, batch: TensorDictBase, log_prob: Tensor, advantage: Tensor
    ) -> dict[str, Tensor]:
        log_ratio = self.log_ratio(batch, log_prob)
        is_clipped = (log_ratio.exp() - 1).abs() > self.clip_epsilon
        return {
            "loss_objective": -clipped_objective(log_ratio, advantage, self.clip_epsilon),
            "kl_approx": approximate_kl(log_ratio),
            "clip_fraction": is_clipped.to(log_ratio.dtype),
        }
