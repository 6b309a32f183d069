"""The `pg-plugins` command. Commands import torch only when they run, so `--help` is instant."""

import argparse
import re
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from pg_plugins import __version__
from pg_plugins.cli import compare, evaluate, export, train, tune
from pg_plugins.runs.own_code import OwnCode

_PROGRAM = "pg-plugins"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        message = re.sub(r"://\S+", "://...", message)  # A misplaced URL may hold a password.
        self.exit(2, f"{_PROGRAM}: error: {message} (see {self.prog} --help)\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog=_PROGRAM, description="Train, evaluate and tune policy-gradient agents.")
    parser.add_argument("--version", action="version", version=f"{_PROGRAM} {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in (train, evaluate, tune, compare, export):
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.add_argument(
            "--import",
            dest="imports",
            metavar="FILE_OR_MODULE",
            action="append",
            default=[],
            help="import your code, so that settings can name it as module.Name; repeat for more",
        )
        command.add_argument("--traceback", action="store_true", help="show where an error arose")
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    arguments = _parser().parse_args(argv)
    try:
        with OwnCode.of(arguments.imports).active():
            arguments.run(arguments)
    except KeyboardInterrupt as stop:
        print(f"Interrupted: {stop}" if str(stop) else "Interrupted", file=sys.stderr)
        return getattr(stop, "status", 128 + signal.SIGINT)
    except (ValueError, OSError, ImportError) as error:
        if arguments.traceback:
            raise
        print(f"{_PROGRAM}: error:", *_describe(error).split(), file=sys.stderr)
        return 1
    return 0


def _describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error)
