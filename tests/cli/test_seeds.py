"""Several seeds of one run."""

import os
import signal
from pathlib import Path

import numpy as np
import pytest
import torch

from pg_plugins import PPO
from pg_plugins.runs.yaml_data import read_yaml
from tests.cli.helpers import TINY, contents, logged_steps, weights

OUT = Path("out")
TRAIN = ["train", *TINY, "--env", "CartPole-v1", "--steps", 64, "--out", OUT]


def test_each_seed_is_an_ordinary_run_and_more_can_be_added(cli):
    cli(*TRAIN, "--seed", 6, "--out", "alone")
    printed = cli(*TRAIN, "--seed", 5, "--seeds", 2, "--workers", 2).out
    assert torch.equal(weights(OUT / "seed-6"), weights(Path("alone")))
    means = [read_yaml(OUT / f"seed-{seed}/result.yaml")["mean_return"] for seed in (5, 6)]
    assert f"Mean return {np.mean(means):.2f} +/- {np.std(means):.2f} (seeds: 2)" in printed

    before = contents(OUT / "seed-5")
    other = cli(*TRAIN, "--seed", 4, "--seeds", 2, "--set", "gamma=0.5", status=1).err
    assert "seed-5 holds a run whose gamma" in other
    assert not (OUT / "seed-4").exists()
    assert "(seeds: 3)" in cli(*TRAIN, "--seed", 4, "--seeds", 3).out
    assert contents(OUT / "seed-5") == before
    assert "holds several seeds" in cli(*TRAIN, status=1).err
    assert "holds a single run" in cli(*TRAIN, "--seeds", 2, "--out", "alone", status=1).err
    assert "such as out/seed-4" in cli("evaluate", OUT, status=1).err


def test_a_signal_to_the_command_saves_the_seeds_which_then_resume(cli, monkeypatch):
    parent, update = os.getpid(), PPO.train

    def signalling(model):
        if model.num_timesteps == 64:
            os.kill(parent, signal.SIGTERM)
        update(model)

    with monkeypatch.context() as patch:
        patch.setattr(PPO, "train", signalling)
        command = [*TRAIN, "--seeds", 2, "--steps", "1e9"]
        assert "The same command resumes them" in cli(*command, status=143).err
        assert not (OUT / "seed-1").exists()
    saved = PPO.load(OUT / "seed-0/model.zip").num_timesteps
    assert saved >= 64

    settings = OUT / "seed-0/settings.yaml"
    settings.write_text(settings.read_text().replace("1000000000", str(saved + 32)))
    cli(*command, "--steps", saved + 32)
    assert logged_steps(OUT / "seed-0")[-1] == logged_steps(OUT / "seed-1")[-1] == saved + 32


def test_a_seed_that_fails_or_is_killed_does_not_stop_the_others(cli, monkeypatch):
    update = PPO.train

    def faulty(model):
        if model.seed == 0:
            raise OSError("the simulator is gone")
        if model.num_timesteps == 64 and not Path("killed").exists():
            Path("killed").touch()
            os._exit(1)
        update(model)

    monkeypatch.setattr(PPO, "train", faulty)
    printed = cli(*TRAIN, "--seeds", 2, status=1)
    assert printed.err.endswith("1 of 2 seeds failed. Seed 0: the simulator is gone\n")
    assert "seed-1: mean return" in printed.out
    assert logged_steps(OUT / "seed-1") == [32, 64]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--seeds", 0], "seeds must be"),
        (["--seeds", 2, "--workers", "many"], "workers must be"),
        (["--workers", 2], "pass --seeds too"),
        (["--seeds", 2, "--seed", 2**32 - 1], "seed must be"),
        (["--seeds", 2, "--no-preset", "--env", "CartPol-v1"], "error: cannot make the env"),
    ],
)
def test_mistakes_are_named(cli, options, message):
    assert message in cli(*TRAIN, *options, status=1).err
    assert not OUT.exists()
