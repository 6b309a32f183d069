import multiprocessing

import pytest

from pg_plugins import A2C
from pg_plugins.tuning import search, storage


@pytest.fixture(scope="session", autouse=True)
def warm_imports():
    """Torch imports much on first use. Forked workers inherit what is done here."""
    A2C("MlpPolicy", "CartPole-v1").learn(10)


@pytest.fixture
def quick_heartbeats(monkeypatch):
    monkeypatch.setattr(search, "HEARTBEAT_SECONDS", 0.2)
    monkeypatch.setattr(storage, "GRACE_SECONDS", 2)


@pytest.fixture
def in_process():
    """Starts a function in a process of its own, as another command would be."""
    processes = []

    def start(function):
        context = multiprocessing.get_context("fork")
        processes.append(context.Process(target=function))
        processes[-1].start()
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.join()
