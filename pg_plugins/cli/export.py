"""Write a model's deterministic policy to an ONNX file."""

import argparse
import re
import sys
from contextlib import closing
from dataclasses import replace

from pg_plugins.cli.options import add_settings_options, overrides, path
from pg_plugins.runs.folder import BEST_SETTINGS, RunFolder
from pg_plugins.runs.settings import read_settings

_PYTHON_ADVICE = r"Give `load` a replacement .* trust=True"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="RUN", type=path, help="a run's or study's folder, or a zip file")
    add("--out", metavar="FILE", type=path, required=True, help="the .onnx file to write")
    add_settings_options(parser)
    add("--trust", action="store_true", help="let the model file run the code that it holds")


def run(arguments: argparse.Namespace) -> None:
    is_folder = arguments.model.is_dir()
    folder = RunFolder(arguments.model if is_folder else arguments.model.parent)
    file = folder.model if is_folder else arguments.model
    if not file.is_file():
        inner = min(arguments.model.glob(f"*/{folder.model.name}"), default=None)
        hint = f": name one run, such as {inner.parent}" if inner else ""
        raise ValueError(f"there is no model at {file}{hint}")
    config = next((f for f in (folder.settings, folder.path / BEST_SETTINGS) if f.exists()), None)
    if config is None and not (arguments.algo and arguments.env):
        raise ValueError(f"{file} has no {folder.settings.name} beside it: pass --algo and --env")
    settings = read_settings(config, [("device", "cpu"), *overrides(arguments, "algo", "env")])

    from pg_plugins.exporting import write_onnx
    from pg_plugins.runs.envs import make_envs
    from pg_plugins.runs.models import load_model

    # The model file does not say how the env lays out its images, or what wraps it.
    with closing(make_envs(replace(settings, n_envs=1))) as env:
        try:
            model = load_model(file, settings, env, arguments.trust)
        except ValueError as error:
            raise ValueError(re.sub(_PYTHON_ADVICE, "Pass --trust", str(error))) from error
        exported = write_onnx(model, arguments.out)  # type: ignore[arg-type]
    print(f"Wrote {arguments.out}, which agrees with `predict` of {file}\n{exported.table}")
    for note in exported.notes:
        print(note, file=sys.stderr)
