"""Saving, loading, copying and continuing do what they do in Stable-Baselines3."""

import copy
import io
import pickle

import gymnasium as gym
import pytest
import torch
from stable_baselines3.common.policies import ActorCriticPolicy

from pg_plugins import A2C, PPO
from tests.sb3.contract.twins import (
    ROLLOUT,
    STOCK,
    Hooks,
    assert_close,
    assert_traced,
    same_weights,
    short_episodes,
    tiny,
)


@pytest.mark.parametrize("cls", STOCK)
def test_the_layout_of_parameters(cls):
    ours, theirs = (
        model.get_parameters() for model in same_weights(lambda c: tiny(c).learn(64), cls)
    )
    assert ours.keys() == theirs.keys()
    assert list(ours["policy"]) == list(theirs["policy"])
    ours, theirs = ours["policy.optimizer"], theirs["policy.optimizer"]
    assert ours["param_groups"] == theirs["param_groups"]
    assert_close(ours["state"], theirs["state"])


def test_loading_with_overrides_and_another_number_of_envs():
    def script(cls):
        file = io.BytesIO()
        tiny(cls).learn(ROLLOUT).save(file)
        custom = {"learning_rate": 0.01, "clip_range": lambda _: 0.01, "n_steps": 32}
        env = gym.make("Pendulum-v1")
        model = cls.load(file, env, custom_objects=custom, ent_coef=0.3, gamma=0.5, seed=1)
        return model.learn(2 * ROLLOUT, reset_num_timesteps=False)

    ours, _ = same_weights(script)
    assert (ours.n_envs, ours.num_timesteps) == (1, 3 * ROLLOUT)
    assert_traced(ours)


def test_a2c_takes_a_file_of_ppos(tmp_path):
    tiny(PPO).learn(ROLLOUT).save(tmp_path / "model")
    same_weights(lambda c: c.load(tmp_path / "model", short_episodes(), seed=1).learn(ROLLOUT), A2C)


def test_a_save_in_mid_rollout_loaded_without_an_env(tmp_path):
    def script(cls):
        def save(hooks):
            if hooks.num_timesteps == ROLLOUT + 6:
                hooks.model.save(tmp_path / "model")

        tiny(cls).learn(2 * ROLLOUT, Hooks(save))
        model = cls.load(tmp_path / "model")
        model.set_env(short_episodes())
        model.set_random_seed(5)
        return model.learn(ROLLOUT, reset_num_timesteps=False)

    ours, _ = same_weights(script)
    assert ours.num_timesteps == 2 * ROLLOUT + 6


@pytest.mark.parametrize("source", ["dictionary", "file"])
def test_going_back_to_earlier_parameters(source, tmp_path):
    def script(cls):
        model = tiny(cls).learn(ROLLOUT)
        earlier = {"dictionary": copy.deepcopy(model.get_parameters()), "file": tmp_path / "a.zip"}
        model.save(earlier["file"])
        model.learn(ROLLOUT).set_parameters(earlier[source])
        return model.learn(ROLLOUT, reset_num_timesteps=False)

    assert_traced(same_weights(script)[0])


def test_another_env_and_a_schedule_that_goes_on():
    def script(cls):
        model = tiny(cls, learning_rate=lambda p: 0.01 * p + 1e-3).learn(ROLLOUT)
        model.set_env(short_episodes(seed=7))
        return model.learn(2 * ROLLOUT, reset_num_timesteps=False)

    assert_traced(same_weights(script)[0])


def test_a_policy_saved_or_copied_alone(tmp_path):
    model = tiny(PPO).learn(2 * ROLLOUT)
    observations = model.env.reset()
    expected = model.predict(observations, deterministic=True)[0]
    model.policy.save(tmp_path / "policy")
    torch.save(model.policy, tmp_path / "whole")
    copies = [
        ActorCriticPolicy.load(tmp_path / "policy", device="cpu"),
        torch.load(tmp_path / "whole", weights_only=False),
        copy.deepcopy(model.policy),
        pickle.loads(pickle.dumps(model.policy)),
    ]
    model.learn(ROLLOUT)
    for policy in copies:
        assert_close(policy.predict(observations, deterministic=True)[0], expected)


@pytest.mark.parametrize("settings", [{}, {"normalize_observations": True}], ids=str)
def test_a_copy_of_a_model_goes_on_alone_and_alike(settings):
    model = tiny(PPO, **settings).learn(2 * ROLLOUT)
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    for each in (model, *copies):
        each.learn(ROLLOUT, reset_num_timesteps=False)
    for each in copies:
        assert_traced(each)
        weights = each.policy.state_dict()
        torch.testing.assert_close(weights, model.policy.state_dict(), rtol=0, atol=0)


def test_a_pickled_policy_is_no_larger_than_sb3s():
    def script(cls):
        model = tiny(cls, policy_kwargs={"net_arch": [64, 64]}, learning_rate=1e-4).learn(ROLLOUT)
        model.policy.predict(model.env.reset())
        return model

    ours, theirs = (len(pickle.dumps(model.policy)) for model in same_weights(script))
    assert ours < 1.1 * theirs
