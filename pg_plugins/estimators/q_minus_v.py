"""The advantage as the difference of two learned critics."""

from dataclasses import dataclass
from typing import Any

from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from tensordict.utils import NestedKey
from torch import Tensor

from pg_plugins.estimators.base import Estimator
from pg_plugins.estimators.critics import call_critic, input_keys
from pg_plugins.estimators.k_step import KStepTD
from pg_plugins.estimators.time_first import TimeFirstView


class QMinusV(KStepTD):
    """``A_t = Q(s_t, a_t) - V(s_t)``, which is biased unless ``Q`` is exact.

    Fit both critics to ``"value_target"``, the k-step target of :class:`KStepTD`. On the policy's
    own data, its mean given ``(s_t, a_t)`` estimates ``Q``, and given ``s_t`` alone, ``V``.

    Args:
        q_network: Writes the value of the action taken as ``"state_action_value"``. With
            ``None``, that entry is read from the data. ``params`` never apply to it.

    :class:`Estimator` describes the other arguments.
    """

    @dataclass
    class _AcceptedKeys(Estimator._AcceptedKeys):
        state_action_value: NestedKey = "state_action_value"

    default_keys = _AcceptedKeys
    q_network: TensorDictModuleBase | None

    def __init__(
        self,
        *,
        gamma: float | Tensor,
        value_network: TensorDictModuleBase | None,
        q_network: TensorDictModuleBase | None,
        k: int | None = 1,
        **options: Any,
    ) -> None:
        super().__init__(gamma=gamma, k=k, value_network=value_network, **options)
        self.__dict__["q_network"] = q_network  # like the critic, it is not a submodule

    def _advantage_and_target(self, rollout: TimeFirstView) -> tuple[Tensor, Tensor]:
        q = rollout.read(self.tensor_keys.state_action_value)
        return q - rollout.value, self._target(rollout)

    def _input_keys(self) -> list[NestedKey]:
        q_keys = input_keys(self.q_network, self.tensor_keys.state_action_value)
        return [*super()._input_keys(), *q_keys]

    def _write_values(
        self,
        data: TensorDictBase,
        params: TensorDictBase | None,
        target_params: TensorDictBase | None,
    ) -> None:
        super()._write_values(data, params, target_params)
        if self.q_network is not None:
            key = self.tensor_keys.state_action_value
            data.set(key, call_critic(self.q_network, data, key))
