"""Callbacks that measure a learning curve between updates, and prune on it."""

import math
import time
from collections.abc import Callable
from typing import Any

from optuna import Trial, TrialPruned
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecNormalize, sync_envs_normalization

from pg_plugins.functional.errors import NotFinite
from pg_plugins.runs.envs import seed_envs, vectorized
from pg_plugins.runs.settings import EVALUATION_EPISODES, EVALUATION_SEED
from pg_plugins.sb3.envs import as_vec_env, is_single
from pg_plugins.tuning.metrics import Metric, named_metric
from pg_plugins.tuning.pruning import warn_if_idle


class CurveCallback(BaseCallback):
    """Fills `curve` with mean returns on `env`, evenly spaced over the steps or over `seconds`.

    A point scores the policy as it was when the point fell due, and the last scores the final
    policy. `on_point` is given the curve after each. `metric(model, env)` replaces the return.
    """

    passive = True

    def __init__(
        self,
        env: Any,
        evaluations: int = 5,
        episodes: int = EVALUATION_EPISODES,
        seed: int = EVALUATION_SEED,
        seconds: float | None = None,
        on_point: Callable[[list[float]], None] = lambda curve: None,
        metric: Metric | None = None,
    ) -> None:
        super().__init__()
        self.curve: list[float] = []
        self._env = vectorized([env]) if is_single(env) else as_vec_env(env)
        self._evaluations, self._seed = evaluations, seed
        self._metric = metric or named_metric(None, episodes)
        self._seconds, self._on_point = seconds, on_point

    def _on_training_start(self) -> None:
        self._first_step, self._start_time = self.model.num_timesteps, time.perf_counter()

    def _on_step(self) -> bool:
        return self._seconds is None or self._progress() < 1

    def _on_rollout_end(self) -> None:
        due = math.ceil(self._progress() * self._evaluations) - 1
        self._extend(min(due, self._evaluations - 1))

    def _on_training_end(self) -> None:
        self._extend(self._evaluations)

    def _progress(self) -> float:
        if self._seconds is not None:
            return (time.perf_counter() - self._start_time) / self._seconds
        first = self._first_step
        return (self.model.num_timesteps - first) / (self.model._total_timesteps - first)

    def _extend(self, length: int) -> None:
        if len(self.curve) >= length:
            return
        paused = time.perf_counter()
        value = self._mean_return()
        while len(self.curve) < length:
            self.curve.append(value)
            self._on_point(self.curve)
        self._start_time += time.perf_counter() - paused

    def _mean_return(self) -> float:
        if self.model.get_vec_normalize_env() is not None:
            sync_envs_normalization(self.training_env, self._env)
            normalizer: Any = self._env
            while not isinstance(normalizer, VecNormalize):
                normalizer = normalizer.venv
            normalizer.training = normalizer.norm_reward = False
        seed_envs(self._env, self._seed)
        if not math.isfinite(value := float(self._metric(self.model, self._env))):
            raise NotFinite(
                "The return of an evaluation episode, or its metric, is NaN or infinite."
            )
        return value


class PruningCallback(CurveCallback):
    """Reports `evaluations` mean returns on `env` to `trial`, as steps 1, 2 and so on.

    `learn` raises `optuna.TrialPruned` when the pruner says so; otherwise `curve[-1]` is the
    final return. Give it an env of its own. A `VecNormalize` there is synchronised and frozen.
    """

    passive = True

    def __init__(
        self,
        trial: Trial,
        env: Any,
        evaluations: int = 5,
        episodes: int = EVALUATION_EPISODES,
        seed: int = EVALUATION_SEED,
    ) -> None:
        def on_point(curve: list[float]) -> None:
            report_and_prune(trial, curve[-1], len(curve), evaluations)

        if isinstance(trial, Trial):  # Optuna's stand-ins, such as `FixedTrial`, have no pruner.
            warn_if_idle(trial.study.pruner, evaluations, "evaluations")
        super().__init__(env, evaluations, episodes, seed, on_point=on_point)


def report_and_prune(trial: Trial, value: float, step: int, last_step: int) -> None:
    """Report a value, and prune if the pruner says so. At the last step that would save nothing."""
    trial.report(value, step)
    if step < last_step and trial.should_prune():
        raise TrialPruned
