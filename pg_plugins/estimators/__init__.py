"""TorchRL value estimators: each writes an advantage and a value target into a tensordict."""

import pg_plugins._torchrl  # noqa: F401
from pg_plugins.estimators.base import Estimator
from pg_plugins.estimators.gae import GAE
from pg_plugins.estimators.k_step import KStepTD
from pg_plugins.estimators.monte_carlo import MonteCarlo
from pg_plugins.estimators.q_minus_v import QMinusV
from pg_plugins.estimators.scores import score_norms

__all__ = ["GAE", "Estimator", "KStepTD", "MonteCarlo", "QMinusV", "score_norms"]
