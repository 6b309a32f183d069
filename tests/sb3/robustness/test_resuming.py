"""A seeded run that is saved between updates, loaded and continued is exactly the unbroken run."""

import copy
import io
from functools import partial

import pytest
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.utils import set_random_seed
from torch import nn

import pg_plugins
from pg_plugins.estimators import QMinusV
from tests.sb3.contract.extractors import with_layer
from tests.sb3.contract.twins import Hooks
from tests.sb3.robustness.models import ROLLOUT, assert_identical, every_algorithm, tiny, weights

MANY_OPTIONS = {
    "learning_rate": lambda p: 1e-3 + 0.01 * p,
    "critic_learning_rate": lambda p: 0.01 * p,
    "normalize_observations": True,
    "normalize_rewards": True,
    "discount_gradient": True,
    "variance": "state",
}
# Their episodes outlast rollouts and differ in length.
uneven = partial(make_vec_env, "CartPole-v1", 2)


class Snapshot:
    """A saved model, and its env as it was then."""

    def __init__(self, model):
        self.kind, self.file, self.env = type(model), io.BytesIO(), copy.deepcopy(model.env)
        model.save(self.file)

    def load(self):
        return self.kind.load(self.file, self.env, force_reset=False)


def assert_same_state(actual, expected):
    assert (actual.num_timesteps, actual._n_updates) == (
        expected.num_timesteps,
        expected._n_updates,
    )
    assert_identical(weights(actual), weights(expected))
    assert_identical(*(m.policy.optimizer.state_dict()["state"] for m in (actual, expected)))


def resume_from_a_callback(model, total=4 * ROLLOUT):
    snapshots = []
    model.learn(total, Hooks(start=lambda _: snapshots.append(Snapshot(model))))
    loaded = snapshots[1].load()
    loaded.learn(total - loaded.num_timesteps, reset_num_timesteps=False)
    assert_same_state(loaded, model)


@every_algorithm
def test_between_two_calls_of_learn(name):
    model = tiny(name, uneven()).learn(ROLLOUT)
    snapshot = Snapshot(model)
    model.learn(6 * ROLLOUT, reset_num_timesteps=False)
    assert_same_state(snapshot.load().learn(6 * ROLLOUT, reset_num_timesteps=False), model)


@every_algorithm
def test_from_a_callback_with_many_options(name):
    # Twelve steps end no episode of eight, so returns and step counts are carried over.
    size = {"n_episodes": 3} if name == "REINFORCE" else {"n_steps": 12}
    size |= {"batch_size": 12} if name in ("PPO", "RecurrentPPO", "NPG", "TRPO") else {}
    resume_from_a_callback(tiny(name, **MANY_OPTIONS, **size), 3 * ROLLOUT)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        pytest.param("PPO", {"use_sde": True}, id="gSDE"),
        pytest.param("PPO", {"kl_penalty": 1.0, "kl_penalty_target": 1.0}, id="penalty"),
        pytest.param("PPO", {"variance": "fixed", "trace": False}, id="untraced"),
        pytest.param("A2C", {"policy_kwargs": with_layer(nn.Dropout)}, id="dropout"),
        pytest.param("A2C", {"policy_kwargs": with_layer(partial(nn.BatchNorm1d, 6))}, id="norm"),
        pytest.param("ActorCritic", {"advantage_class": QMinusV}, id="Q"),
        pytest.param("REINFORCE", {"baseline": "mean", "weights": "trajectory"}, id="mean"),
        pytest.param("REINFORCE", {"baseline": "optimal"}, id="optimal"),
        pytest.param("TRPO", {"sub_sampling_factor": 2}, id="subsampling"),
    ],
)
def test_from_a_callback_with_an_option(name, settings):
    resume_from_a_callback(tiny(name, **settings), 3 * ROLLOUT)


@every_algorithm
def test_a_deep_copy_goes_on_alike(name):
    model = tiny(name).learn(ROLLOUT)
    twin = copy.deepcopy(model)
    assert_same_state(*(each.learn(ROLLOUT, reset_num_timesteps=False) for each in (twin, model)))


@every_algorithm
def test_models_trained_in_turns_equal_their_solo_runs(name):
    def step(model):
        model.predict(model.observation_space.sample())
        return model.learn(ROLLOUT, reset_num_timesteps=False)

    alone = step(step(tiny(name, trace=False)))
    first, second = tiny(name, trace=False), tiny(name, trace=False, seed=1)
    for model in (second, first, second, first):
        step(model)
    assert_identical(weights(first), weights(alone))


@pytest.mark.parametrize("name", ["PPO", "ActorCritic"])
@pytest.mark.parametrize("rate", [None, 0.01])
def test_load_can_give_or_take_away_the_critics_own_rate(name, rate):
    snapshot = Snapshot(tiny(name, critic_learning_rate=None if rate else 0.1).learn(ROLLOUT))
    model = getattr(pg_plugins, name).load(snapshot.file, snapshot.env, critic_learning_rate=rate)
    optimizer = model.learn(ROLLOUT).policy.optimizer
    assert optimizer.param_groups[-1]["lr"] == (rate or model.learning_rate)


def test_loading_with_another_seed_or_with_none_gives_another_run():
    snapshot = Snapshot(tiny("A2C", trace=False).learn(ROLLOUT))

    def run(seed):
        env = copy.deepcopy(snapshot.env)
        model = snapshot.kind.load(snapshot.file, env, force_reset=False, seed=seed)
        return weights(model.learn(ROLLOUT, reset_num_timesteps=False))["log_std"].tolist()

    assert run(1) == run(1) != run(2)
    assert run(None) != run(None)


@every_algorithm
def test_a_model_without_a_seed_draws_from_the_global_generators_after_loading(name):
    snapshot = Snapshot(tiny(name, seed=None, trace=False))

    def run(seed):
        model = snapshot.kind.load(snapshot.file, copy.deepcopy(snapshot.env), force_reset=False)
        model.env.seed(0)
        set_random_seed(seed)
        return weights(model.learn(ROLLOUT))["action_net.bias"].tolist()

    assert run(1) == run(1) != run(2)


def test_states_that_a_file_holds_for_a_model_without_a_seed_are_ignored():
    model = tiny("A2C", seed=None)
    model._own_generators.adopt_global_states(seed=None)
    del model._own_generators.states["seeded"]  # This is how such files look.
    loaded, before = Snapshot(model).load(), torch.get_rng_state()
    loaded.learn(ROLLOUT)
    assert not torch.equal(torch.get_rng_state(), before)


def test_a_seed_that_was_set_later_counts():
    model = tiny("PPO", seed=None)
    model.set_random_seed(3)
    resume_from_a_callback(model, 3 * ROLLOUT)
