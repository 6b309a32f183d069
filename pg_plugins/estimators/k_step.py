"""k-step temporal-difference estimation."""

from typing import Any

from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from pg_plugins.estimators.base import Estimator
from pg_plugins.estimators.time_first import TimeFirstView
from pg_plugins.functional.returns import k_step_target, require_valid_k


class KStepTD(Estimator):
    """``A_t = y_t - V(s_t)``, with ``y_t = sum_{i<k} gamma^i r_{t+i} + gamma^k V(s_{t+k})``.

    Near the end of an episode or of the rollout, the target bootstraps from the last state
    reached, unless that is terminal. ``k=None`` always looks that far. :class:`Estimator`
    describes the other arguments.
    """

    def __init__(
        self,
        *,
        gamma: float | Tensor,
        k: int | None,
        value_network: TensorDictModuleBase | None,
        **options: Any,
    ) -> None:
        super().__init__(gamma=gamma, value_network=value_network, **options)
        require_valid_k(k)
        self.k = k

    def _target(self, rollout: TimeFirstView) -> Tensor:
        gamma = rollout.discount(self.gamma)
        return k_step_target(
            rollout.reward, rollout.next_value, rollout.done, rollout.terminated, gamma, self.k
        )
