"""Gradient TD, which stays stable on off-policy data."""

from typing import Literal

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from pg_plugins.estimators import KStepTD
from pg_plugins.functional.gradient_td import gtd, gtd2, projected_bellman_error, tdc
from pg_plugins.policy_evaluation.base import EvaluationLoss, Reduction
from pg_plugins.policy_evaluation.linear import LinearValue

METHODS = {"gtd": gtd, "gtd2": gtd2, "tdc": tdc}


class GradientTDLoss(EvaluationLoss):
    """A loss on which a step of SGD is a step of GTD, GTD2 or TDC.

    Only its gradient has a meaning: follow progress with :meth:`projected_bellman_error`. Its
    parameters are the critic's and the ``auxiliary`` weights, whose step is ``auxiliary_rate``
    times as long. :class:`EvaluationLoss` describes the keys.
    """

    value_network: LinearValue

    def __init__(
        self,
        value_network: LinearValue,
        *,
        gamma: float,
        method: Literal["gtd", "gtd2", "tdc"] = "tdc",
        auxiliary_rate: float = 1.0,
        reduction: Reduction = "mean",
    ) -> None:
        if not isinstance(value_network, LinearValue):
            raise TypeError(f"Gradient TD needs a LinearValue, got {type(value_network).__name__}.")
        if method not in METHODS:
            raise ValueError(f"method must be one of {tuple(METHODS)}, got {method!r}.")
        if not auxiliary_rate > 0:
            raise ValueError(f"auxiliary_rate must be positive, got {auxiliary_rate}.")
        super().__init__(value_network, reduction)
        self.method, self.auxiliary_rate = method, auxiliary_rate
        self.auxiliary = nn.Parameter(torch.zeros_like(value_network.weight))
        self.make_value_estimator(KStepTD, gamma=gamma, k=1)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        network, estimator = self.value_network, self.value_estimator
        if not (isinstance(estimator, KStepTD) and estimator.k == 1):
            raise ValueError("Gradient TD needs one-step targets: KStepTD with k=1.")
        with torch.no_grad():
            data, delta = self._residuals(tensordict)
            following = estimator.gamma * network.features(data["next"])
            following = torch.where(self._terminated(data), 0.0, following)
            direction, auxiliary_direction = METHODS[self.method](
                network.features(data), following, delta, self._ratio(data), self.auxiliary
            )
        gain = direction * network.weight
        gain = gain + self.auxiliary_rate * auxiliary_direction * self.auxiliary
        return self._output(data, -gain.sum(-1, keepdim=True), delta)

    @torch.no_grad()
    def projected_bellman_error(self, tensordict: TensorDictBase) -> Tensor:
        """The batch's mean squared projected Bellman error, which is 0 at TD's fixed point."""
        data, delta = self._residuals(tensordict)
        mask = data.get(self.tensor_keys.mask, torch.ones_like(delta, dtype=torch.bool))
        steps = mask.reshape(data.batch_size)
        features = self.value_network.features(data)[steps]
        rho = self._ratio(data)[steps]
        return projected_bellman_error(features, delta[steps].to(features), rho.to(features))

    def _residuals(self, tensordict: TensorDictBase) -> tuple[TensorDictBase, Tensor]:
        data = self._with_values(tensordict, next_gradient=False)
        return data, self.value_estimator.value_estimate(data) - data[self.tensor_keys.value]
