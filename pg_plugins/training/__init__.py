"""Rollouts, and the learners that go through them in epochs and minibatches."""

import pg_plugins._torchrl  # noqa: F401
from pg_plugins.training.learner import Learner, Statistics
from pg_plugins.training.natural_learner import NaturalLearner
from pg_plugins.training.rollout import Rollout

__all__ = ["Learner", "NaturalLearner", "Rollout", "Statistics"]
