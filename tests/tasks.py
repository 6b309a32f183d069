"""Tiny envs and models for the tests of the algorithms."""

from copy import deepcopy

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env

import pg_plugins

# The algorithms that take any env and any policy: all but the two that need masks or memory.
GENERAL = [name for name in pg_plugins.__all__ if name not in ("MaskablePPO", "RecurrentPPO")]
VECTOR = spaces.Box(-1, 1, (3,))
IMAGE = spaces.Box(0, 255, (1, 36, 36), np.uint8)
OBSERVATIONS = {
    "box": VECTOR,
    "discrete": spaces.Discrete(5),
    "multi_discrete": spaces.MultiDiscrete([2, 3]),
    "multi_binary": spaces.MultiBinary(3),
    "dict": spaces.Dict({"position": VECTOR, "gear": spaces.Discrete(3)}),
    "image": IMAGE,
}
ACTIONS = {
    "box": spaces.Box(-1, 1, (2,)),
    "discrete": spaces.Discrete(3),
    "multi_discrete": spaces.MultiDiscrete([2, 4]),
    "multi_binary": spaces.MultiBinary(2),
}


class Noise(gym.Env):
    """Random observations, a reward that depends on the action, and both kinds of ending."""

    def __init__(self, observations="box", actions="discrete"):
        self.observation_space = deepcopy(OBSERVATIONS[observations])
        self.action_space = deepcopy(ACTIONS[actions])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        self.t = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.t += 1
        reward = float(np.sum(action)) + self.np_random.normal()
        terminated = bool(self.np_random.random() < 0.1)
        return self.observation_space.sample(), reward, terminated, self.t >= 6, {}


class MaskedNoise(Noise):
    """With discrete actions, of which a different one is illegal at each step."""

    def action_masks(self):
        return np.arange(3) != self.t % 3


def suited(algorithm, policy, policy_kwargs):
    """The arguments for a policy, or for its small recurrent sibling if the algorithm needs one."""
    if algorithm is pg_plugins.RecurrentPPO:
        policy = policy.replace("Policy", "LstmPolicy")
        policy_kwargs = {"lstm_hidden_size": 4} | policy_kwargs
    return {"policy": policy, "policy_kwargs": policy_kwargs}


def build(algorithm, observations="box", actions="discrete", n_envs=1, **settings):
    """A seeded model with small networks on `Noise`."""
    task = MaskedNoise if algorithm is pg_plugins.MaskablePPO else Noise
    env = make_vec_env(lambda: task(observations, actions), n_envs)
    policy = {"dict": "MultiInputPolicy", "image": "CnnPolicy"}.get(observations, "MlpPolicy")
    policy_kwargs = {"net_arch": [8]} | settings.pop("policy_kwargs", {})
    if observations == "image":
        policy_kwargs["features_extractor_kwargs"] = {"features_dim": 8}
    return algorithm(env=env, **suited(algorithm, policy, policy_kwargs), **{"seed": 0} | settings)


def weights(model):
    return torch.cat([x.flatten().float() for x in model.policy.state_dict().values()])


def assert_same_weights(model, other, atol=2e-6):
    torch.testing.assert_close(weights(model), weights(other), atol=atol, rtol=1e-5)
