import re

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from torch import nn, optim

from pg_plugins.estimators import GAE
from pg_plugins.runs.models import completed, constructor_arguments
from pg_plugins.runs.named import named_class
from pg_plugins.runs.settings import Settings
from pg_plugins.runs.yaml_data import parse_yaml


def arguments(text):
    return constructor_arguments(Settings("ppo", "CartPole-v1", arguments=parse_yaml(text, "text")))


@pytest.mark.parametrize(
    ("argument", "name", "expected"),
    [
        ("activation_fn", "leaky_relu", nn.LeakyReLU),
        ("activation_fn", "nn.Tanh", nn.Tanh),
        ("optimizer_class", "adamw", optim.AdamW),
        ("optimizer_class", "RMSpropTFLike", RMSpropTFLike),
        ("advantage_class", "gae", GAE),
    ],
)
def test_classes_are_found_by_name(argument, name, expected):
    assert named_class(argument, name) is expected


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("lin_4e-3", [4e-3, 2e-3, 0]),
        ("{start: 4e-3, end: 2e-3}", [4e-3, 3e-3, 2e-3]),
        ("{start: 4e-3, end: 2e-3, end_fraction: 0.5}", [4e-3, 2e-3, 2e-3]),
    ],
)
def test_schedules_run_from_start_to_end(text, values):
    schedule = arguments(f"learning_rate: {text}")["learning_rate"]
    assert [schedule(remaining) for remaining in (1, 0.5, 0)] == pytest.approx(values)


def test_values_take_the_kind_of_their_default():
    text = "{n_steps: 1e3, use_sde: 'false', clip_range_vf: None}"
    expected = {"n_steps": 1000, "use_sde": False, "clip_range_vf": None}
    assert repr(arguments(text)) == repr(expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gamma: 0,99", "gamma must be a number"),
        ("gamma:", "gamma must be a number"),
        ("use_sde: flase", "use_sde must be true or false"),
        ("learning_rate: 'lambda p: p'", "learning_rate must be a number, lin_START"),
        ("learning_rate: {start: 1, ends: 0}", "'ends'"),
        ("learning_rate: {start: 1, end: -1}", "A, B >= 0"),
        ("learning_rate: {start: 1, end: 0, end_fraction: 0}", "end_fraction in (0, 1]"),
        ("policy_kwargs: {activation_fn: os.system}", "unknown activation_fn 'os.system'"),
        ("policy_kwargs: {net_arch: {pi: [8], fv: [8]}}", "'fv'"),
        ("policy_kwargs: {net_arch: [8 8]}", "net_arch must be like"),
        ("policy_kwargs: {ortho_init: nope}", "ortho_init must be true or false"),
        ("_init_setup_model: false", "unknown setting"),
    ],
)
def test_mistakes_are_named(text, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        arguments(text)


@pytest.mark.parametrize(
    ("space", "policy"),
    [
        (spaces.Box(0, 1, (3,)), "MlpPolicy"),
        (spaces.Box(0, 255, (64, 64, 3), np.uint8), "CnnPolicy"),
        (spaces.Dict(a=spaces.Discrete(2)), "MultiInputPolicy"),
    ],
)
def test_the_default_policy_fits_the_observations(space, policy):
    assert completed(Settings("ppo", "A-v0"), space).policy == policy
