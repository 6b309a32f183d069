"""`save` never calls a live schedule, and one with state is never replaced by its samples."""

import copy
import functools
import io
import itertools
import random
import time
from collections import deque
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
from stable_baselines3.common import utils
from stable_baselines3.common.utils import ConstantSchedule, FloatSchedule

from tests.sb3.checkpoints import parts
from tests.sb3.checkpoints.models import PPO, STOCK, TRPO, assert_same, predictions, reloaded, tiny

SETTINGS = [
    *((PPO, name) for name in ("learning_rate", "clip_range", "clip_range_vf")),
    *((TRPO, name) for name in ("critic_learning_rate", "target_kl")),
]
CALLS = []


def halving():
    rate = 0.01

    def schedule(_):
        nonlocal rate
        rate /= 2
        return rate

    return schedule


def with_a_global(_):
    CALLS.append(None)
    return 0.01 / len(CALLS)


def with_another_modules_global(_):
    parts.Halving.calls += 1
    return 0.01 / parts.Halving.calls


def with_a_default():
    return lambda _, seen=[]: seen.append(None) or 0.01 / len(seen)


def with_state_near_the_end():
    late = []
    return lambda p: (p < 0.01 and late.append(p)) or 0.01 / (1 + len(late))


def with_an_array():
    rate = np.array([0.01])
    return lambda _: np.multiply(rate, 0.5, out=rate).item()


def with_a_generator():
    rates = (0.01 / n for n in itertools.count(1))
    return lambda _: next(rates)


def inside_a_closure_of_sb3s():
    # Releases differ in their helpers, so this makes one such as `get_schedule_fn` was.
    return eval("lambda inner: lambda p: inner(p)", vars(utils))(halving())


FUNCTIONS = {
    "closure": halving,
    "global": lambda: with_a_global,
    "class attribute": lambda: with_another_modules_global,
    "default": with_a_default,
    "array": with_an_array,
    "late": with_state_near_the_end,
    "generator": with_a_generator,
    "partial": lambda: functools.partial(halving()),
    "cached": lambda: functools.lru_cache(halving()),
    "library closure": inside_a_closure_of_sb3s,
    "python's generator": lambda: lambda _: 0.01 * random.random(),
    "numpy's generator": lambda: lambda _: 0.01 * np.random.rand(),
    "torch's generator": lambda: lambda _: 0.01 * torch.rand(()).item(),
}


@pytest.mark.parametrize("kind", FUNCTIONS)
def test_saving_leaves_a_function_with_state_alone(model, kind):
    def rates(saving):
        CALLS.clear()
        parts.Halving.calls = 0
        model.set_random_seed(0)
        model.learning_rate = FUNCTIONS[kind]()
        model.lr_schedule = FloatSchedule(model.learning_rate)
        if saving:
            with pytest.warns(UserWarning, match="'learning_rate' may have state"):
                model.save(io.BytesIO())
        return [model.lr_schedule(0.5) for _ in range(2)]

    assert rates(saving=True) == rates(saving=False)


@pytest.mark.parametrize("source", ["clock", "model"])
def test_what_a_schedule_reads_from_the_run_is_state_too(model, source):
    model.clip_range = {
        "clock": lambda _: 0.1 + 1 / time.time(),
        "model": lambda _: 0.2 / (1 + model.num_timesteps),
    }[source]
    with pytest.warns(UserWarning, match="'clip_range' may have state"):
        loaded = reloaded(model)
    with pytest.raises(RuntimeError, match="clip_range"):
        loaded.clip_range(0.5)


@pytest.mark.parametrize(("cls", "name"), SETTINGS)
def test_training_asks_for_a_function_with_state(cls, name):
    model, file = tiny(cls, **{name: halving()}), io.BytesIO()
    with pytest.warns(UserWarning, match=f"pass {name}= to `load`"):
        model.save(file)
    loaded = cls.load(file, model.env)
    assert_same(predictions(loaded), predictions(model))
    with pytest.raises(RuntimeError, match=f"'{name}'"):
        loaded.learn(8)
    assert cls.load(file, model.env, **{name: halving()}).learn(8).num_timesteps == 8
    assert getattr(cls.load(file, trust=True), name)(0.5) == getattr(model, name)(0.5)


@pytest.mark.parametrize(("cls", "name"), SETTINGS)
def test_an_object_loads_as_itself_and_resumes_exactly(cls, name):
    model = tiny(cls, **{name: parts.Halving()}).learn(8)
    loaded = reloaded(model, env=copy.deepcopy(model.env), force_reset=False)
    schedules = [getattr(each, name) for each in (loaded, model)]
    assert_same(*(getattr(x, "value_schedule", x) for x in schedules))
    for each in (loaded, model):
        each.learn(8, reset_num_timesteps=False)
    assert_same(loaded.get_parameters(), model.get_parameters())


class Cycling(ConstantSchedule):
    def __init__(self):
        self.rates, self.count = deque([0.01, 0.02, 0.03]), 0
        self.noise = random.Random(0), np.random.default_rng(0)

    def rate(self, _):
        self.rates.rotate()
        self.count += 1
        return self.rates[0] / self.count * self.noise[0].random() * self.noise[1].random()


@pytest.mark.parametrize("calls", [0, 3])
def test_a_method_loads_with_its_object(calls):
    model = tiny(learning_rate=Cycling().rate)
    for _ in range(calls):
        model.lr_schedule(1)
    loaded = reloaded(model)
    assert [loaded.lr_schedule(1) for _ in range(4)] == [model.lr_schedule(1) for _ in range(4)]


@dataclass
class Squared:
    scale: float = 0.5

    def __call__(self, progress):
        return self.scale * progress**2


@dataclass
class OnPlateau:
    """A callback would lower the rate."""

    rates: list = field(default_factory=lambda: [0.5])

    def __call__(self, _):
        return self.rates[-1]


@pytest.mark.parametrize("schedule", [Squared(), OnPlateau(), parts.Halving()], ids=type)
def test_without_its_class_only_a_function_of_the_progress_trains(schedule, path, monkeypatch):
    tiny(learning_rate=schedule).save(path)
    assert PPO.load(path).learning_rate == schedule
    monkeypatch.delattr(f"{type(schedule).__module__}.{type(schedule).__name__}")
    loaded = PPO.load(path)
    if type(schedule).__name__ == "Squared":
        assert loaded.lr_schedule(0.5) == STOCK[PPO].load(path).lr_schedule(0.5) == 0.125
    else:
        with pytest.raises(
            RuntimeError, match=f"'learning_rate' needs .*{type(schedule).__name__}"
        ):
            loaded.lr_schedule(0.5)
