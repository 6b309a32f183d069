"""What workers do: check a plan, run a trial, rerun a finalist."""

import io
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import optuna
from optuna.exceptions import UpdateFinishedTrialError

from pg_plugins.functional.errors import NotFinite
from pg_plugins.runs.models import build_model, make_callbacks
from pg_plugins.runs.settings import Settings, spelling_hints
from pg_plugins.sb3.envs.structure import leaves
from pg_plugins.sb3.policies.masks import require_masks
from pg_plugins.tuning.callbacks import CurveCallback, report_and_prune
from pg_plugins.tuning.envs import Envs
from pg_plugins.tuning.metrics import is_function, named_metric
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

    def inspect(self) -> tuple[SearchSpace, dict[str, str], float | None] | ValueError:
        """The space, the envs' descriptions and the solving score, or what is wrong."""
        base = self._plan.settings
        try:
            with self._envs.for_training(base.n_envs) as env, warnings.catch_warnings(record=True):
                base = replace(base, n_envs=env.num_envs)
                space = SearchSpace(base, self._plan.space, env)
                for settings in (space.defaults(), *space.extremes()):
                    model: Any = build_model(settings, env)
                    if model.use_masking:
                        require_masks(env)
                make_callbacks(base)
                self._check_scoring(model, env)
            solved_at = self._plan.solved_at
            if solved_at is None and self._plan.metric is None:
                solved_at = self._envs.reward_threshold()
            return space, self._envs.description(), solved_at
        except ValueError as error:
            hints = spelling_hints(base.arguments, str(error), "study", PLAN_KEYS)
            return ValueError(f"{error}{hints}")

    def _check_scoring(self, model: Any, env: Any) -> None:
        """Try the user's own `eval_env` and `metric` on an untrained model."""
        if self._plan.eval_env is None and self._plan.metric is None:
            return
        with self._envs.for_evaluation(1, idle=False) as own:
            for kind in ("observation_space", "action_space"):
                ours, theirs = getattr(env, kind), getattr(own, kind)
                if _shapes(ours) != _shapes(theirs):
                    raise ValueError(f"eval_env has the {kind} {theirs}, but env has {ours}")
            value = named_metric(self._plan.metric, episodes=1)(model, own)
        if not hasattr(value, "__float__"):
            raise ValueError(f"the metric must return a number, not {value!r:.80}")

    def trial(self, trial_id: int, settings: Settings) -> TrialOutcome:
        """Train on each seed in turn, reporting the score of the seeds so far."""
        plan, study = self._plan, _study(self._address)
        study.pruner = plan.make_pruner()
        trial, scores = optuna.Trial(study, trial_id), list[float]()

        def on_point(curve: list[float]) -> None:
            # Wilcoxon's test pairs independent results, seed by seed.
            paired = isinstance(study.pruner, optuna.pruners.WilcoxonPruner)
            reports = 1 if paired else plan.reports_per_run
            # Only the last `reports` points of a run are reported.
            if (point := len(curve) - plan.evaluations + reports) > 0:
                score = plan.score(curve)
                value = score if paired else plan.trial_score([*scores, score])
                report_and_prune(trial, value, len(scores) * reports + point, plan.seeds * reports)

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
        return TrialOutcome(plan.trial_score(scores))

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
            self._envs.for_evaluation(plan.episodes, idle=not is_function(plan.metric)) as own_env,
        ):
            model: Any = build_model(settings, env)
            own_seed = model.seed + EVALUATION_OFFSET
            metric = named_metric(plan.metric, plan.episodes)
            callback = CurveCallback(
                own_env, plan.evaluations, plan.episodes, own_seed, plan.seconds, on_point, metric
            )
            users = make_callbacks(settings)
            try:
                model.learn(
                    settings.steps, [*users, callback] if users else callback, log_interval=None
                )
            except Exception as error:
                error.add_note(f"The run had seed {model.seed} and {settings.arguments}")
                raise
        return model, callback.curve


def _shapes(space: Any) -> list[Any]:
    """Bounds may differ, as on a larger map."""
    return [(path, part.shape, getattr(part, "n", None)) for path, part in leaves(space)]


@lru_cache(maxsize=1)
def _study(address: Address) -> optuna.Study:
    """Load the study once in each worker, since it caches the trials that pruners read."""
    storage, sampler = address.open(prepared=True), optuna.samplers.RandomSampler()
    return optuna.load_study(study_name=address.name, storage=storage, sampler=sampler)
