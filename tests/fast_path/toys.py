"""A small env and a small model, for tests of users' own code."""

import gymnasium as gym
import numpy as np
import stable_baselines3 as sb3
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from pg_plugins import PPO

STEPS = 32
VECTORS = spaces.Box(-1, 1, (4,), np.float32)
CHOICES = spaces.Discrete(4)
TORQUES = spaces.Box(-1, 1, (2,), np.float32)


class Toy(gym.Env):
    """Shows the same observations whatever the seed and the actions, and keeps the actions."""

    def __init__(self, observation_space=VECTORS, action_space=CHOICES):
        self.observation_space = observation_space
        self.action_space = action_space
        self.stream, self.taken = np.random.default_rng(0), []

    def observe(self):
        space = self.observation_space
        return self.stream.uniform(space.low, space.high).astype(space.dtype)

    def reset(self, *, seed=None, options=None):
        return self.observe(), {}

    def step(self, action):
        self.taken.append(np.copy(action))
        return self.observe(), float(np.sum(action)), len(self.taken) % 16 == 0, False, {}


class Extractor(BaseFeaturesExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space, 4)
        self.linear = nn.Linear(4, 4)


def build(env=None, extractor=None, policy="MlpPolicy", algorithm=PPO, network=None, **settings):
    network = {"net_arch": [8], **(network or {})}
    if extractor:
        network["features_extractor_class"] = extractor
    settings = {"n_steps": STEPS, "batch_size": 16, "n_epochs": 2, "seed": 0, **settings}
    return algorithm(policy, env or Toy(), policy_kwargs=network, learning_rate=3e-3, **settings)


def weights(trained):
    return nn.utils.parameters_to_vector(trained.policy.parameters()).detach().numpy().copy()


def assert_follows_sb3(run):
    """`run` takes an algorithm's class and returns numbers."""
    np.testing.assert_allclose(run(PPO), run(sb3.PPO), rtol=1e-3, atol=2e-4)


def assert_predicts_as_its_policy(agent, observations):
    ours = [agent.predict(x, deterministic=True)[0] for x in observations]
    plain = [agent.policy.predict(x, deterministic=True)[0] for x in observations]
    np.testing.assert_allclose(ours, plain, rtol=1e-3, atol=1e-6)


def some_observations(space=VECTORS, count=6):
    env = Toy(space)
    return [env.observe() for _ in range(count)]
