"""Train an agent, or resume a run that was stopped."""

import argparse

from pg_plugins.cli.options import add_settings_options, overrides, path
from pg_plugins.runs.settings import Settings, read_settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings_options(parser)
    add = parser.add_argument
    add("--steps", metavar="N", help=f"env steps in all, such as 1e6 (default: {Settings.steps})")
    add("--seed", metavar="S", help="random seed (default: drawn, and recorded)")
    add("--config", metavar="FILE", type=path, help="YAML settings, which other options override")
    add("--out", metavar="DIR", type=path, help="the run's folder (default: a new one in runs/)")


def run(arguments: argparse.Namespace) -> None:
    settings = read_settings(arguments.config, overrides(arguments, "algo", "env", "steps", "seed"))

    from pg_plugins.runs.training import train

    folder, score = train(settings, arguments.out)
    print(score)
    for name in ("model", "settings", "log", "curve"):
        print(f"  {name:<10}{getattr(folder, name)}")
