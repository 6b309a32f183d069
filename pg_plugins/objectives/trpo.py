"""The surrogate that NPG and TRPO improve inside a trust region."""

from tensordict import TensorDictBase
from torch import Tensor

from pg_plugins.functional.surrogates import ratio_objective
from pg_plugins.objectives.base import PolicyLoss


class TRPOLoss(PolicyLoss):
    """``-r A``, where ``r = pi(a|s) / pi_old(a|s)`` (Schulman et al., 2015).

    Give it to :class:`pg_plugins.optim.TrustRegionStep`, which keeps the KL bound.
    :class:`PolicyLoss` describes the arguments.
    """

    policy_in_keys = ("sample_log_prob",)

    def policy_terms(
        self, batch: TensorDictBase, log_prob: Tensor, advantage: Tensor
    ) -> dict[str, Tensor]:
        return {"loss_objective": -ratio_objective(self.log_ratio(batch, log_prob), advantage)}
