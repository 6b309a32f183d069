"""A rollout that no code can watch is drawn and stored in bulk. It must still be SB3's."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.env_util import make_vec_env

import pg_plugins


class Drawing(gym.Wrapper):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward + torch.rand(()).item(), *rest


def third_rollout(kind, env, n_envs=1, **options):
    venv = make_vec_env(env, n_envs, seed=0, **options)
    model = kind("MlpPolicy", venv, n_steps=12, learning_rate=0.0, seed=0).learn(36 * n_envs)
    return model, model.rollout_buffer


def assert_same_steps(ours, theirs):
    for name in ("observations", "actions", "rewards", "episode_starts"):
        expected = getattr(theirs, name)
        if expected.shape != getattr(ours, name).shape:  # SB3's update has flattened it.
            expected = expected.reshape(ours.n_envs, 12, -1).swapaxes(0, 1)
        np.testing.assert_allclose(getattr(ours, name), expected, atol=1e-4, err_msg=name)


@pytest.mark.parametrize("n_envs", [1, 3, 7, 8, 15, 16, 17])  # Torch's draws change at 16 numbers.
@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_the_steps_are_those_of_sb3(env, n_envs):
    assert_same_steps(*(third_rollout(x.A2C, env, n_envs)[1] for x in (pg_plugins, sb3)))


class Noise:
    def __call__(self, reward):
        return reward + torch.rand(()).item()


@pytest.mark.parametrize("wrapper", [Drawing, partial(gym.wrappers.TransformReward, func=Noise())])
def test_an_env_that_draws_from_torch_gets_the_numbers_that_it_would_in_sb3(wrapper):
    options = {"wrapper_class": wrapper}
    buffers = (third_rollout(x.A2C, "Pendulum-v1", **options)[1] for x in (pg_plugins, sb3))
    assert_same_steps(*buffers)


def test_a_subclass_that_runs_at_each_step_sees_the_steps_so_far():
    def run(library):
        seen = []

        class Watching(library.A2C):
            def _update_info_buffer(self, infos, dones=None):
                seen.append((self.rollout_buffer.rewards.sum(), torch.rand(()).item()))

        third_rollout(Watching, "CartPole-v1")
        return seen

    assert run(pg_plugins) == run(sb3)


def test_numbers_left_by_an_interrupted_rollout_do_not_reach_a_reseeded_one(monkeypatch):
    model, buffer = third_rollout(pg_plugins.A2C, "Pendulum-v1")

    def actions():
        model.set_random_seed(1)
        return model.learn(12, callback=sb3.common.callbacks.CallbackList([])) and buffer.actions

    expected = actions()
    with monkeypatch.context() as patch:
        patch.setattr(model.env.envs[0], "step", None)
        with pytest.raises(TypeError):
            model.learn(12)
    np.testing.assert_array_equal(actions(), expected)


def test_a_rollout_may_be_shorter_than_the_buffer():
    def collect(library):
        model, buffer = third_rollout(library.A2C, "Pendulum-v1")
        model.collect_rollouts(model.env, model._init_callback(None), buffer, 5)
        assert (buffer.pos, buffer.full) == (5, False)
        return buffer

    ours, theirs = collect(pg_plugins), collect(sb3)
    assert_same_steps(ours, theirs)
    np.testing.assert_allclose(ours.values, theirs.values, atol=1e-5)


@pytest.mark.parametrize("by_callback", [False, True])
def test_weights_may_move_to_shared_memory_in_mid_rollout(by_callback):
    def values(library):
        def share(*_):
            if model.num_timesteps == 20:
                model.policy.share_memory()
                # These are likely to be given the memory that the weights have left.
                litter.extend(torch.ones_like(x) for x in [*model.policy.parameters()] * 5)
            return True

        litter, env = [], gym.make("Pendulum-v1")
        env = gym.wrappers.TransformReward(env, lambda reward: reward * (by_callback or share()))
        model = library.A2C("MlpPolicy", env, n_steps=8, seed=0)
        model.learn(24, share if by_callback else None)
        assert litter
        assert all((x == 1).all() for x in litter)
        return model.rollout_buffer.values.ravel()

    np.testing.assert_allclose(values(pg_plugins), values(sb3), atol=1e-4)
