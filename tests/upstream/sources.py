"""Fetches the tests of an installed package from its source release."""

import subprocess
import sys
import tarfile
import tempfile
from importlib.metadata import version
from pathlib import Path


def fetch(package: str, cache: Path) -> Path:
    """A folder with the release's tests and pytest settings, and without its code."""
    release = cache / f"{package}-{version(package)}"
    if release.exists():
        return release
    cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache) as work:
        # Without isolation, pip reads the metadata with the setuptools that is already here.
        options = ["--quiet", "--no-deps", "--no-binary", ":all:", "--no-build-isolation"]
        pip = [sys.executable, "-m", "pip", "download", *options, "--dest", work]
        subprocess.run([*pip, f"{package}=={version(package)}"], check=True)
        wanted = (f"{release.name}/tests/", f"{release.name}/pyproject.toml")
        with tarfile.open(Path(work, f"{release.name}.tar.gz")) as archive:
            members = [member for member in archive if member.name.startswith(wanted)]
            archive.extractall(work, members, filter="data")
        Path(work, release.name).rename(release)
    return release
