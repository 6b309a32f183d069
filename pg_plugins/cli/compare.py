"""Compare runs across their seeds, in a table and on a page."""

import argparse
from pathlib import Path

from pg_plugins.cli.options import path
from pg_plugins.runs.files import write_file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("runs", metavar="DIR", type=path, nargs="+", help="a run, a folder of runs, or a zip file")
    add("--out", metavar="FILE", type=path, help="also write a page to this .html file")


def run(arguments: argparse.Namespace) -> None:
    if arguments.out:
        _check_out(arguments.out.resolve())

    from pg_plugins.comparing.groups import groups_by_env
    from pg_plugins.comparing.report import report_html, report_text
    from pg_plugins.comparing.runs import read_runs
    from pg_plugins.comparing.tables import ranked

    envs = {env: ranked(groups) for env, groups in groups_by_env(read_runs(arguments.runs)).items()}
    print(report_text(envs))
    if arguments.out:
        write_file(arguments.out, report_html(envs))
        print(f"\nWrote {arguments.out}")


def _check_out(out: Path) -> None:
    """No file of a run ends in .html, and only one of a study does."""
    if out.is_dir() or out.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"--out must be a file whose name ends in .html, not {out}")
    if out.name.lower() == "report.html" and out.with_name("study.yaml").exists():
        raise ValueError(f"{out} is the study's own report. Choose another name with --out")
