"""Which envs can move to a worker with no change in any result."""

from functools import partial, wraps

import ale_py
import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.envs.classic_control import CartPoleEnv
from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common.atari_wrappers import AtariWrapper
from stable_baselines3.common.envs import SimpleMultiObsEnv
from stable_baselines3.common.monitor import Monitor

from pg_plugins.sb3.envs.stock import is_stock_env

gym.register_envs(ale_py)
cartpole = partial(gym.make, "CartPole-v1")


class Subclass(CartPoleEnv):
    pass


def with_attribute(name, value):
    setattr((env := cartpole()).unwrapped, name, value)
    return env


@pytest.mark.parametrize(
    "make",
    [
        *(partial(gym.make, name) for name in ("Ant-v5", "LunarLander-v3", "FrozenLake-v1")),
        CartPoleEnv,
        lambda: AtariWrapper(Monitor(gym.make("PongNoFrameskip-v4"))),
        lambda: wrappers.FlattenObservation(wrappers.ClipAction(gym.make("Pendulum-v1"))),
    ],
)
def test_stock_envs(make):
    env = make()
    assert is_stock_env(env)
    env.reset(seed=0)
    assert is_stock_env(env)


@pytest.mark.parametrize(
    "make",
    [
        Subclass,
        SimpleMultiObsEnv,  # SB3's, which draws from NumPy's global generator
        partial(cartpole, render_mode="human"),
        partial(gym.make, "Hopper-v5", render_mode="rgb_array"),
        lambda: gym.make(EnvSpec("Own-v0", lambda: CartPoleEnv())),
        lambda: type("Own", (gym.Wrapper,), {})(cartpole()),
        lambda: wrappers.TransformReward(cartpole(), lambda reward: reward),
        lambda: wrappers.TransformReward(cartpole(), np.random.normal),
        lambda: with_attribute("np_random", np.random),
    ],
)
def test_other_envs(make):
    assert not is_stock_env(Monitor(make()))


def test_a_patched_class(monkeypatch):
    monkeypatch.setattr(CartPoleEnv, "step", wraps(CartPoleEnv.step)(lambda env, action: None))
    assert not is_stock_env(cartpole())
