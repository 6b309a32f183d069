"""A bad hyperparameter is refused by name, and an unusual one is not."""

import io
import math
from inspect import signature

import numpy as np
import pytest

import pg_plugins
from tests.sb3.robustness.models import (
    ROLLOUT,
    SMALL,
    Drift,
    assert_finite,
    assert_identical,
    every_algorithm,
    tiny,
    weights,
)

BAD_EVERYWHERE = {
    "gamma": [1.5, -0.1, math.nan, "0.9", None],
    "learning_rate": [-1e-3, math.inf, "3e-4", None],
    "critic_learning_rate": [-1.0],
    "ent_coef": [math.nan, "auto"],
    "seed": [-1, 0.5],
    "stats_window_size": [-1],
    "variance": ["big"],
    "normalize_observations": ["no"],
    "loss_class": [int],
    "advantage_class": ["GAE"],
}
BAD_WHERE_TAKEN = {
    "gae_lambda": [2],
    "n_steps": [0, 2.5],
    "batch_size": [0],
    "n_epochs": [0],
    "clip_range": [-0.1],
    "clip_range_vf": [0],
    "vf_coef": [-1],
    "max_grad_norm": [0, math.nan],
    "target_kl": [-1],
    "kl_penalty": [-1],
    "rms_prop_eps": [-1, "1e-5"],
    "k": [0],
    "n_episodes": [0],
    "max_episode_steps": [0],
    "weights": ["all"],
    "baseline": ["median"],
    "cg_max_steps": [0],
    "cg_damping": [-1],
    "n_critic_updates": [-1],
    "sub_sampling_factor": [0],
    "line_search_shrinking_factor": [0, 2],
    "line_search_max_iter": [0],
}


def arguments(name):
    return signature(getattr(pg_plugins, name)).parameters


@every_algorithm
def test_bad_values_are_refused_by_name(name):
    taken = {key: values for key, values in BAD_WHERE_TAKEN.items() if key in arguments(name)}
    for key, values in (BAD_EVERYWHERE | taken).items():
        for value in values:
            with pytest.raises(ValueError, match=rf"\b{key}\b"):
                tiny(name, **{key: value})


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("PPO", {"batch_size": 1}),
        ("PPO", {"n_steps": 1}),
        ("PPO", {"clip_range_vf": -1}),
        ("TRPO", {"n_steps": 1}),
    ],
    ids=str,
)
def test_what_sb3_asserts_is_an_assertion_error_too(name, settings):
    with pytest.raises(AssertionError, match=next(iter(settings))) as caught:
        tiny(name, Drift(), **settings)
    assert isinstance(caught.value, ValueError)


@every_algorithm
def test_a_misspelt_argument(name):
    with pytest.raises(ValueError, match=r"'gama'.*'gamma'") as caught:
        tiny(name, gama=0.9)
    assert isinstance(caught.value, TypeError)


@every_algorithm
def test_load_checks_its_overrides(name):
    model, file = tiny(name), io.BytesIO()
    model.save(file)
    with pytest.raises(ValueError, match="gamma"):
        model.load(file, gamma=1.5)


@every_algorithm
def test_numpy_scalars_are_numbers_and_negative_entropy_is_legal(name):
    plain = SMALL[name] | {"learning_rate": 2**-8, "gamma": 0.5, "ent_coef": -0.25, "seed": 3}
    kinds = {int: np.int64, float: np.float32}
    scalars = {key: kinds[type(value)](value) for key, value in plain.items()}
    models = [tiny(name, trace=False, **settings).learn(ROLLOUT) for settings in (plain, scalars)]
    assert_finite(models[0])
    assert_identical(*map(weights, models))


@every_algorithm
def test_progress_stays_between_0_and_1(name):
    asked = []
    model = tiny(name, trace=False, learning_rate=lambda p: asked.append(p) or 3e-4 * p)
    model.learn(5).learn(5 * ROLLOUT + 5, reset_num_timesteps=False)
    assert (min(asked), max(asked)) == (0, 1)
    assert model.policy.optimizer.param_groups[0]["lr"] == 0
