"""Starting a run from another's model."""

import signal
from pathlib import Path

import pytest
import stable_baselines3
import torch

from pg_plugins import A2C, PPO
from pg_plugins.runs.yaml_data import read_yaml
from tests.cli.helpers import TINY, Countdown, logged_steps, weights

NEW = Path("new")
TRAIN = ["train", *TINY, "--env", "CliCountdown-v0", "--steps", 32]
FROZEN = ["--set", "learning_rate=0", "--out", NEW]


def test_a_new_run_has_the_weights_statistics_and_network_of_the_old(cli):
    network = "policy_kwargs={net_arch: [8], activation_fn: relu}"
    options = ["--set", "normalize_observations=true", "--set", "normalize_rewards=true"]
    cli(*TRAIN, "--set", network, *options, "--out", "old")
    cli("train", "--from", "old", "--algo", "a2c", "--steps", 5, *FROZEN)
    old, new = PPO.load("old/model.zip"), A2C.load(NEW / "model.zip")
    assert all(map(torch.equal, old.policy.parameters(), new.policy.parameters()))
    assert new.policy.features_extractor.normalizer.parts[0].count == 32 + 5
    assert new._advantage_stage.to_save()["_reward_statistics"]["moments"].count == pytest.approx(
        32 + 5, abs=0.01
    )
    assert (new.num_timesteps, new._n_updates, logged_steps(NEW)) == (5, 1, [5])
    assert read_yaml(NEW / "origin.yaml") == {"model": str(Path("old/model.zip").resolve())}

    for change, message in [
        (["--set", "policy_kwargs.activation_fn=tanh"], "has ReLU at"),
        (["--set", "normalize_observations=false"], "has normalize_observations=True"),
        (["--env", "CartPole-v1"], "of shape [1] where this run has"),
        (["--from", "nowhere"], "no model at nowhere"),
        (["--out", "old", "--steps", 64], "start was from scratch"),
    ]:
        assert message in cli("train", "--from", "old", "--out", "bad", *change, status=1).err
    assert not Path("bad").exists()


def test_a_run_from_a_stock_model_resumes_with_its_own_weights(cli, monkeypatch):
    stock = stable_baselines3.PPO("MlpPolicy", Countdown())
    stock.save("stock.zip")
    command, update = [*TRAIN, "--from", "stock.zip", "--steps", 64, *FROZEN], PPO.train
    with monkeypatch.context() as patch:
        patch.setattr(PPO, "train", lambda m: (signal.raise_signal(signal.SIGINT), update(m)))
        cli(*command, status=130)
    stable_baselines3.PPO("MlpPolicy", Countdown()).save("stock.zip")
    assert "Resuming from step 32" in cli(*command).err
    assert torch.equal(weights(NEW), torch.nn.utils.parameters_to_vector(stock.policy.parameters()))
