"""`tune`: a study from its first trial to its report."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import optuna
from optuna.storages import RDBStorage
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from tqdm import tqdm

from pg_plugins.runs.files import write_file
from pg_plugins.runs.models import algorithm_class, constructor_arguments
from pg_plugins.runs.named import by_name
from pg_plugins.runs.own_code import OwnCode
from pg_plugins.runs.settings import Settings, read_settings
from pg_plugins.runs.workers import Workers
from pg_plugins.tuning.envs import Envs
from pg_plugins.tuning.finals import Finals
from pg_plugins.tuning.folder import StudyFolder, identity_of, refuse_another
from pg_plugins.tuning.plan import StudyPlan
from pg_plugins.tuning.report import report_html
from pg_plugins.tuning.search import COUNTED, Search
from pg_plugins.tuning.storage import Address
from pg_plugins.tuning.tasks import Tasks
from pg_plugins.tuning.verdict import Verdict
from pg_plugins.tuning.zoo import zoo_config

DEFAULT_NAME = "pg-plugins"
_MAX_WORKERS = 10_000
_FACTORY = "your-env"  # Stands for a factory's env in the zoo's file.


@dataclass(frozen=True)
class Result:
    """What `tune` found: the study, its winner and the verdict on held-out seeds."""

    study: optuna.Study
    best_arguments: dict[str, Any]  #: For the algorithm's constructor.
    best_model: OnPolicyAlgorithm
    best_settings: Settings  #: As in best.yaml, with `n_envs` and the model's seed.
    verdict: Verdict
    folder: StudyFolder


def tune(
    algo: str | type | None = None,
    env: str | Callable[..., Any] | None = None,
    *,
    out: str | os.PathLike[str],
    config: str | os.PathLike[str] | None = None,
    imports: Iterable[str | os.PathLike[str]] = (),
    workers: int = 1,
    executor: Executor | None = None,
    storage: str | None = None,
    name: str = DEFAULT_NAME,
    progress: bool = True,
    **settings: Any,
) -> Result:
    """Run a study, or carry on with the one in `out` or `storage`.

    `env` is a Gymnasium id, or a function that makes an env. `settings` are the keys of a study's
    YAML file, such as `trials`, `steps`, `space` or `gamma`, and override those in `config`.
    `workers` runs go at a time, in processes of their own or on `executor`.

    Your own classes and functions may be given as they are: as `algo`, `policy`, `env_wrapper`,
    `callback`, `loss_class` and so on, or as choices in `space`. `imports` is the command line's
    `--import`. `eval_env` is an id or a function, like `env`. `metric` replaces the mean return:
    it is a key of an episode's last `info`, or a function of the model and the evaluation VecEnv.
    """
    factory = env if callable(env) else None
    named = {"algo": algo, "env": _FACTORY if factory else env}
    with OwnCode.of([imports] if isinstance(imports, str | os.PathLike) else imports).active():
        given = by_name(
            {key: value for key, value in named.items() if value is not None} | settings
        )
        shared = read_settings(Path(config) if config else None, given.items())
        plan = StudyPlan.from_settings(shared)
        return Session(plan, Path(out), workers, storage, name, factory, executor, progress).run()


class Session:
    """What one `tune` command does: join a study, search, run the finals and write the results."""

    def __init__(
        self,
        plan: StudyPlan,
        out: Path,
        workers: int = 1,
        storage: str | None = None,
        name: str = DEFAULT_NAME,
        factory: Callable[..., Any] | None = None,
        executor: Executor | None = None,
        progress: bool = True,
    ) -> None:
        if type(workers) is not int or not 1 <= workers <= _MAX_WORKERS:
            raise ValueError(f"workers must be from 1 to {_MAX_WORKERS:,}, not {workers!r}")
        self._plan, self._folder = plan, StudyFolder(out.expanduser())
        self._address = Address.parse(storage, self._folder.database, name)
        self._tasks = Tasks(plan, Envs(plan.settings, factory, plan.eval_env), self._address)
        self._make_workers = partial(Workers, workers, executor)
        self._has_factory, self._progress = factory is not None, progress

    def run(self) -> Result:
        with self.searched() as (study, workers):
            plan, folder = self._plan, self._folder
            with self._bar("Reruns", unit=" runs") as bar:
                findings = Finals(study, plan, self._space, self._tasks, workers, bar).run()
            write_file(
                folder.model, workers.call(partial(self._tasks.saved_model, findings.winner))
            )
        best = replace(findings.winner, policy=self._space.policy)
        model = algorithm_class(best).load(folder.model, device="cpu")
        if plan.seconds is not None:
            best = replace(best, steps=model.num_timesteps)
        # No id makes a factory's env, so `train` must ask for one.
        unknown = {"env": None} if self._has_factory else {}
        write_file(folder.best, best.to_data() | unknown)
        write_file(folder.zoo, zoo_config(best))
        verdict = findings.verdict
        write_file(folder.verdict, {"conclusion": verdict.conclusion} | asdict(verdict))
        write_file(folder.report, report_html(study, plan, findings, self._envs["env"]))
        return Result(study, constructor_arguments(best), model, best, verdict, folder)

    @contextmanager
    def searched(self) -> Iterator[tuple[optuna.Study, Workers]]:
        """The study once it has all its trials, and the workers, which are still running."""
        with _quiet_optuna(), closing(self._make_workers()) as workers:
            # In a worker, so that this process never holds an env when it forks.
            if isinstance(inspected := workers.call(self._tasks.inspect), ValueError):
                raise inspected
            self._space, self._envs, solved_at = inspected
            self._plan = replace(self._plan, solved_at=solved_at)
            study, storage = self._join(identity_of(self._plan, self._space, self._envs))
            done = len(study.get_trials(deepcopy=False, states=COUNTED))
            search = Search(study.study_name, storage, self._plan, self._space, self._tasks)
            with self._bar("Search", total=self._plan.trials, initial=done, unit=" trials") as bar:
                search.run(workers, bar, self._folder.path)
            yield study, workers

    def _join(self, identity: dict[str, Any]) -> tuple[optuna.Study, RDBStorage]:
        self._folder.check(identity)
        self._folder.path.mkdir(parents=True, exist_ok=True)
        storage = self._address.open()
        study = optuna.create_study(
            storage=storage,
            sampler=self._plan.make_sampler(),
            pruner=self._plan.make_pruner(),
            study_name=self._address.name,
            direction="maximize",
            load_if_exists=True,
        )
        has_trials = bool(study.get_trials(deepcopy=False))
        if "identity" not in study.user_attrs:
            if has_trials:
                raise ValueError(f"the study {study.study_name!r} was not made by `tune`")
            self._folder.refuse_results(f" by a new study in {self._address}")
            study.set_user_attr("identity", identity)
        refuse_another(study.user_attrs["identity"], identity, str(self._address), "--name")
        write_file(self._folder.identity, identity)
        return study, storage

    def _bar(self, title: str, **options: Any) -> tqdm:
        interval = 0.2 if sys.stderr.isatty() else 5
        hidden = not self._progress
        return tqdm(desc=title, disable=hidden, mininterval=interval, miniters=0, **options)


@contextmanager
def _quiet_optuna() -> Iterator[None]:
    level = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(max(level, optuna.logging.WARNING))
    try:
        yield
    finally:
        optuna.logging.set_verbosity(level)
