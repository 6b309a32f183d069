"""TorchRL value estimators: each writes an advantage and a value target into a tensordict."""

import pg_plugins._torchrl  # noqa: F401
from pg_plugins.estimators.base import Estimator
from pg_plugins.estimators.gae import GAE
from pg_plugins.estimators.k_step import KStepTD

__all__ = ["GAE", "Estimator", "KStepTD"]
