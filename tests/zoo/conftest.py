import sys

import gymnasium as gym
import pytest

from pg_plugins import zoo
from pg_plugins.sb3.base import Algorithm


@pytest.fixture(scope="package", autouse=True)
def _registered():
    """Importing the Zoo replaces Gymnasium's `TimeLimit`. Other tests get the real one back."""
    with pytest.MonkeyPatch.context() as patch:
        for module in (gym.wrappers, gym.wrappers.common):
            patch.setattr(module, "TimeLimit", gym.wrappers.TimeLimit)
        zoo.register()
        yield


@pytest.fixture
def run(monkeypatch, tmp_path):
    """Runs a command line in an empty folder, and gives the models that it built."""
    monkeypatch.chdir(tmp_path)
    models, set_up = [], Algorithm._setup_model
    monkeypatch.setattr(Algorithm, "_setup_model", lambda m: (models.append(m), set_up(m)))

    def run(command, *more):
        models.clear()
        monkeypatch.setattr(sys, "argv", ["zoo", *command.split(), *more])
        zoo.main()
        return list(models)

    return run
