"""Tuning with Optuna: `tune` runs a whole study; the spaces and the callback serve your own."""

from pg_plugins.runs.workers import RunFailed
from pg_plugins.tuning.callbacks import PruningCallback
from pg_plugins.tuning.session import Result, tune
from pg_plugins.tuning.space import SearchSpace, search_space

__all__ = ["PruningCallback", "Result", "RunFailed", "SearchSpace", "search_space", "tune"]
