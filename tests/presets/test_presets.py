"""Matching and overriding, on presets that are written here."""

import signal
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import FrameStackObservation, TransformObservation
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

from pg_plugins import PPO, preset
from pg_plugins.presets.api import with_preset
from pg_plugins.runs.yaml_data import dump_yaml, read_yaml
from tests.cli.helpers import logged_steps
from tests.cli.test_train import at_step

TUNED = {
    "algo": "ppo",
    "steps": 256,
    "n_envs": 2,
    "n_steps": 32,
    "batch_size": 32,
    "n_epochs": 1,
    "gamma": 0.9,
    "learning_rate": {"start": 0.002, "end": 0},
    "normalize_observations": True,
    "normalize_rewards": True,
    "policy_kwargs": {"net_arch": [8], "activation_fn": "ReLU"},
}
SDE = TUNED | {"use_sde": True, "policy_kwargs": {"log_std_init": -1}}
RUN = Path("run")
TRAIN = ["train", "--algo", "ppo", "--env", "CliCountdown-v0"]
gym.register("presets/CartPole-v1", gym.spec("CartPole-v1").entry_point)


@pytest.fixture(autouse=True)
def files(presets):
    for name, data in {
        "cartpole": TUNED | {"env": "CartPole-v1"},
        "clicountdown": TUNED | {"env": "CliCountdown-v0"},
        "discrete": TUNED,
        "continuous": SDE,
    }.items():
        (presets / f"ppo-{name}.yaml").write_text(dump_yaml(data))


def seeing(space):
    return TransformObservation(gym.make("CartPole-v1"), lambda _: space.sample(), space)


IMAGE = spaces.Box(0, 255, (36, 36, 1), np.uint8)


@pytest.mark.parametrize(
    ("env", "name"),
    [
        (lambda: "CartPole-v1", "ppo-cartpole"),
        (lambda: "gymnasium.envs:CartPole-v1", "ppo-cartpole"),
        (lambda: gym.make("CartPole-v1", sutton_barto_reward=True), "ppo-cartpole"),
        (lambda: gym.make_vec("CartPole-v1", 4), "ppo-cartpole"),
        (lambda: VecNormalize(make_vec_env("CartPole-v1", 3)), "ppo-cartpole"),
        (lambda: "presets/CartPole-v1", "ppo-discrete"),
        (lambda: FrameStackObservation(gym.make("CartPole-v1"), 2), "ppo-discrete"),
        (lambda: "FrozenLake-v1", "ppo-discrete"),
        (lambda: "Blackjack-v1", "ppo-discrete"),
        (lambda: "Pendulum-v1", "ppo-continuous"),
        (lambda: "CliCrane-v0", "ppo-continuous"),
        (lambda: seeing(IMAGE), None),
        (lambda: seeing(spaces.Dict(camera=IMAGE, gear=spaces.Discrete(2))), None),
    ],
)
def test_an_env_gets_a_preset_that_trains_on_it(env, name):
    small = {} if name else {"n_steps": 8, "batch_size": 8, "n_epochs": 1}
    tuned = preset("ppo", env(), **small)
    model = tuned.build().learn(1)
    assert (tuned.name, model.gamma) == (name, 0.9 if name else 0.99)
    assert model.n_envs == tuned.n_envs


def test_another_version_of_an_env_gets_its_preset():
    with pytest.warns(DeprecationWarning, match="out of date"):
        test_an_env_gets_a_preset_that_trains_on_it(lambda: "CartPole-v0", "ppo-cartpole")


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"n_envs": 1}, {"n_steps": 64, "batch_size": 32}),
        ({"n_envs": "3"}, {"n_steps": 21, "batch_size": 21}),
        ({"n_envs": 64}, {"n_steps": 16, "batch_size": 32}),
        ({"n_envs": 4, "n_steps": 10}, {"n_steps": 10, "batch_size": 40}),
        ({"n_envs": 1, "batch_size": 5}, {"n_steps": 64, "batch_size": 5}),
        ({"steps": "1e3"}, {"steps": 1000, "n_envs": 2}),
        ({"learning_rate": 0.1}, {"learning_rate": 0.1}),
        ({"learning_rate": {"start": 0.1}}, {"learning_rate": {"start": 0.1, "end": 0}}),
        ({"policy": "LinearPolicy"}, {"policy_kwargs": None, "gamma": 0.9}),
        (
            {"policy_kwargs": {"net_arch": [4]}},
            {"policy_kwargs": {"net_arch": [4], "activation_fn": "ReLU"}},
        ),
        ({"env": "Pendulum-v1", "distribution": "beta"}, {"use_sde": None}),
    ],
)
def test_the_preset_gives_way(given, expected):
    data = with_preset({"algo": "ppo", "env": "CartPole-v1"} | given)[0].to_data()
    assert {key: data.get(key) for key in expected} == expected


def test_python_objects_are_taken_as_changes():
    mine = type("Mine", (PPO,), {})
    changes = {"learning_rate": lambda left: 0.5, "policy_kwargs": {"activation_fn": nn.ELU}}
    model = preset(mine, gym.make("CartPole-v1"), seed=3, **changes).build()
    linear, activation = model.policy.mlp_extractor.policy_net
    assert (type(model), model.seed, model.n_steps, model.lr_schedule(1)) == (mine, 3, 64, 0.5)
    assert (linear.out_features, type(activation)) == (8, nn.ELU)
    with pytest.raises(ValueError, match="pass an env id"):
        preset(PPO, gym.make("CartPole-v1"), n_envs=4)


def test_train_uses_the_preset_and_says_so(cli):
    assert "Using the preset ppo-clicountdown" in cli(*TRAIN, "--out", RUN).err
    assert logged_steps(RUN) == [64, 128, 192, 256]
    assert "the algorithm's defaults" in cli(*TRAIN, "--algo", "a2c", "--steps", 5).err


@pytest.mark.parametrize("option", [["--no-preset"], ["--config", "mine.yaml"]])
def test_no_preset_lies_under_a_config(cli, option):
    Path("mine.yaml").write_text("n_epochs: 1")
    printed = cli(*TRAIN, *option, "--set", "n_steps=64", "--steps", 1, "--out", RUN)
    saved = read_yaml(RUN / "settings.yaml")
    assert (saved["gamma"], saved["n_envs"]) == (0.99, 1)
    assert "preset" not in printed.err


@pytest.mark.parametrize("out", [[], ["--out", "runs/ppo-CliCountdown-v0-1"]])
def test_a_stopped_run_resumes_though_its_preset_has_changed(cli, presets, monkeypatch, out):
    folder = Path("runs/ppo-CliCountdown-v0-1")
    at_step(monkeypatch, 150, lambda: signal.raise_signal(signal.SIGINT))
    cli(*TRAIN, *out, status=130)
    changed = TUNED | {"env": "CliCountdown-v0", "n_envs": 4, "steps": 128}
    (presets / "ppo-clicountdown.yaml").write_text(dump_yaml(changed))
    for other in (["--no-preset"], ["--set", "gamma=0.5"], ["--seed", 1]):
        assert "holds a run whose" in cli(*TRAIN, *other, "--out", folder, status=1).err
    assert "Resuming from step 128" in cli(*TRAIN, *out, "--set", "device=cpu").err
    assert logged_steps(folder) == [64, 128, 192, 256]


@pytest.mark.parametrize(
    ("given", "halfway"), [({"start": 0.1}, 0.05), ({"end": 0.004}, 0.003), ("lin_0.2", 0.1)]
)
def test_python_takes_a_schedule_as_yaml_writes_it(given, halfway):
    rate = preset("ppo", "CartPole-v1", learning_rate=given).arguments["learning_rate"]
    assert rate(0.5) == pytest.approx(halfway)
