"""Regression of any critic on an estimator's targets."""

from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase

from pg_plugins.estimators import GAE, Estimator, KStepTD
from pg_plugins.policy_evaluation.base import EvaluationLoss, Reduction


class ValueLoss(EvaluationLoss):
    """``(V(s_t) - y_t)^2 / 2``, where ``y_t`` is an estimator's value target.

    Args:
        value_network: The critic to fit.
        estimator: ``MonteCarlo``, ``KStepTD`` (``k=1`` is TD(0)) or ``GAE`` (for TD(lambda)).
        full_gradient: Whether to differentiate through the target too, which minimises the
            Bellman error. By default the target is a constant: the semi-gradient.
        hyperparams: The estimator's, such as ``gamma``, ``k`` and ``lmbda``.

    :class:`EvaluationLoss` describes the keys.
    """

    def __init__(
        self,
        value_network: TensorDictModuleBase,
        estimator: type[Estimator],
        *,
        full_gradient: bool = False,
        reduction: Reduction = "mean",
        **hyperparams: Any,
    ) -> None:
        super().__init__(value_network, reduction)
        self.full_gradient = full_gradient
        self.make_value_estimator(estimator, **hyperparams)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        keys, estimator = self.tensor_keys, self.value_estimator
        full = self.full_gradient and estimator.bootstraps
        data = self._with_values(tensordict, next_gradient=full)
        off_policy = data.get(keys.importance_ratio, None) is not None
        if full:
            if off_policy:
                _require_one_step(estimator)
            error = data[keys.value] - estimator.value_estimate(data)
            return self._output(data, self._ratio(data) * error.square() / 2, error)
        with torch.no_grad():
            ratio_key = keys.importance_ratio if off_policy else None
            target = estimator.value_estimate(data, ratio_key=ratio_key)
        error = data[keys.value] - target
        return self._output(data, error.square() / 2, error)


def _require_one_step(estimator: Estimator) -> None:
    one_step = isinstance(estimator, KStepTD) and estimator.k == 1
    if not (one_step or (isinstance(estimator, GAE) and estimator.lmbda == 0)):
        raise ValueError(
            "With importance ratios, full_gradient needs a one-step target (k=1): a longer one "
            "would hold the later ratios squared, and minimise another policy's error."
        )
