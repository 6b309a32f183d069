"""The general presets: one study over several envs, and their scores on envs outside it."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import optuna

from benchmarks.presets.adopt import trimmed
from benchmarks.presets.jobs import held_out_seeds, results
from benchmarks.presets.scores import curve, curves_of, settings_from
from benchmarks.timing import header, row
from pg_plugins.presets import catalog
from pg_plugins.runs.files import write_file
from pg_plugins.runs.settings import Settings, read_config
from pg_plugins.tuning.plan import StudyPlan
from pg_plugins.tuning.space import SearchSpace
from pg_plugins.tuning.verdict import Verdict

STUDIES = Path(__file__).parents[2] / "tuning" / "general"


def generalize(pattern: str, out: Path, workers: int, steps: int | None) -> None:
    """Run the studies of tuning/general/, and make each winner a general preset."""
    for name, data in _studies(pattern):
        tasks = {env: [steps or task[0], *task[1:]] for env, task in data["tasks"].items()}
        best = trimmed(_winner(*plan_and_space(data), tasks, out, workers))
        write_file(catalog.FOLDER / f"{name}.yaml", {k: x for k, x in best.items() if k != "env"})
        print(f"wrote {name}")


def unknown(
    pattern: str, out: Path, workers: int, seeds: int, steps: int | None, episodes: int
) -> None:
    """Score the general presets beside the defaults, on envs that their studies did not use."""
    header("Preset", "Env", "Steps", "Preset, by seed", "Defaults, by seed", "Gain [95%]")
    for name, data in _studies(pattern):
        for env, usual in data["held_out"].items():
            given, finals = {"algo": data["algo"], "env": env, "steps": steps or usual}, []
            runs = [settings_from(source, given) for source in ("general", "defaults")]
            shared = held_out_seeds(runs[0], seeds)
            for run in runs:
                curves = curves_of(run, shared, out, workers, evaluations=1, episodes=episodes)
                finals.append([c[-1] if c else np.nan for c in curves])
            listed = (", ".join(f"{x:.4g}" for x in scores) for scores in finals)
            gain = "-" if np.isnan(finals).any() else Verdict.from_scores(*finals).gain
            row([name, env, f"{given['steps']:,}", *listed, gain])


def plan_and_space(data: dict[str, Any]) -> tuple[StudyPlan, SearchSpace]:
    """The study as `tune` would read it for the first of its tasks."""
    own = {key: x for key, x in data.items() if key not in ("tasks", "held_out")}
    plan = StudyPlan.from_settings(Settings.from_data(own | {"env": next(iter(data["tasks"]))}))
    return plan, SearchSpace(plan.settings, plan.space, gym.make(plan.settings.env))


def _studies(pattern: str) -> Iterator[tuple[str, dict[str, Any]]]:
    files = (file for file in sorted(STUDIES.glob("*.yaml")) if re.search(pattern, file.stem))
    return ((file.stem, read_config(file)) for file in files)


def _winner(
    plan: StudyPlan, space: SearchSpace, tasks: dict[str, list[int]], out: Path, workers: int
) -> Settings:
    """A trial's score is the mean over its envs of the scaled learning curve."""
    seed, scoring = plan.run_seeds("search")[0], {"evaluations": 4, "episodes": 5}

    def objective(trial: optuna.Trial) -> float:
        settings = space.settings(space.sample(trial))
        runs = [replace(settings, env=env, steps=task[0], seed=seed) for env, task in tasks.items()]
        curves = results(curve, [{"run": run.to_data()} | scoring for run in runs], out, workers)
        if None in curves:
            raise optuna.TrialPruned
        _, low, high = np.transpose(list(tasks.values()))
        return float(np.mean((np.mean(curves, 1) - low) / (high - low)))

    study = optuna.create_study(direction="maximize", sampler=plan.make_sampler())
    study.optimize(objective, plan.trials)
    return space.settings(study.best_params)
