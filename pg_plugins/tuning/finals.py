"""After the search: choose among the best trials on fresh seeds, then test the winner on more."""

import hashlib
import json
import random
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import optuna
from optuna.trial import FrozenTrial, TrialState
from tqdm import tqdm

from pg_plugins.runs.settings import Settings
from pg_plugins.runs.workers import Workers
from pg_plugins.sb3.envs.seeds import SEED_LIMIT
from pg_plugins.tuning.plan import StudyPlan, StudyStage
from pg_plugins.tuning.search import COUNTED
from pg_plugins.tuning.space import SearchSpace
from pg_plugins.tuning.tasks import Tasks
from pg_plugins.tuning.verdict import STATISTICS, Curves, Dependability, Verdict


@dataclass(frozen=True)
class Findings:
    finalists: list[tuple[FrozenTrial, float]]  # With their scores on fresh seeds, best first.
    winner: Settings  # With the seed of its best rerun.
    defaults: Settings
    test_curves: dict[str, Curves]
    verdict: Verdict


@dataclass
class Finals:
    study: optuna.Study
    plan: StudyPlan
    space: SearchSpace
    tasks: Tasks
    workers: Workers
    bar: tqdm

    def run(self) -> Findings:
        trials = self._finalists()
        candidates = [self.space.settings(trial.params) for trial in trials]
        self.bar.reset(len(trials) * self.plan.finalist_seeds + 2 * self.plan.test_seeds)
        seeds = self._seeds(candidates, "final")
        curves = self._curves(candidates, seeds)
        scores = self._scores(curves)
        means = STATISTICS[self.plan.statistic](scores)
        # Returns with a ceiling often tie. Fewer diverged runs win, then faster learning.
        areas = [sum(sum(curve or ()) for curve in row) for row in curves]
        order = sorted(
            range(len(trials)), key=lambda i: (-means[i], curves[i].count(None), -areas[i])
        )
        best = order[0]
        luckiest = np.where([c is None for c in curves[best]], -np.inf, scores[best]).argmax()
        winner = replace(candidates[best], seed=seeds[luckiest])

        defaults = self.space.defaults()
        tested = self._curves([winner, defaults], self._seeds([winner, defaults], "test"))
        named = dict(zip(("tuned", "defaults"), tested, strict=True))
        finalists = [(trials[i], float(means[i])) for i in order]
        return Findings(finalists, winner, defaults, named, self._verdict(named))

    def _verdict(self, curves: dict[str, Curves]) -> Verdict:
        tuned, defaults = self._scores(list(curves.values()))
        solved_at = self.plan.solved_at
        ends = {name: Dependability.from_curves(row, solved_at) for name, row in curves.items()}
        verdict = Verdict.from_scores(tuned, defaults, self.plan.statistic)
        return replace(verdict, solved_at=solved_at, dependability=ends)

    def _finalists(self) -> list[FrozenTrial]:
        """The best distinct trials, and the defaults' trial, in case the others were lucky."""
        complete = self.study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])
        if not complete:
            reasons = [t.user_attrs.get("diverged") for t in self.study.get_trials(deepcopy=False)]
            raise ValueError(
                f"no trial completed. {next(filter(None, reasons), 'All were pruned')}"
            )
        distinct: dict[str, FrozenTrial] = {}
        for trial in sorted(complete, key=lambda trial: -trial.values[0]):
            distinct.setdefault(_key(self.space.settings(trial.params)), trial)
        chosen = dict(list(distinct.items())[: self.plan.finalists])
        for trial in self.study.get_trials(deepcopy=False, states=COUNTED):
            if self.space.default_params.items() <= trial.params.items():
                chosen.setdefault(_key(self.space.settings(trial.params)), trial)
                break
        return list(chosen.values())

    def _seeds(self, candidates: list[Settings], stage: StudyStage) -> list[int]:
        """The stage's seeds. A study from an earlier release keeps the larger ones that it used."""
        wide = self.plan.wide_seeds(stage)
        runs = (replace(c, seed=seed) for c in candidates for seed in wide if seed >= SEED_LIMIT)
        return (
            wide if self.study.user_attrs.keys() & map(_key, runs) else self.plan.run_seeds(stage)
        )

    def _curves(self, candidates: list[Settings], seeds: list[int]) -> list[Curves]:
        """Run each candidate on each seed. The study stores results, so no command repeats one."""
        runs = [[replace(settings, seed=seed) for seed in seeds] for settings in candidates]
        wanted = {_key(run): run for row in runs for run in row}
        # A random order makes it unlikely that two commands start the same run.
        waiting = random.SystemRandom().sample(list(wanted), len(wanted))
        start, total = self.bar.n, len(candidates) * len(seeds)
        while True:
            known = self.study.user_attrs
            waiting = [key for key in waiting if key not in known]
            self.bar.update(start + total - len(wanted.keys() - known) - self.bar.n)
            while waiting and self.workers.free:
                key = waiting.pop()
                self.workers.submit(key, partial(self.tasks.curve, wanted[key]))
            if not self.workers.busy:
                return [[known[_key(run)] for run in row] for row in runs]
            for key, curve in self.workers.finished():
                self.study.set_user_attr(key, curve)

    def _scores(self, curves: list[Curves]) -> np.ndarray:
        """A run that diverged gets the lowest return seen in any of the runs compared."""
        seen = [value for row in curves for curve in row for value in curve or ()]
        if not seen:
            raise ValueError("every rerun of the best trials diverged")
        worst = [min(seen)]
        return np.array([[self.plan.score(curve or worst) for curve in row] for row in curves])


def _key(run: Settings) -> str:
    text = json.dumps(run.to_data(), sort_keys=True)
    return f"rerun {hashlib.sha256(text.encode()).hexdigest()[:16]}"
