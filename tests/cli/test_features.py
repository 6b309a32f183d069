"""Masks, memory, mixed actions, Beta policies and chosen keys, from the command line."""

import signal
from itertools import count
from pathlib import Path

import pytest
import sb3_contrib
from gymnasium import make

import pg_plugins
from pg_plugins.runs.yaml_data import read_yaml
from tests.cli.helpers import Countdown, log_column, logged_steps

RUN = Path("run")
SHORT = ["--set", "n_steps=20", "--set", "batch_size=20", "--set", "n_epochs=1"]
SMALL_MEMORY = "policy_kwargs={lstm_hidden_size: 4, net_arch: [4]}"
EVERYTHING = f"""
env: CliCrane-v0
policy: MultiInputGruPolicy
use_masking: true
distribution: beta
actor_keys: [seen]
critic_keys: [seen, hidden]
{SMALL_MEMORY.replace("=", ": ")}
"""


@pytest.mark.parametrize(
    ("algo", "more"),
    [
        ("maskableppo", []),
        ("ppo", ["--set", "use_masking=true"]),
        ("ppo_lstm", ["--set", "use_masking=true", "--set", SMALL_MEMORY]),
    ],
)
def test_training_scoring_and_videos_take_only_legal_actions(cli, algo, more):
    command = ["train", "--algo", algo, "--env", "CliGates-v0", *SHORT, *more, "--steps", 40]
    assert "Mean return 5.00 +/- 0.00" in cli(*command, "--out", RUN).out
    assert log_column(RUN, "rollout/ep_rew_mean") == [5, 5]
    assert "Mean return 5.00 +/- 0.00" in cli("evaluate", RUN, "--stochastic").out
    pytest.importorskip("moviepy")
    assert "Mean return 5.00 +/- 0.00" in cli("evaluate", RUN, "--video", "gates.mp4").out
    assert Path("gates.mp4").stat().st_size > 0


def test_a_file_of_sb3_contribs_is_scored_with_masks(cli):
    sb3_contrib.MaskablePPO("MlpPolicy", make("CliGates-v0")).save("stock")
    printed = cli("evaluate", "stock.zip", "--algo", "maskableppo", "--env", "CliGates-v0")
    assert "Mean return 5.00 +/- 0.00" in printed.out


@pytest.mark.parametrize("algo", ["ppo", "recurrentppo", "trpo", "reinforce"])
def test_a_run_with_every_feature_stops_and_resumes(cli, monkeypatch, algo):
    sizes = "n_episodes: 4" if algo == "reinforce" else "n_steps: 20\nbatch_size: 20"
    Path("all.yaml").write_text(EVERYTHING + sizes)
    command = ["train", "--algo", algo, "--config", "all.yaml", "--steps", 60, "--out", RUN]
    steps = count(1)
    monkeypatch.setattr(
        Countdown, "on_step", lambda _: next(steps) == 30 and signal.raise_signal(signal.SIGINT)
    )
    cli(*command, status=130)
    printed = cli(*command)
    assert "Resuming from step 20" in printed.err
    assert "Mean return 5.00 +/- 0.00" in printed.out
    assert logged_steps(RUN) == [20, 40, 60]
    assert log_column(RUN, "rollout/ep_rew_mean") == [5, 5, 5]

    model = getattr(pg_plugins, pg_plugins.ALGORITHMS[algo]).load(RUN / "model.zip")
    action, (hidden, _) = model.predict({"seen": [1.0]}, action_masks={"gate": [0, 0, 1]})
    assert (action["gate"], hidden.shape, model.distribution) == (2, (1, 1, 4), "beta")


@pytest.mark.parametrize(
    ("env", "policy"), [("CliGates-v0", "MlpLstmPolicy"), ("CliCrane-v0", "MultiInputLstmPolicy")]
)
def test_recurrent_ppo_gets_a_recurrent_policy(cli, env, policy):
    options = ["--env", env, *SHORT, "--set", SMALL_MEMORY, "--steps", 1, "--out", RUN]
    cli("train", "--algo", "RecurrentPPO", *options)
    assert read_yaml(RUN / "settings.yaml")["policy"] == policy


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--algo maskableppo --env CartPole-v1", "no `action_masks()` method"),
        ("--algo maskableppo --env Pendulum-v1", "only supports Discrete"),
        ("--algo ppo_lstm --env CartPole-v1 --set policy=MlpPolicy", "MlpPolicy"),
        ("--algo ppo_lstm --env CartPole-v1 --set policy_kwargs.shared_lstm=nope", "true or false"),
        ("--algo a2c --env CliCrane-v0 --set actor_keys=[sene]", "['hidden', 'seen']"),
    ],
)
def test_a_feature_that_does_not_fit_is_named(cli, options, cause):
    assert cause in cli("train", *options.split(), "--out", RUN, status=1).err
    assert not (RUN / "settings.yaml").exists()
