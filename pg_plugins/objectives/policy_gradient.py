"""The loss of REINFORCE, actor-critic and A2C, which differ only in their advantages."""

from tensordict import TensorDictBase
from torch import Tensor

from pg_plugins.functional.surrogates import score_objective
from pg_plugins.objectives.base import PolicyLoss


class PolicyGradientLoss(PolicyLoss):
    """``-A log pi(a|s)``. :class:`PolicyLoss` describes the arguments."""

    def policy_terms(
        self, batch: TensorDictBase, log_prob: Tensor, advantage: Tensor
    ) -> dict[str, Tensor]:
        return {"loss_objective": -score_objective(log_prob, advantage)}
