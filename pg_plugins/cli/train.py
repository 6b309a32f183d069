"""Train an agent, resume a run that was stopped, or extend one that has finished."""

import argparse
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from pg_plugins.cli.options import add_settings_options, overrides, path
from pg_plugins.runs.folder import RunFolder, model_at, settings_beside
from pg_plugins.runs.settings import (
    RUN_KEYS,
    Settings,
    read_config,
    read_data,
    read_settings,
    whole_number,
)

if TYPE_CHECKING:
    from pg_plugins.runs.request import Request

_COUNTS = {"seeds": (1, 10**4), "workers": (1, 10**4), "env_workers": (1, 10**4)}
# What a model's weights and statistics depend on, and any algorithm takes.
_NETWORK_KEYS = (
    *("policy_kwargs", "use_sde", "variance", "distribution", "use_masking"),
    *("actor_keys", "critic_keys", "normalize_observations", "normalize_rewards"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings_options(parser)
    add = parser.add_argument
    add(
        "--steps",
        metavar="N",
        help=f"env steps in all (default: the preset's, or {Settings.steps})",
    )
    add("--seed", metavar="S", help="random seed (default: drawn, and recorded)")
    add("--config", metavar="FILE", type=path, help="YAML settings, which other options override")
    add("--no-preset", action="store_true", help="start from the defaults, as --config does")
    add("--out", metavar="DIR", type=path, help="the run's folder (default: a new one in runs/)")
    add(
        "--from",
        dest="origin",
        metavar="MODEL",
        type=path,
        help="start from the weights and statistics of this zip file, or this folder's model",
    )
    add("--trust", action="store_true", help="let the file of --from run the code that it holds")
    add("--seeds", metavar="N", help="train N seeds from --seed or 0, each in DIR/seed-S")
    add("--workers", metavar="W", help="seeds to train at a time (default: 1)")
    add(
        "--track",
        action="append",
        default=[],
        type=str.lower,
        choices=["tensorboard", "mlflow", "wandb"],
        help="send the settings, curves and result there; repeat for more",
    )
    add("--env-workers", metavar="N", help="cores for the envs (default: more if safe and quicker)")
    add("--no-eval", action="store_true", help="do not evaluate on the way, or keep a best model")


def run(arguments: argparse.Namespace) -> None:
    changes = overrides(arguments, "algo", "env", "steps", "seed", "env_workers")
    model = arguments.origin and model_at(arguments.origin)
    if model and not arguments.config and (config := settings_beside(model)):
        given = _inherited(config, changes)
    else:
        given = read_data(arguments.config, changes)
    # These two say how to run and not what, so they are not saved and may change at a resume.
    is_distributed, env_workers = given.pop("distributed", False), given.pop("env_workers", None)
    if env_workers is not None:
        env_workers = whole_number("env_workers", env_workers, _COUNTS)
    settings, preset = Settings.from_data(given), None
    seeds, workers = _seeds(arguments, settings)

    from pg_plugins.presets.api import with_preset
    from pg_plugins.ranks import join
    from pg_plugins.runs.origin import Origin
    from pg_plugins.runs.request import Preset, Request

    if is_distributed:
        join()
    if not (arguments.config or arguments.no_preset or model):
        settings, match = with_preset(given)
        advice = " (--no-preset turns it off)" if match.name else ""
        preset = Preset(Settings.from_data(given).only(given), match.note + advice)
    origin = Origin(model, arguments.trust) if model else None
    track, evaluates = tuple(arguments.track), not arguments.no_eval
    request = Request(settings, preset, origin, track, evaluates, env_workers)
    if seeds:
        _train_seeds(request, arguments.out, seeds, workers)
    else:
        _train_one(request, arguments.out)


def _inherited(config: Path, changes: list[tuple[str, Any]]) -> dict[str, Any]:
    """The settings of the run that made a model, as far as they suit the new run."""
    given, data = read_data(config, changes), read_config(config)
    new = Settings.from_data(given)
    old = read_settings(config, [("env", data.get("env") or new.env)])
    dropped = {"seed", "steps", "device"}
    if new.env != old.env:
        dropped.add("env_kwargs")
    if new.algo != old.algo:
        dropped |= data.keys() - {*RUN_KEYS, *_NETWORK_KEYS}
    return read_data(None, [*((k, v) for k, v in data.items() if k not in dropped), *changes])


def _seeds(arguments: argparse.Namespace, settings: Settings) -> tuple[range, int]:
    if arguments.seeds is None:
        if arguments.workers is not None:
            raise ValueError("--workers trains several seeds at a time: pass --seeds too")
        return range(0), 1
    count = whole_number("seeds", arguments.seeds, _COUNTS)
    workers = whole_number("workers", arguments.workers or 1, _COUNTS)
    if arguments.out is None:
        raise ValueError("--seeds needs --out, under which each seed gets a folder")
    first = settings.seed or 0
    whole_number("seed", first + count - 1)
    return range(first, first + count), workers


def _train_one(request: Request, out: Path | None) -> None:
    from pg_plugins.runs.training import train

    if (outcome := train(request, out)) is None:
        return
    print(outcome.score)
    if outcome.best_score:
        print(f"Best model, from step {outcome.best_steps:,}: {str(outcome.best_score).lower()}")
    for line in outcome.diagnosis:
        print(line)
    folder = outcome.folder
    files = {"model": folder.model, "best": folder.best_model, "settings": folder.settings}
    for name, file in (files | {"log": folder.log, "curve": folder.curve}).items():
        if file.exists():
            print(f"  {name:<10}{file}")


def _train_seeds(request: Request, out: Path, seeds: range, workers: int) -> None:
    from pg_plugins.runs.seeds import train_seeds

    reports, means = train_seeds(request, out, seeds, workers), []
    errors = {seed: report for seed, report in reports.items() if isinstance(report, Exception)}
    for seed, report in reports.items():
        if isinstance(report, Exception):
            continue
        folder = RunFolder(out).of_seed(seed)
        result = read_config(folder.result)
        means.append(result["mean_return"])
        best = f", best model {result['best']['mean_return']:.2f}" if "best" in result else ""
        print(f"{folder.path}: mean return {means[-1]:.2f}{best}", *report, sep="\n  ")
    if errors:
        seed, error = next(iter(errors.items()))
        raise ValueError(f"{len(errors)} of {len(seeds)} seeds failed. Seed {seed}: {error}")
    if len(means) > 1:
        spread = fmean([(mean - fmean(means)) ** 2 for mean in means]) ** 0.5
        print(f"Mean return {fmean(means):.2f} +/- {spread:.2f} (seeds: {len(means)})")
