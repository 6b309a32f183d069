"""Rates and ranges that users assign, and schedules in runs of a single update."""

import copy

import numpy as np
import pytest
import stable_baselines3
import torch

import pg_plugins
from pg_plugins import PPO
from tests.sb3.contract.twins import ROLLOUT, Hooks, tiny
from tests.tasks import GENERAL, build, weights


def rate(model):
    return model.policy.optimizer.param_groups[0]["lr"]


def linear(left):
    return 1e-3 * left


def small(name, **settings):
    steps = {} if name == "REINFORCE" else {"n_steps": 8}
    sizes = {"batch_size": 8} if name in ("PPO", "NPG", "TRPO") else {}
    return build(getattr(pg_plugins, name), **steps | sizes | settings)


@pytest.mark.parametrize("name", GENERAL)
def test_an_assigned_learning_rate_is_used(name):
    model = small(name).learn(8)
    model.learning_rate = 1e-5
    assert rate(model.learn(8, reset_num_timesteps=False)) == 1e-5
    model.learning_rate = lambda _: 2e-5
    assert rate(model.learn(8)) == 2e-5


def test_of_a_rate_and_a_schedule_the_one_assigned_last_is_used_and_saved(tmp_path):
    model = tiny(PPO)
    model.learning_rate = 1e-5
    model.lr_schedule = lambda _: 2e-5
    assert rate(model.learn(ROLLOUT)) == 2e-5
    model.learn(ROLLOUT, Hooks(end=lambda c: setattr(c.model, "learning_rate", 3e-5)))
    assert rate(model) == 3e-5
    model.save(tmp_path / "model")
    assert rate(PPO.load(tmp_path / "model", model.env).learn(ROLLOUT)) == 3e-5


@pytest.mark.parametrize("name", ["clip_range", "clip_range_vf"])
def test_an_assigned_clip_range_acts_as_one_that_was_given(name):
    assigned = tiny(PPO)
    setattr(assigned, name, 1e-3)
    expected = weights(tiny(PPO, **{name: 1e-3}).learn(ROLLOUT))
    assert weights(assigned.learn(ROLLOUT)).equal(expected)
    assert not weights(tiny(PPO).learn(ROLLOUT)).equal(expected)


@pytest.mark.parametrize("name", GENERAL)
def test_a_single_update_is_not_wasted_at_a_rate_of_zero(name):
    model = small(name, learning_rate=linear)
    assert rate(model.learn(1)) == 1e-3
    assert all(rate(model.learn(1, reset_num_timesteps=False)) > 0 for _ in range(3))


def test_a_longer_run_keeps_sb3s_rates():
    def rates(kind):
        seen = []
        model = tiny(kind, learning_rate=linear)
        model.learn(3 * ROLLOUT, Hooks(start=lambda c: seen.append(rate(c.model))))
        return [*seen, rate(model)]

    assert rates(PPO) == rates(stable_baselines3.PPO)


@pytest.mark.parametrize("trace", [True, False])
@pytest.mark.parametrize("steps", [0, ROLLOUT])
def test_a_gsde_policy_can_be_deep_copied(steps, trace):
    model = tiny(PPO, use_sde=True, trace=trace).learn(steps)
    observation = np.array([0.6, 0.8, -1.0])
    twin = copy.deepcopy(model.policy)
    for deterministic in (True, False):
        expected, found = (
            x.predict(observation, deterministic=deterministic) for x in (model, twin)
        )
        torch.testing.assert_close(found[0], expected[0])
