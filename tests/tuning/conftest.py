import multiprocessing
from unittest.mock import Mock

import pytest

from pg_plugins import A2C
from pg_plugins.tuning import report, search, session, storage


@pytest.fixture(scope="session", autouse=True)
def warm_imports():
    """Torch imports much on first use. Forked workers inherit what is done here."""
    A2C("MlpPolicy", "CartPole-v1").learn(10)


@pytest.fixture
def no_report(monkeypatch):
    monkeypatch.setattr(session, "report_html", lambda *arguments: "")


@pytest.fixture
def no_figures(monkeypatch):
    """Leaves a report its text and tables. Drawing the figures takes most of its time."""
    monkeypatch.setattr(report, "figures", Mock())
    monkeypatch.setattr(report, "image", lambda *arguments: "")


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
