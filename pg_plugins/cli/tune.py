"""Search for an algorithm's best settings, or carry on with a study that was stopped."""

import argparse

from pg_plugins.cli.options import add_settings_options, overrides, path
from pg_plugins.runs.settings import Settings, read_settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings_options(parser)
    add = parser.add_argument
    add("--trials", metavar="N", help="completed and pruned trials in all (default: 100)")
    add("--steps", metavar="N", help=f"env steps of each run (default: {Settings.steps})")
    add("--seed", metavar="S", help="seeds the sampler and the runs (default: 0)")
    add("--config", metavar="FILE", type=path, help="a YAML study, which other options override")
    add("--workers", metavar="N", type=int, default=1, help="processes (default: %(default)s)")
    add("--out", metavar="DIR", type=path, required=True, help="the study's folder")
    add("--storage", metavar="URL", help="an Optuna database (default: DIR/study.db)")
    add("--name", default="pg-plugins", help="the study's name in it (default: %(default)s)")


def run(arguments: argparse.Namespace) -> None:
    flags = ("algo", "env", "steps", "seed", "trials")
    settings = read_settings(arguments.config, overrides(arguments, *flags))

    from pg_plugins.tuning.plan import StudyPlan
    from pg_plugins.tuning.session import Session

    plan = StudyPlan.from_settings(settings)
    result = Session(
        plan, arguments.out, arguments.workers, arguments.storage, arguments.name
    ).run()
    print(result.verdict)
    print("Files:")
    for name in ("report", "verdict", "best", "zoo", "model"):
        print(f"  {name:<10}{getattr(result.folder, name)}")
