"""What the estimators share: keys, the critic's values, and TorchRL's two entry points."""

from abc import abstractmethod
from dataclasses import dataclass

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from tensordict.utils import NestedKey, unravel_key
from torch import Tensor
from torchrl.objectives.value import ValueEstimatorBase

from pg_plugins.estimators.critics import call_critic, call_critic_on_next, input_keys
from pg_plugins.estimators.time_first import TimeFirstView


class Estimator(ValueEstimatorBase):
    """Writes ``"advantage"`` and ``"value_target"``. A subclass defines :meth:`_target`.

    Args:
        gamma: The discount, kept as a buffer.
        value_network: The critic. With ``None``, values are read from ``"state_value"`` and
            ``("next", "state_value")``.
        differentiable: Whether the outputs carry gradients. As in TorchRL, none flows through
            the critic's value of the next state.
        time_dim: The batch dimension that is time. By default the one named ``"time"``, or else
            the last.
        device: Where the buffers live.

    Steps where the optional ``("collector", "mask")`` is false are padding: they affect no other
    step, and their outputs are 0.
    """

    @dataclass
    class _AcceptedKeys(ValueEstimatorBase._AcceptedKeys):
        mask: NestedKey = ("collector", "mask")

    default_keys = _AcceptedKeys
    bootstraps = True  # whether the next state's value is needed
    gamma: Tensor

    def __init__(
        self,
        *,
        gamma: float | Tensor,
        value_network: TensorDictModuleBase | None,
        differentiable: bool = False,
        time_dim: int | None = None,
        device: torch.device | None = None,
    ) -> None:
        super().__init__(value_network=value_network, differentiable=differentiable, device=device)
        self.time_dim = time_dim
        self._register_fraction("gamma", gamma)
        self.set_keys()  # Otherwise TorchRL does it in the first call, which prevents tracing.

    @property
    def in_keys(self) -> list[NestedKey]:
        keys = self.tensor_keys
        outcome = [("next", key) for key in (keys.reward, keys.done, keys.terminated)]
        return list(dict.fromkeys(unravel_key(key) for key in [*self._input_keys(), *outcome]))

    def forward(
        self,
        tensordict: TensorDictBase,
        *,
        params: TensorDictBase | None = None,
        target_params: TensorDictBase | None = None,
        time_dim: int | None = None,
    ) -> TensorDictBase:
        """Write the advantage, the value target and the critic's values into ``tensordict``."""
        with torch.set_grad_enabled(self.differentiable and torch.is_grad_enabled()):
            self._write_values(tensordict, params, target_params)
            rollout = self._time_first(tensordict, time_dim)
            advantage, target = self._advantage_and_target(rollout)
            tensordict.set(self.tensor_keys.advantage, rollout.restore(advantage))
            return tensordict.set(self.tensor_keys.value_target, rollout.restore(target))

    def value_estimate(
        self,
        tensordict: TensorDictBase,
        target_params: TensorDictBase | None = None,
        next_value: Tensor | None = None,
        *,
        time_dim: int | None = None,
        ratio_key: NestedKey | None = None,
    ) -> Tensor:
        """Return the value target, and leave ``tensordict`` as it is.

        For another policy's data, ``ratio_key`` names the importance ratios to correct it by.
        """
        data = tensordict.copy()
        with torch.set_grad_enabled(self.differentiable and torch.is_grad_enabled()):
            self._write_values(data, target_params, target_params)
            if next_value is not None:
                data.set(("next", self.tensor_keys.value), next_value)
            rollout = self._time_first(data, time_dim)
            if ratio_key is not None:
                rollout.reweight(ratio_key)
            return rollout.restore(self._target(rollout))

    @abstractmethod
    def _target(self, rollout: TimeFirstView) -> Tensor:
        """What the critic should be fitted to, discounted by ``rollout.discount(self.gamma)``."""

    def _advantage_and_target(self, rollout: TimeFirstView) -> tuple[Tensor, Tensor]:
        target = self._target(rollout)
        return target - rollout.value, target

    def _input_keys(self) -> list[NestedKey]:
        keys = input_keys(self.value_network, self.tensor_keys.value)
        return [*keys, *(("next", key) for key in keys)]

    def _write_values(
        self,
        data: TensorDictBase,
        params: TensorDictBase | None,
        target_params: TensorDictBase | None,
    ) -> None:
        if self.value_network is None:
            return
        key = self.tensor_keys.value
        data.set(key, call_critic(self.value_network, data, key, params))
        if self.bootstraps:
            params = params if target_params is None else target_params
            mask = data.get(self.tensor_keys.mask, None)
            with torch.no_grad():
                data.set(
                    ("next", key), call_critic_on_next(self.value_network, data, key, params, mask)
                )

    def _time_first(self, data: TensorDictBase, time_dim: int | None) -> TimeFirstView:
        time_dim = self._get_time_dim(time_dim, data)
        if not 0 <= time_dim < data.ndim:
            raise ValueError(
                f"The tensordict's batch size {list(data.batch_size)} lacks the time dimension: "
                "give it a batch size of [*batch, T], or correct time_dim."
            )
        return TimeFirstView(data, self.tensor_keys, time_dim)

    def _register_fraction(self, name: str, value: float | Tensor) -> None:
        if not 0 <= value <= 1:
            raise ValueError(f"{name} must be in [0, 1], got {value}.")
        # float64, so that it is exact for data of any precision.
        buffer = torch.tensor(float(value), dtype=torch.float64, device=self._device)
        self.register_buffer(name, buffer)
