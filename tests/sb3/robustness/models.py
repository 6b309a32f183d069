"""Every algorithm at its smallest, and an env that can be made to misbehave."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv

import pg_plugins
from tests.tasks import GENERAL, suited

ROLLOUT = 32  # 16 steps of 2 envs, or 4 episodes
SMALL = {
    "PPO": {"n_steps": 16, "batch_size": 16, "n_epochs": 2},
    "MaskablePPO": {"n_steps": 16, "batch_size": 16, "n_epochs": 2},
    "RecurrentPPO": {"n_steps": 16, "batch_size": 16, "n_epochs": 2},
    "A2C": {"n_steps": 16},
    "ActorCritic": {"n_steps": 16},
    "REINFORCE": {"n_episodes": 4},
    "NPG": {"n_steps": 16, "batch_size": 16, "n_critic_updates": 2, "cg_max_steps": 3},
    "TRPO": {"n_steps": 16, "batch_size": 16, "n_critic_updates": 2, "cg_max_steps": 3},
}
NAMES = [*GENERAL, "RecurrentPPO"]  # MaskablePPO refuses the continuous actions of `Drift`.
every_algorithm = pytest.mark.parametrize("name", NAMES)
every_memoryless_algorithm = pytest.mark.parametrize("name", GENERAL)


class Drift(gym.Env):
    """Push a point towards the origin, for 8 steps.

    `edit(step, result)` may change the list that the env's `step`-th step is about to return.
    """

    def __init__(self, edit=None):
        self.observation_space = spaces.Box(-np.inf, np.inf, (2,))
        self.action_space = spaces.Box(-1, 1, (2,))
        self.edit, self.steps = edit, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.point, self.time = self.np_random.normal(size=2).astype(np.float32), 0
        return self.point.copy(), {}

    def step(self, action):
        self.point, self.time, self.steps = self.point + action, self.time + 1, self.steps + 1
        result = [self.point.copy(), -float(self.point @ self.point), False, self.time == 8, {}]
        if self.edit:
            self.edit(self.steps, result)
        return tuple(result)


def side_by_side(*envs):
    return DummyVecEnv([lambda env=env: env for env in envs])


def tiny(name, env=None, policy="MlpPolicy", policy_kwargs=None, **settings):
    env = side_by_side(Drift(), Drift()) if env is None else env
    settings = {"seed": 0, "device": "cpu"} | SMALL[name] | settings
    algorithm, policy_kwargs = getattr(pg_plugins, name), {"net_arch": [8]} | (policy_kwargs or {})
    return algorithm(env=env, **suited(algorithm, policy, policy_kwargs), **settings)


def weights(model):
    return copy.deepcopy(model.policy.state_dict())


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_finite(model):
    assert all(tensor.isfinite().all() for tensor in model.policy.state_dict().values())
