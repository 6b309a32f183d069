"""The options that commands share for changing settings."""

import argparse
from pathlib import Path
from typing import Any

from pg_plugins.runs.folder import settings_beside
from pg_plugins.runs.settings import ALGORITHMS, Settings, read_settings
from pg_plugins.runs.yaml_data import parse_yaml


def path(text: str) -> Path:
    """A path with `~` expanded, which the shell does not do in `--out=~/run`."""
    return Path(text).expanduser()


def add_settings_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--algo", metavar="NAME", help=f"algorithm: {', '.join(ALGORITHMS)}, or module.Name"
    )
    parser.add_argument("--env", metavar="ID", help="Gymnasium env, such as CartPole-v1")
    parser.add_argument(
        "--set",
        metavar="KEY=VALUE",
        action="append",
        default=[],
        help="change a setting; KEY may be dotted, VALUE is YAML; repeat for more",
    )


def overrides(arguments: argparse.Namespace, *flags: str) -> list[tuple[str, Any]]:
    """The (dotted key, value) pairs of `--set`, then those of the named flags that were given."""
    given = [(flag, getattr(arguments, flag)) for flag in flags]
    return [*map(_assignment, arguments.set), *(pair for pair in given if pair[1] is not None)]


def model_settings(model: Path, changes: list[tuple[str, Any]]) -> Settings:
    """The settings beside a model, with `changes`, which must name what is missing without them."""
    config = settings_beside(model)
    if config is None and not dict(changes).keys() >= {"algo", "env"}:
        raise ValueError(f"{model} has no settings.yaml beside it: pass --algo and --env")
    return read_settings(config, changes)


def _assignment(text: str) -> tuple[str, Any]:
    key, _, value = text.partition("=")
    if not value.strip():
        raise ValueError(f"--set takes KEY=VALUE, not {text!r}")
    return key.strip(), parse_yaml(value, f"--set {key}")
