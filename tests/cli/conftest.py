import pytest

from pg_plugins.cli import main
from pg_plugins.presets import catalog
from pg_plugins.runs.curve import draw_curve


@pytest.fixture
def presets(tmp_path_factory, monkeypatch):
    """An empty folder in place of the shipped presets."""
    monkeypatch.setattr(catalog, "FOLDER", tmp_path_factory.mktemp("presets"))
    return catalog.FOLDER


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys, presets, no_curve):
    """Runs the command in an empty folder, checks its status and returns what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        actual = main([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        assert actual == status, printed.err
        return printed

    return run


@pytest.fixture
def no_curve(monkeypatch):
    """Drawing takes longer than a tiny run."""
    monkeypatch.setattr("pg_plugins.runs.training.draw_curve", lambda *_: None)


@pytest.fixture
def draws_curve(monkeypatch, no_curve):
    monkeypatch.setattr("pg_plugins.runs.training.draw_curve", draw_curve)


@pytest.fixture
def always_evaluates(monkeypatch):
    """There is time for an evaluation after every update."""
    monkeypatch.setattr("pg_plugins.runs.best.Budget.allowance", lambda *_: 1e9)
