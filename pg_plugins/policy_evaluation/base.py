"""What the losses share: keys, padding, importance ratios and outputs."""

from dataclasses import dataclass
from typing import Any, Literal, get_args

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from tensordict.utils import NestedKey, unravel_key
from torch import Tensor
from torchrl.objectives import LossModule

from pg_plugins.estimators import Estimator
from pg_plugins.estimators.critics import call_critic, call_critic_on_next
from pg_plugins.functional.shapes import require_same_shape

Reduction = Literal["mean", "sum", "none"]


class EvaluationLoss(LossModule):
    """Outputs ``"loss_value"``, and ``"squared_error"`` between the values and their targets.

    The data counts as off-policy if it has an ``"importance_ratio"``, of the reward's shape.
    Steps where the optional ``("collector", "mask")`` is false are left out.
    """

    @dataclass
    class _AcceptedKeys:
        value: NestedKey = "state_value"
        reward: NestedKey = "reward"
        done: NestedKey = "done"
        terminated: NestedKey = "terminated"
        mask: NestedKey = ("collector", "mask")
        importance_ratio: NestedKey = "importance_ratio"

    default_keys = _AcceptedKeys
    out_keys = ("loss_value", "squared_error")

    def __init__(self, value_network: TensorDictModuleBase, reduction: Reduction) -> None:
        super().__init__()
        if reduction not in get_args(Reduction):
            raise ValueError(f"reduction must be one of {get_args(Reduction)}, got {reduction!r}.")
        self.value_network, self.reduction = value_network, reduction

    @property
    def in_keys(self) -> list[NestedKey]:
        keys, inputs = self.tensor_keys, list(self.value_network.in_keys)
        after = [keys.reward, keys.done, keys.terminated]
        after += inputs if self.value_estimator.bootstraps else []
        return [unravel_key(key) for key in [*inputs, *(("next", key) for key in after)]]

    def make_value_estimator(self, value_type: Any, **hyperparams: Any) -> EvaluationLoss:
        """Take the targets from an :class:`Estimator` class, built with ``hyperparams``."""
        if not (isinstance(value_type, type) and issubclass(value_type, Estimator)):
            raise TypeError(
                f"Expected a class of pg_plugins.estimators, such as KStepTD, got {value_type!r}."
            )
        # The loss calls the critic itself, to decide which of its values carry gradients.
        super().make_value_estimator(
            value_type, value_network=None, differentiable=True, **hyperparams
        )
        self._forward_value_estimator_keys()
        return self

    def _forward_value_estimator_keys(self, **_: NestedKey) -> None:
        names = ("value", "reward", "done", "terminated", "mask")
        self.value_estimator.set_keys(**{name: getattr(self.tensor_keys, name) for name in names})
        self.loss_mask_key = self.tensor_keys.mask

    def _with_values(self, tensordict: TensorDictBase, next_gradient: bool) -> TensorDictBase:
        """The entries in use and the critic's values, with zeros in place of unused states.

        Those may be NaN, which would spoil the gradient even at zero weight.
        """
        keys, network = self.tensor_keys, self.value_network
        data = tensordict.select(*self.in_keys, keys.mask, keys.importance_ratio, strict=False)
        data = data.copy()  # `select` shares nested tensordicts with the caller.
        if (mask := data.get(keys.mask, None)) is not None:
            data = _zero_unless(mask, data)
        value = call_critic(network, data, keys.value)
        if self.value_estimator.bootstraps:
            states = data["next"].select(*network.in_keys, strict=False)
            data["next"].update(_zero_unless(~self._terminated(data), states))
            with torch.set_grad_enabled(next_gradient and torch.is_grad_enabled()):
                data["next", keys.value] = call_critic_on_next(network, data, keys.value, mask=mask)
        require_same_shape(reward=data["next", keys.reward], value=value)
        return data.set(keys.value, value)

    def _terminated(self, data: TensorDictBase) -> Tensor:
        keys = self.tensor_keys
        return data.get(("next", keys.terminated), data["next", keys.done])

    def _ratio(self, data: TensorDictBase) -> Tensor:
        value = data[self.tensor_keys.value]
        ratio = data.get(self.tensor_keys.importance_ratio, torch.ones_like(value))
        require_same_shape(value=value, importance_ratio=ratio)
        return ratio.detach()

    def _output(self, data: TensorDictBase, loss: Tensor, error: Tensor) -> TensorDictBase:
        return TensorDict(
            loss_value=self._reduce_loss(loss, data),
            squared_error=self._reduce_loss(error.detach().square(), data),
        )


def _zero_unless(keep: Tensor, data: TensorDictBase) -> TensorDictBase:
    keep = keep.reshape(*data.batch_size, -1).any(-1)
    return data.where(keep, torch.zeros_like(data))
