"""Train an agent, or resume a run that was stopped."""

import argparse

from pg_plugins.cli.options import add_settings_options, overrides, path
from pg_plugins.runs.settings import Settings, read_data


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


def run(arguments: argparse.Namespace) -> None:
    given = read_data(arguments.config, overrides(arguments, "algo", "env", "steps", "seed"))
    settings, request = Settings.from_data(given), None

    from pg_plugins.presets.api import with_preset
    from pg_plugins.runs.training import PresetRequest, train

    if not (arguments.config or arguments.no_preset):
        settings, match = with_preset(given)
        advice = " (--no-preset turns it off)" if match.name else ""
        request = PresetRequest(Settings.from_data(given).only(given), match.note + advice)
    folder, score = train(settings, arguments.out, request)
    print(score)
    for name in ("model", "settings", "log", "curve"):
        print(f"  {name:<10}{getattr(folder, name)}")
