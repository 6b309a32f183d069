"""Runs each suite in a pytest of its own. Arguments go to pytest: `-k save_load -x`."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.upstream.sources import fetch
from tests.upstream.suites import SUITES

ROOT = Path(__file__).resolve().parents[2]


def run(package: str, arguments: list[str]) -> int:
    tests = fetch(package, ROOT / ".cache" / "upstream") / "tests"
    command = [sys.executable, "-m", "pytest", str(tests), "-q", "-p", "no:cacheprovider"]
    command += ["-p", "tests.upstream.plugin", f"--replace-in={package}", *arguments]
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    with tempfile.TemporaryDirectory() as scratch:  # Some tests write where they are run.
        return subprocess.run(
            command, cwd=scratch, env=os.environ | {"PYTHONPATH": path}
        ).returncode


if __name__ == "__main__":
    codes = {run(package, sys.argv[1:]) for package in SUITES}
    # `-k` may match in one suite alone. Without it, an empty suite fails for its count.
    sys.exit(codes - {pytest.ExitCode.NO_TESTS_COLLECTED} != {pytest.ExitCode.OK})
