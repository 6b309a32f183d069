"""What a study is to do: the settings of a run, and those of the search."""

import inspect
import math
from dataclasses import dataclass, field, fields, replace
from importlib.util import find_spec
from statistics import fmean
from typing import Any, Literal, Self, get_args

import numpy as np
from optuna import pruners, samplers

from pg_plugins.reports.statistics import lower_tail
from pg_plugins.runs.settings import Settings, whole_number
from pg_plugins.runs.yaml_data import unquoted
from pg_plugins.sb3.envs.seeds import SEED_LIMIT, fitting_seed
from pg_plugins.tuning.pruning import warn_if_idle
from pg_plugins.tuning.verdict import MIDDLE, TAIL

StudyStage = Literal["search", "final", "test"]
OBJECTIVES = ("final", "tail", "auc", "time")

# A bad seed now and then shows only among many, so the objective `tail` has larger defaults.
_TAIL_SEEDS = {"seeds": 4, "finalist_seeds": 12, "test_seeds": 20}
_MAX_SEEDS = 1000
_RANGES = dict.fromkeys(("trials", "episodes"), (1, 10**6))
_RANGES |= dict.fromkeys(("evaluations", "finalists"), (1, 1000))
_RANGES |= dict.fromkeys(("seeds", "finalist_seeds", "test_seeds"), (1, _MAX_SEEDS))
# Env i of a run is seeded with seed + i, so each run owns a block: training, then evaluation.
_SEED_BLOCK = 2**15
EVALUATION_OFFSET = _SEED_BLOCK // 2
# Optuna imports these only when it comes to use them, which may be hours into a study.
_PACKAGES = {
    samplers.CmaEsSampler: "cmaes",
    samplers.GPSampler: "scipy",
    samplers.QMCSampler: "scipy",
    pruners.WilcoxonPruner: "scipy",
}


@dataclass(frozen=True)
class StudyPlan:
    """In YAML, these fields stand beside the settings that all runs share."""

    settings: Settings
    trials: int = 100
    seeds: int = 2
    objective: str = "final"
    seconds: float | None = None
    evaluations: int = 5
    episodes: int = 10
    space: dict[str, Any] = field(default_factory=dict)
    sampler: Any = "tpe"
    pruner: Any = "hyperband"
    finalists: int = 5
    finalist_seeds: int = 5
    test_seeds: int = 10
    metric: str | None = None
    eval_env: Any = None  # An id, or from Python a factory.
    solved_at: float | None = None

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        """Take the study's own keys out of the algorithm's arguments, and check them."""
        arguments = dict(settings.arguments)
        for key in arguments.keys() & {"storage", "workers", "out"}:
            raise ValueError(f"{key} is not a setting of the study: pass --{key}")
        own = {key: arguments.pop(key) for key in PLAN_KEYS if key in arguments}
        if own.get("objective") == "tail":
            own = _TAIL_SEEDS | own
        for key in own.keys() & _RANGES:
            own[key] = whole_number(key, own[key], _RANGES)
        own["space"] = own.get("space") or {}
        plan = cls(replace(settings, seed=settings.seed or 0, arguments=arguments), **own)
        if "pruner" in own:  # Warn only about a pruner that the user chose.
            plan._check_pruner()
        return plan

    def __post_init__(self) -> None:
        if self.objective not in OBJECTIVES:
            raise ValueError(f"objective must be {' or '.join(OBJECTIVES)}, not {self.objective!r}")
        if (self.objective == "time") != (self.seconds is not None):
            raise ValueError("the objective `time` and the setting `seconds` go together")
        seconds = 1 if self.seconds is None else self.seconds
        if type(seconds) not in (int, float) or not 0 < seconds < math.inf:
            raise ValueError(f"seconds must be a number above 0, not {seconds!r}")
        solved_at = 0 if self.solved_at is None else self.solved_at
        if type(solved_at) not in (int, float) or not -math.inf < solved_at < math.inf:
            raise ValueError(f"solved_at must be a number, not {solved_at!r:.80}")
        if not isinstance(self.metric, str | None):
            raise ValueError(f"metric must be a key of info, or a function, not {self.metric!r}")
        if not (isinstance(self.eval_env, str | None) or callable(self.eval_env)):
            raise ValueError(
                f"eval_env must be an id, or a function like env, not {self.eval_env!r:.80}"
            )
        if not isinstance(self.space, dict):
            raise ValueError(f"space must hold `name: range` pairs, not {self.space!r:.80}")
        _check_packages(self.make_sampler())  # A wrong name is refused too, before any work.
        _check_packages(self.make_pruner())

    def _check_pruner(self) -> None:
        """Only warn of an idle pruner, since a study that has begun cannot change `seeds`."""
        pruner = self.make_pruner()
        if self.objective == "tail" or isinstance(pruner, pruners.WilcoxonPruner):
            warn_if_idle(pruner, self.seeds, "seeds", self.trials)
        else:
            warn_if_idle(pruner, self.seeds * self.evaluations, "seeds * evaluations", self.trials)

    def run_seeds(self, stage: StudyStage) -> list[int]:
        """No two runs of a stage, and no two stages, share an env's seed."""
        return [fitting_seed(seed, _SEED_BLOCK) for seed in self.wide_seeds(stage)]

    def wide_seeds(self, stage: StudyStage) -> list[int]:
        """The seeds of the runs, before those that overflow 32 signed bits wrap round."""
        count = {"search": self.seeds, "final": self.finalist_seeds, "test": self.test_seeds}
        base = int(np.random.default_rng(self.settings.seed).integers(SEED_LIMIT))
        first = get_args(StudyStage).index(stage) * _MAX_SEEDS
        return [base + (first + i) * _SEED_BLOCK for i in range(count[stage])]

    def score(self, curve: list[float]) -> float:
        """The objective's value for one run's evaluations, which are evenly spaced."""
        return curve[-1] if self.objective in ("final", "tail") else sum(curve) / len(curve)

    def trial_score(self, scores: list[float]) -> float:
        """The objective's value for the scores of a trial's seeds."""
        return float(lower_tail(scores)) if self.objective == "tail" else fmean(scores)

    @property
    def statistic(self) -> str:
        """What sums up the seeds in the finals and the test."""
        return TAIL if self.objective == "tail" else MIDDLE

    @property
    def reports_per_run(self) -> int:
        """With `tail` the pruner sees only final scores, or it would favour a quick start."""
        return 1 if self.objective == "tail" else self.evaluations

    def make_sampler(self) -> samplers.BaseSampler:
        return _sampler_or_pruner("Sampler", samplers, self.sampler, seed=self.settings.seed)

    def make_pruner(self) -> pruners.BasePruner:
        # Reports are numbered from 1. Earlier pruning would punish settings that start slowly.
        warm_up = math.ceil(0.4 * self.reports_per_run)
        return _sampler_or_pruner(
            "Pruner",
            pruners,
            "nop" if self.pruner in (None, "none") else self.pruner,
            n_warmup_steps=warm_up,
            min_resource=warm_up,
            max_resource=self.reports_per_run * self.seeds,
        )


PLAN_KEYS = tuple(f.name for f in fields(StudyPlan) if f.name != "settings")


def _check_packages(part: object) -> None:
    for kind, package in _PACKAGES.items():
        if isinstance(part, kind) and find_spec(package) is None:
            raise ValueError(f"{kind.__name__} needs a missing package: pip install {package}")


def _sampler_or_pruner(kind: str, module: Any, given: Any, **defaults: Any) -> Any:
    """An object as it is, or the Optuna class that `name` or `{name: ..., option: ...}` means."""
    if isinstance(given, getattr(module, f"Base{kind}")):
        return given
    options = dict(given) if isinstance(given, dict) else {"name": given}
    classes = {
        name.removesuffix(kind).lower(): getattr(module, name)
        for name in module.__all__
        if name.endswith(kind) and not name.startswith("Base")
    }
    name = str(options.pop("name", None)).lower().replace("_", "").removesuffix(kind.lower())
    if name not in classes:
        raise ValueError(f"unknown {kind.lower()} {given!r}: choose from {', '.join(classes)}")
    taken = inspect.signature(classes[name]).parameters
    options = {k: v for k, v in defaults.items() if k in taken} | options
    try:
        return classes[name](**{key: unquoted(value) for key, value in options.items()})
    except (TypeError, ValueError) as error:
        raise ValueError(f"cannot make the {kind.lower()} {name}: {error}") from error
