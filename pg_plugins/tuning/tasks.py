"""What workers do: check a plan, run a trial, rerun a finalist."""

import io
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from statistics import fmean
from typing import Any

import optuna
from optuna.exceptions import UpdateFinishedTrialError

from pg_plugins.functional.errors import NotFinite
from pg_plugins.runs.models import build_model
from pg_plugins.runs.settings import Settings, spelling_hints
from pg_plugins.sb3.policies.masks import require_masks
from pg_plugins.tuning.callbacks import CurveCallback, report_and_prune
from pg_plugins.tuning.envs import Envs
from pg_plugins.tuning.plan import EVALUATION_OFFSET, PLAN_KEYS, StudyPlan
from pg_plugins.tuning.space import SearchSpace
from pg_plugins.tuning.storage import Address


@dataclass(frozen=True)
class TrialOutcome:
    value: float | None = None  # None if the trial stopped early.
    diverged: str | None = None


class Tasks:
    def __init__(self, plan: StudyPlan, envs: Envs, address: Address) -> None:
        self._plan = replace(plan, sampler="random")  # Workers have no use for the user's.
        self._envs, self._address = envs, address

    def inspect(self) -> tuple[SearchSpace, str] | ValueError:
        """The space and the env's description, or what is wrong with the plan."""
        base = self._plan.settings
        try:
            with self._envs.for_training(base.n_envs) as env, warnings.catch_warnings(record=True):
                base = replace(base, n_envs=env.num_envs)
                space = SearchSpace(base, self._plan.space, env)
                for settings in (space.defaults(), *space.extremes()):
                    model: Any = build_model(settings, env)
                    if model.use_masking:
                        require_masks(env)
            return space, self._envs.description()
        except ValueError as error:
            hints = spelling_hints(base.arguments, str(error), "study", PLAN_KEYS)
            return ValueError(f"{error}{hints}")

    def trial(self, trial_id: int, settings: Settings) -> TrialOutcome:
        """Train on each seed in turn, reporting the mean score of the seeds so far."""
        plan, study = self._plan, _study(self._address)
        study.pruner = plan.make_pruner()
        trial, scores = optuna.Trial(study, trial_id), list[float]()

        def on_point(curve: list[float]) -> None:
            if not isinstance(study.pruner, optuna.pruners.WilcoxonPruner):
                step = len(scores) * plan.evaluations + len(curve)
                value = fmean([*scores, plan.score(curve)])
                report_and_prune(trial, value, step, plan.seeds * plan.evaluations)
            elif len(curve) == plan.evaluations:  # It pairs independent results, seed by seed.
                report_and_prune(trial, plan.score(curve), len(scores) + 1, plan.seeds)

        try:
            with warnings.catch_warnings():
                # A trial that lost its worker starts again, and repeats its first reports.
                warnings.filterwarnings("ignore", "The reported value is ignored")
                for seed in plan.run_seeds("search"):
                    _, curve = self._train(replace(settings, seed=seed), on_point)
                    scores.append(plan.score(curve))
        except optuna.TrialPruned, UpdateFinishedTrialError:
            return TrialOutcome()
        except NotFinite as error:
            return TrialOutcome(diverged=str(error))
        return TrialOutcome(fmean(scores))

    def curve(self, settings: Settings) -> list[float] | None:
        """One run's evaluations, or None if it diverged."""
        try:
            return self._train(settings)[1]
        except NotFinite:
            return None

    def saved_model(self, settings: Settings) -> bytes:
        file = io.BytesIO()
        self._train(settings)[0].save(file)
        return file.getvalue()

    def _train(
        self,
        settings: Settings,
        on_point: Callable[[list[float]], None] = lambda curve: None,
    ) -> tuple[Any, list[float]]:
        plan = self._plan
        with (
            self._envs.for_training(settings.n_envs) as env,
            self._envs.for_evaluation(plan.episodes) as own_env,
        ):
            model: Any = build_model(settings, env)
            own_seed = model.seed + EVALUATION_OFFSET
            callback = CurveCallback(
                own_env, plan.evaluations, plan.episodes, own_seed, plan.seconds, on_point
            )
            try:
                model.learn(settings.steps, callback, log_interval=None)
            except Exception as error:
                error.add_note(f"The run had seed {model.seed} and {settings.arguments}")
                raise
        return model, callback.curve


@lru_cache(maxsize=1)
def _study(address: Address) -> optuna.Study:
    """Load the study once in each worker, since it caches the trials that pruners read."""
    storage, sampler = address.open(prepared=True), optuna.samplers.RandomSampler()
    return optuna.load_study(study_name=address.name, storage=storage, sampler=sampler)
