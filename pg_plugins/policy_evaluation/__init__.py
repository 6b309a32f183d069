"""Policy evaluation: fit the value function of a fixed policy, from its data or another's."""

import pg_plugins._torchrl  # noqa: F401
from pg_plugins.policy_evaluation.fitting import fit_value
from pg_plugins.policy_evaluation.gradient_td import GradientTDLoss
from pg_plugins.policy_evaluation.linear import LinearValue
from pg_plugins.policy_evaluation.ratios import importance_ratios
from pg_plugins.policy_evaluation.value_loss import ValueLoss

__all__ = ["GradientTDLoss", "LinearValue", "ValueLoss", "fit_value", "importance_ratios"]
