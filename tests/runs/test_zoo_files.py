"""The RL Baselines3 Zoo's hyperparameter files, as they are installed."""

import re
from contextlib import closing
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import pytest
import yaml
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from torch import nn

from pg_plugins.runs.envs import make_envs
from pg_plugins.runs.models import build_model, constructor_arguments
from pg_plugins.runs.own_code import OwnCode
from pg_plugins.runs.python_data import parse_python
from pg_plugins.runs.settings import read_settings

ZOO = Path(find_spec("rl_zoo3").origin).parent / "hyperparams"


def entry(algo, env, *overrides):
    return read_settings(ZOO / f"{algo}.yml", [("env", env), *overrides])


@pytest.mark.parametrize("algo", ["ppo", "a2c", "trpo", "ppo_lstm"])
def test_entries_mean_what_they_do_to_the_zoo(algo):
    entries = yaml.safe_load((ZOO / f"{algo}.yml").read_text())
    for key in [*entries][::3] + ["atari"] * ("atari" in entries):
        theirs = entries[key]
        ours = entry(algo, {"atari": "ALE/Pong-v5", "default": "FrozenLake-v1"}.get(key, key))
        arguments = constructor_arguments(ours)
        names = {"nn": nn, "RMSpropTFLike": RMSpropTFLike}
        assert arguments.get("policy_kwargs") == eval(theirs.get("policy_kwargs", "None"), names)
        assert (ours.steps, ours.n_envs) == (theirs["n_timesteps"], theirs.get("n_envs", 1))
        assert ours.frame_stack == theirs.get("frame_stack")
        assert arguments.get("normalize_rewards", False) == bool(theirs.get("normalize"))


@pytest.mark.parametrize(
    ("algo", "env", "shape"),
    [
        ("a2c", "PongNoFrameskip-v4", (4, 84, 84)),
        ("trpo", "Pendulum-v1", (3,)),
        ("ppo_lstm", "CartPole-v1", (4,)),
    ],
)
def test_an_entry_trains(algo, env, shape):
    small = [("n_envs", 1), ("n_steps", 8), ("trace", False)]
    settings = entry(algo, env, *small, *[("batch_size", 8)] * (algo != "a2c"))
    with closing(make_envs(settings)) as envs:
        model = build_model(settings, envs).learn(8)
    assert (model.observation_space.shape, model.num_timesteps) == (shape, 8)


def test_another_packages_wrapper_needs_its_import():
    settings = entry("ppo", "CarRacing-v3")
    assert (settings.arguments["normalize_observations"], settings.frame_stack) == (False, 2)
    with OwnCode().active(), pytest.raises(ValueError, match=r"add --import rl_zoo3\.wrappers"):
        make_envs(replace(settings, n_envs=1))


def test_overrides_reach_into_the_zoos_text():
    changes = ("policy_kwargs.log_std_init", 1), ("normalize", False), ("n_timesteps", 5)
    settings = entry("ppo", "MountainCarContinuous-v0", *changes)
    assert settings.arguments["policy_kwargs"] == {"log_std_init": 1, "ortho_init": False}
    assert (settings.steps, settings.arguments["normalize_observations"]) == (5, False)


def test_monitor_kwargs_reach_the_monitor():
    settings = entry("a2c", "FrozenLake-v1", ("monitor_kwargs", "dict(info_keywords=('prob',))"))
    with closing(make_envs(settings, 1)) as envs:
        envs.reset()
        while "episode" not in (info := envs.step([1])[3][0]):
            pass
    assert info["episode"]["prob"] == pytest.approx(1 / 3)


def test_a_fallback_is_announced(capsys):
    assert entry("ppo", "Hopper-v5").arguments == {}
    assert re.search("'default' .* has one for Hopper-v4", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("A-v0: {n_timesteps: 1}", "no entry for CartPole-v1"),
        ("CartPole-v1:", "must hold `name: value` pairs"),
        ("default: {n_timesteps: 1, steps: 2}", "keep one"),
        ("default: {normalize: 'dict(clip_obs=5)'}", "not 'clip_obs'"),
        ("default: {normalize: ture}", "normalize must be true"),
        ("default: {policy_kwargs: 'dict(a=1'}", "policy_kwargs: '(' was never closed"),
    ],
)
def test_mistakes_are_named(tmp_path, text, message):
    (file := tmp_path / "ppo.yml").write_text(text)
    with pytest.raises(ValueError, match=re.escape(message)):
        read_settings(file, [("env", "CartPole-v1")])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("dict(a=open('{file}', 'w'))", "never run"),
        ("dict(a=[open('{file}', 'w') for _ in 'x'])", "never run"),
        ("dict(**dict(a=1))", "never run"),
        ("dict(a=().__class__)", "never run"),
        ("dict(a=9**9**9)", "never run"),
        ("dict(a=1, a=2)", "'a'"),
        ("[" * 30 + "]" * 30, "nested"),
        ("[" * 2000 + "]" * 2000, "nested"),
        ("-" * 4000 + "1", "nested"),
        ("a" + ".a" * 2000, "nested"),
        ("[" + "1," * 9000 + "]", "longer than"),
    ],
    ids=lambda text: text[:12],
)
def test_python_text_is_never_run(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        parse_python(text.format(file=tmp_path / "ran"), "policy_kwargs")
    assert not (tmp_path / "ran").exists()
