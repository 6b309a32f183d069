"""Schedules travel as data."""

import base64
import json
import math

import numpy as np
import pytest
import torch
from stable_baselines3.common.utils import ConstantSchedule, LinearSchedule

from pg_plugins.sb3.checkpoints.schedules import as_data
from tests.sb3.checkpoints.models import (
    PPO,
    STOCK,
    assert_same,
    members,
    predictions,
    reloaded,
    tiny,
)
from tests.sb3.checkpoints.parts import Size

PROGRESS = [0.0, 1.0, *np.random.default_rng(0).uniform(0, 1, 50).tolist()]
OVERSHOOT = [-0.003, -0.7]


@pytest.mark.parametrize(
    "schedule",
    [
        ConstantSchedule(0.3),
        LinearSchedule(0.3, 0.01, 0.7),
        lambda _: 0.3,
        lambda p: 3e-4 * p,
        lambda p: 1e-5 + p * (3e-4 - 1e-5),
        lambda p: 0.1 + 0.2 * p,
    ],
)
def test_constant_and_linear_schedules_are_exact(schedule):
    loaded = reloaded(reloaded(tiny(learning_rate=schedule, clip_range=schedule)))
    for p in PROGRESS + OVERSHOOT:
        assert loaded.lr_schedule(p) == loaded.clip_range(p) == schedule(p)


def test_any_line_is_exact():
    rng = np.random.default_rng(0)
    for a, b in (rng.normal(size=(100, 2)) * 10.0 ** rng.integers(-7, 1, (100, 2))).tolist():
        saved = as_data(lambda p, a=a, b=b: b + a * p)
        assert [saved(p) for p in PROGRESS] == [b + a * p for p in PROGRESS]


def test_a_line_that_is_clamped_stays_clamped():
    for schedule in (lambda p: max(p, 0), lambda p: min(p, 1)):
        loaded = reloaded(tiny(learning_rate=schedule))
        assert [loaded.lr_schedule(p) for p in (-0.5, 0.5)] == [schedule(-0.5), 0.5]


def test_other_schedules_are_interpolated_and_do_not_drift():
    def cosine(p):
        return 0.5 - 0.5 * math.cos(math.pi * p)

    once = reloaded(tiny(learning_rate=cosine))
    twice = reloaded(once)
    # Linear interpolation is off by at most h² max|f''| / 8.
    bound = (1 / 1024) ** 2 * (math.pi**2 / 2) / 8
    for p in PROGRESS + OVERSHOOT:
        assert once.lr_schedule(p) == pytest.approx(cosine(p), abs=bound)
        assert twice.lr_schedule(p) == once.lr_schedule(p)


CORNERS = {
    "warm-up": (lambda p: 1e-3 * min(1.0, 0.01 + (1 - p) / 2e-4), [1, 0.99995, 0.9998, 0.9997]),
    "cliff": (lambda p: 1e-3 if p > 0.3 else 1e-6, [0.300001, 0.3, 0.299999]),
    "stairs": (lambda p: 0.999 ** int((1 - p) * 3000), [0.12345, 0.50001, 0.9001]),
    "cool-down": (lambda p: 1e-3 * min(1.0, p / 1e-5), [2e-5, 5e-6, 1e-7, 0]),
    "decay": (lambda p: math.exp(-12 * (1 - p)), [0.9876, 0.0123]),
    "table": (lambda p: np.interp(p, [0, 0.3333, 0.3334, 1], [1, 2, 9, 3]), [0.3333, 0.33335]),
}


@pytest.mark.parametrize("name", CORNERS)
def test_a_sampled_schedule_keeps_its_corners(name):
    schedule, points = CORNERS[name]
    loaded = reloaded(tiny(clip_range=schedule))
    for p in points + PROGRESS:
        assert loaded.clip_range(p) == pytest.approx(schedule(p), rel=5e-4)


RATES, SIZE = np.array([0.0, 0.5]), Size(2, 4)


def with_an_import(p):
    import operator

    return operator.mul(p, 0.5)


@pytest.mark.parametrize(
    "schedule",
    [
        lambda p: np.interp(p, [0, 1], RATES),
        lambda p: p * SIZE.width / SIZE.depth,
        lambda p: torch.tensor(p).mul(0.5).item(),
        lambda p, line=LinearSchedule(0.5, 0, 1): line(p),  # noqa: B008
        np.poly1d([0.5, 0]),
        with_an_import,
    ],
    ids=["array", "tuple", "torch", "nested", "object", "import"],
)
def test_reading_values_and_using_libraries_is_not_state(schedule):
    assert as_data(schedule)(0.5) == 0.25


@pytest.mark.parametrize("schedule", [lambda p: 0.125 / p, lambda p: p**0.5, np.sqrt, math.sqrt])
def test_a_schedule_need_not_be_defined_everywhere(schedule):
    assert reloaded(tiny(learning_rate=schedule)).lr_schedule(0.25) == 0.5


def test_a_schedule_that_never_works_is_named(model, path):
    model.clip_range = lambda: 0.2
    with pytest.raises(TypeError, match="'clip_range': it gives no number"):
        model.save(path)


def test_the_file_holds_no_bytecode_for_another_python_to_crash_on(path):
    tiny(learning_rate=lambda p: p * p, clip_range=lambda p: p, clip_range_vf=math.exp).save(path)
    entries = json.loads(members(path)["data"])
    for key in ("learning_rate", "lr_schedule", "clip_range", "clip_range_vf"):
        assert b"cloudpickle" not in base64.b64decode(entries[key][":serialized:"])


def test_a_subclass_adds_a_schedule():
    class Decaying(PPO):
        _schedules = (*PPO._schedules, "decay")

    model = tiny(Decaying)
    model.decay = lambda p: 0.3 * p
    assert reloaded(model).decay(0.7) == 0.3 * 0.7


@pytest.fixture(params=["learning_rate", "clip_range"])
def with_lambda(request):
    return request.param, tiny(STOCK[PPO], **{request.param: lambda p: 0.01 + 0.01 * p}).learn(8)


def test_sb3s_lambda_is_needed_only_for_training(with_lambda):
    name, stock = with_lambda
    loaded = reloaded(stock, PPO, env=stock.env)
    assert_same(predictions(loaded), predictions(stock))
    assert_same(loaded.get_parameters(), stock.get_parameters())
    for model in (reloaded(loaded, env=stock.env), loaded):
        with pytest.raises(RuntimeError, match=rf"'{name}'.*custom_objects.*trust=True"):
            model.learn(8)
        assert_same(predictions(model), predictions(stock))


def test_sb3s_lambda_can_be_replaced_or_trusted(with_lambda):
    name, stock = with_lambda
    for kwargs, value in [
        ({"custom_objects": {name: 0.125}}, 0.125),
        ({name: 0.25}, 0.25),
        ({"trust": True}, 0.01),
    ]:
        loaded = reloaded(stock, PPO, env=stock.env, **kwargs).learn(8)
        assert loaded.logger.name_to_value[f"train/{name}"] == value
