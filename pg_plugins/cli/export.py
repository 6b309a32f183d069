"""Write a model's deterministic policy to an ONNX file."""

import argparse
import sys
from contextlib import closing

from pg_plugins.cli.options import add_settings_options, model_settings, overrides, path
from pg_plugins.runs.folder import model_at


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="RUN", type=path, help="a run's or study's folder, or a zip file")
    add("--out", metavar="FILE", type=path, required=True, help="the .onnx file to write")
    add_settings_options(parser)
    add("--trust", action="store_true", help="let the model file run the code that it holds")


def run(arguments: argparse.Namespace) -> None:
    file = model_at(arguments.model)
    settings = model_settings(file, [("device", "cpu"), *overrides(arguments, "algo", "env")])

    from pg_plugins.exporting import write_onnx
    from pg_plugins.runs.envs import make_envs
    from pg_plugins.runs.models import load_model

    # The model file does not say how the env lays out its images, or what wraps it.
    with closing(make_envs(settings)) as env:
        model = load_model(file, settings, env, arguments.trust)
        exported = write_onnx(model, arguments.out)  # type: ignore[arg-type]
    print(f"Wrote {arguments.out}, which agrees with `predict` of {file}\n{exported.table}")
    for note in exported.notes:
        print(note, file=sys.stderr)
