"""The benchmark of several cores runs, and compares with the better peer."""

from benchmarks import cores
from benchmarks.cases import Options


def test_a_training_row(monkeypatch):
    monkeypatch.setattr(cores, "N_ENVS", 2)
    settings = {"n_steps": 8, "batch_size": 16, "n_epochs": 1}
    result = cores.measure_training("CartPole-v1", settings, 1e9, Options(rounds=1, seconds=0))
    ours, dummy, subprocesses = result.figures["per_second"].values()
    assert result.figures["ratio"] == ours / max(dummy, subprocesses)
    assert result.met is False
