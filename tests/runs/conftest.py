import sys

import gymnasium as gym
import pytest

from pg_plugins.runs.own_code import OwnCode
from tests.runs.own_source import SOURCE


@pytest.fixture
def mine(tmp_path, monkeypatch):
    """The file `mine.py` of a user, not yet imported. Importing it leaves no trace afterwards."""
    monkeypatch.setattr(sys, "path", [*sys.path])
    (file := tmp_path / "mine.py").write_text(SOURCE)
    yield file
    sys.modules.pop("mine", None)
    for name in [name for name in gym.registry if name.startswith("Mine")]:
        del gym.registry[name]


@pytest.fixture
def imported(mine):
    with OwnCode.of([mine]).active():
        yield sys.modules["mine"]
