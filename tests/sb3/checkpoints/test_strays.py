"""A value that the model does not need never stops it from loading."""

import array
import datetime
import enum
import io
import re
import uuid
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from pathlib import PureWindowsPath
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.monitor import Monitor

from pg_plugins.sb3.checkpoints import archive, parsing
from tests.sb3.checkpoints import parts
from tests.sb3.checkpoints.models import PPO, assert_same, predictions, reloaded, tiny


class Sensors(enum.IntFlag):
    POSITION = 1
    SPEED = 2


@dataclass(slots=True, frozen=True)
class Experiment:
    name: str
    repeat: int


class Plain:
    def __init__(self, value):
        self.value = value

    def __eq__(self, other):
        return self.value == other.value


class NoPickle:
    def __deepcopy__(self, memo):
        return self

    def __reduce__(self):
        raise TypeError("it holds a connection")


NOON = datetime.datetime(2024, 2, 29, 12, tzinfo=datetime.UTC)
DATA = {
    "times": [NOON, NOON.date(), NOON.time(), datetime.timedelta(1)],
    "numbers": [Decimal("0.1"), Fraction(1, 3), range(3), 10**5000, ...],
    "flags": [Sensors.POSITION | Sensors.SPEED, Sensors(0)],
    "objects": [Experiment("a", 3), Plain([1]), SimpleNamespace(a=1)],
    "others": [uuid.UUID(int=5), re.compile("a+", re.I), PureWindowsPath("a/b")],
    "buffers": [bytearray(b"ab"), array.array("d", [0.5])],
    "arrays": [
        *(np.array(["2024-02-29"], "M8[D]"), np.timedelta64(3, "s"), np.array(["a", "bc"])),
        *(np.array([(1, [2.0, 3.0])], [("a", "i4"), ("b", "f8", 2)]), np.array([None, "a"])),
        *(np.rec.array([(1, 2.0)], names="a,b"), np.ma.masked_array([1, 2], [0, 1])),
    ],
    "keys like a pickle's": {":serialized:": "text"},
}


@pytest.mark.parametrize("name", DATA)
def test_data_comes_back_from_attributes_and_from_settings(name):
    arguments = {"features_extractor_class": parts.Extractor}
    model = tiny(policy_kwargs=arguments | {"features_extractor_kwargs": {"scale": DATA[name]}})
    model.note = DATA[name]
    loaded = reloaded(model)
    assert_same(loaded.note, DATA[name])
    assert_same(loaded.policy.features_extractor.scale, DATA[name])


@pytest.mark.parametrize(
    ("value", "expected"),
    [(NOON, NOON), (pd.Timestamp(NOON), None), (NoPickle(), None)],
    ids=["date", "a library's object", "no pickle"],
)
def test_a_value_in_the_monitors_log(value, expected, recwarn):
    class Noting(gym.Wrapper):
        def step(self, action):
            *rest, info = self.env.step(action)
            return *rest, info | {"note": value}

    env = Monitor(Noting(gym.make("Pendulum-v1", max_episode_steps=4)), info_keywords=("note",))
    model = tiny(env=env).learn(8)
    loaded = reloaded(model, env=gym.make("Pendulum-v1"))
    assert [(x["l"], x["note"]) for x in loaded.ep_info_buffer] == [(4, expected)] * 2
    assert any("'ep_info_buffer'" in str(w.message) for w in recwarn) == (expected is None)
    assert loaded.learn(8, reset_num_timesteps=False).num_timesteps == 16


def contains_itself(_):
    value = []
    value.append(value)
    return value


def vast(_):
    value = ()
    for _ in range(60):
        value = (value, value)
    return value


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("table", lambda _: pd.DataFrame({"a": [1]})),
        ("callback", lambda model: EvalCallback(model.env)),
        ("env_class", lambda _: gym.Wrapper),
        ("train", lambda _: parts.baseline),
        ("loop", contains_itself),
        ("tree", vast),
    ],
)
def test_an_attribute_that_cannot_load_is_left_out(model, name, make):
    model.set_random_seed(1)
    setattr(model, name, make(model))
    with pytest.warns(UserWarning, match=f"not loaded.*'{name}'"):
        loaded = reloaded(model, env=model.env)
    assert name not in vars(loaded)
    assert_same(predictions(loaded), predictions(model))
    assert_same(loaded._own_generators.states, model._own_generators.states)


def test_a_long_history_loads_whole(model, monkeypatch):
    monkeypatch.setattr(archive, "MAX_JSON_VALUES", 10_000)
    monkeypatch.setattr(parsing, "MAX_VALUES", 10_000)
    model.history, model.text = list(range(20_000)), "," * 20_000
    loaded = reloaded(model)
    assert (loaded.history, loaded.text) == (model.history, model.text)


def test_an_attribute_past_the_limit_of_the_data_is_not_saved(model, monkeypatch):
    monkeypatch.setattr(archive, "MAX_DATA_BYTES", 100_000)
    model.frames, model.note = np.zeros(20_000), np.zeros(2)
    with pytest.warns(UserWarning, match="'frames' is not saved"):
        loaded = reloaded(model)
    assert not hasattr(loaded, "frames")
    assert_same(loaded.note, model.note)


def test_save_says_at_once_that_a_setting_will_not_load():
    arguments = {"features_extractor_class": parts.Extractor}
    arguments["features_extractor_kwargs"] = {"scale": lambda: 1}
    file = io.BytesIO()
    with pytest.warns(UserWarning, match="more than a plain `load`.*'policy_kwargs'"):
        tiny(policy_kwargs=arguments).save(file)
    with pytest.raises(ValueError, match="'policy_kwargs' holds the code of the function"):
        PPO.load(file)
    for settings in ({"policy_kwargs": arguments | {"net_arch": [4]}}, {"trust": True}):
        assert PPO.load(file, **settings).policy.features_extractor.scale() == 1
