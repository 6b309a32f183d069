"""Tuning: `speed` against the RL Baselines3 Zoo's tuner, and the `quality` of what is found."""

import argparse
import contextlib
import io
import json
import tempfile
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import optuna
import torch
import yaml

from benchmarks.timing import header, rates, row
from pg_plugins import PPO
from pg_plugins.reports.statistics import Estimate
from pg_plugins.runs.files import write_file
from pg_plugins.runs.models import constructor_arguments
from pg_plugins.runs.settings import Settings
from pg_plugins.tuning.plan import StudyPlan
from pg_plugins.tuning.search import COUNTED
from pg_plugins.tuning.session import Session

CARTPOLE = "CartPole-v1"
# The zoo's own choices for CartPole. It does not search normalisation, so neither do we.
N_ENVS, EVALUATIONS, EPISODES = 8, 2, 5
UNNORMALIZED = {"normalize_observations": False, "normalize_rewards": False}

OBJECTIVES = {CARTPOLE: "auc", "Acrobot-v1": "auc", "Pendulum-v1": "final"}
CONTENDERS = [
    ("random", "none"),
    ("random", "median"),
    ("tpe", "none"),
    ("tpe", "median"),
    ("tpe", "hyperband"),
]


def ppo_plan(env: str, **keys: Any) -> StudyPlan:
    return StudyPlan.from_settings(
        Settings.from_data({"algo": "ppo", "env": env, "seeds": 1} | keys)
    )


def our_search(plan: StudyPlan, workers: int) -> list[dict[str, Any]]:
    """The arguments of a new study's trials. It has its own storage and workers."""
    with (
        tempfile.TemporaryDirectory() as out,
        Session(plan, Path(out), workers, progress=False).searched() as (study, _),
    ):
        trials = study.trials
    assert all(trial.state.name == "COMPLETE" for trial in trials)
    return [trial.user_attrs["arguments"] for trial in trials]


def zoo_search(exp_manager: Any, base: Settings, trials: list[dict[str, Any]]) -> int:
    """Run the zoo's objective with `trials` in place of its own draws, and count them."""

    def listed(trial: optuna.Trial, *_: Any) -> dict[str, Any]:
        arguments = {k: v for k, v in trials[trial.number].items() if k not in UNNORMALIZED}
        return constructor_arguments(replace(base, arguments=arguments))

    exp_manager.HYPERPARAMS_SAMPLER["ppo"] = listed
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(io.StringIO()):
        entry = {"policy": "MlpPolicy", "n_envs": N_ENVS, "n_timesteps": base.steps}
        (config := Path(out, "ppo.yaml")).write_text(yaml.safe_dump({CARTPOLE: entry}))
        manager = exp_manager.ExperimentManager(
            *(argparse.Namespace(), "ppo", CARTPOLE, out),
            config=str(config),
            optimize_hyperparameters=True,
            n_evaluations=EVALUATIONS,
            n_eval_episodes=EPISODES,
            verbose=0,
        )
        manager.setup_experiment()
        # As its `hyperparameters_optimization` does, less the report, which needs pandas.
        study = optuna.create_study(direction="maximize", pruner=optuna.pruners.NopPruner())
        study.optimize(manager.objective, len(trials), gc_after_trial=True)
    assert all(trial.state.name == "COMPLETE" for trial in study.trials)
    return len(study.trials)


def speed(trials: int, steps: int, rounds: int) -> None:
    """One list of trials, drawn at random from our space, with no pruning."""
    from rl_zoo3 import exp_manager

    keys = {"n_envs": N_ENVS, "evaluations": EVALUATIONS, "episodes": EPISODES} | UNNORMALIZED
    plan = ppo_plan(CARTPOLE, trials=trials, steps=steps, sampler="random", pruner="none", **keys)
    lists = []

    def ours(workers: int) -> int:
        lists.append(our_search(plan, workers))
        assert lists[-1] == lists[0]
        return len(lists[-1])

    runs = {
        "Ours, one worker": lambda: ours(1),
        "Ours, two workers": lambda: ours(2),
        "Zoo": lambda: zoo_search(exp_manager, plan.settings, lists[0]),
    }
    medians = rates(runs, rounds)
    header("Tuner", f"Seconds for {trials} trials", "Trials an hour", "x zoo", "x one worker")
    for name, rate in sorted(medians.items(), key=lambda item: item[1]):
        ratios = (f"{rate / medians[other]:.2f}" for other in ("Zoo", "Ours, one worker"))
        row([name, f"{trials / rate:.1f}", f"{3600 * rate:,.0f}", *ratios])


def spend(plan: StudyPlan, out: Path, budget: int) -> dict[str, Any]:
    """Search until `budget` whole runs' worth of steps is spent, so pruning buys more trials."""
    trials, spent = 0, 0.0
    while spent <= budget - 1:
        plan = replace(plan, trials=trials + int(budget - spent))
        with Session(plan, out, workers=2, progress=False).searched() as (study, _):
            done = study.get_trials(deepcopy=False, states=COUNTED)
        trials = len(done)
        spent = sum(trial.last_step or 1 for trial in done) / plan.evaluations
    verdict = Session(plan, out, workers=2, progress=False).run().verdict
    return {"trials": trials} | asdict(verdict)


def quality(out: Path, budget: int, steps: int, test_seeds: int, seed: int) -> None:
    """On one env, every contender is tested on the same held-out seeds."""
    keys = {"steps": steps, "seed": seed, "test_seeds": test_seeds, "n_envs": 4, "episodes": 3}
    keys |= {"finalists": 2, "finalist_seeds": 2}
    header("Env", "Score", "Sampler", "Pruner", "Trials", "Tuned", "Defaults", "Gain")
    for env, objective in OBJECTIVES.items():
        for sampler, pruner in CONTENDERS:
            folder = out / f"{budget}x{steps}-{test_seeds}-{seed}" / f"{env}-{sampler}-{pruner}"
            if not (saved := folder / "result.json").exists():
                plan = ppo_plan(env, objective=objective, sampler=sampler, pruner=pruner, **keys)
                write_file(saved, json.dumps(spend(plan, folder, budget)))
            result = json.loads(saved.read_text())
            scores = (Estimate(**result[key]) for key in ("tuned", "defaults", "gain"))
            row([env, objective, sampler, pruner, result["trials"], *scores])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    options: dict[Any, dict[str, Any]] = {
        speed: {"trials": 20, "steps": 20_000, "rounds": 2},
        quality: {"out": Path("runs/tuning-quality"), "budget": 24, "steps": 16_384}
        | {"test_seeds": 8, "seed": 0},
    }
    for run, defaults in options.items():
        command = commands.add_parser(run.__name__, help=run.__doc__)
        command.set_defaults(run=run)
        for name, default in defaults.items():
            command.add_argument(f"--{name.replace('_', '-')}", type=type(default), default=default)
    arguments = vars(parser.parse_args())
    torch.set_num_threads(1)
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    PPO("MlpPolicy", CARTPOLE, n_steps=64).learn(64)  # Torch's lazy imports are timed for no one.
    arguments.pop("run")(**arguments)


if __name__ == "__main__":
    main()
