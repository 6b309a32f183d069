"""TorchRL loss modules. Each returns ``loss_*`` terms to add up, beside detached diagnostics."""

import pg_plugins._torchrl  # noqa: F401
from pg_plugins.objectives.base import PolicyLoss
from pg_plugins.objectives.policy_gradient import PolicyGradientLoss
from pg_plugins.objectives.ppo_clip import PPOClipLoss
from pg_plugins.objectives.ppo_penalty import PPOPenaltyLoss
from pg_plugins.objectives.trpo import TRPOLoss

__all__ = [
    "PPOClipLoss",
    "PPOPenaltyLoss",
    "PolicyGradientLoss",
    "PolicyLoss",
    "TRPOLoss",
]
