"""The text of a user's file, which the tests write out and import."""

SOURCE = '''
import os
from shutil import rmtree

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import FlattenExtractor

from pg_plugins import A2C
from pg_plugins.estimators import GAE
from pg_plugins.objectives import PolicyGradientLoss

LIMIT = 3


class Corridor(gym.Env):
    """Every episode has `length` steps, each with a reward of 1."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 5}
    observation_space = spaces.Box(0, 9, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, length=6, render_mode=None):
        self.length, self.render_mode = length, render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.position += 1
        info = {"is_success": self.position > 6}
        return np.full(1, self.position, np.float32), 1.0, self.position == self.length, False, info

    def render(self):
        return np.zeros((16, 16, 3), np.uint8)


class Errand(Corridor):
    observation_space = spaces.Dict(place=Corridor.observation_space, mission=spaces.Text(8))


class Scale(gym.RewardWrapper):
    def __init__(self, env, by=0.1):
        super().__init__(env)
        self.by = by

    def reward(self, reward):
        return reward * self.by


class GiveUp(gym.Wrapper):
    """Really ends the episode at its fourth step."""

    def step(self, action):
        observation, reward, _, truncated, info = self.env.step(action)
        return observation, reward, self.unwrapped.position == 4, truncated, info


class Lives(gym.Wrapper):
    """Pretends that the episode ends at every second step."""

    over = True

    def step(self, action):
        self.last, reward, self.over, truncated, info = self.env.step(action)
        return self.last, reward, self.unwrapped.position % 2 == 0, truncated, info

    def reset(self, **options):
        return self.env.reset(**options) if self.over else (self.last, {})


class OwnMonitor(Monitor):
    pass


class Mark(BaseCallback):
    def __init__(self, file):
        super().__init__()
        self.file = file

    def _on_step(self):
        open(self.file, "w").close()
        return True


class Extractor(FlattenExtractor):
    pass


class NatureCNN(FlattenExtractor):
    pass


class Policy(ActorCriticPolicy):
    pass


class Loss(PolicyGradientLoss):
    pass


class Estimator(GAE):
    pass


class Swish(torch.nn.SiLU):
    pass


class Patient(A2C):
    def __init__(self, *args, patience=2, **kwargs):
        kwargs.setdefault("gamma", 0.5)
        super().__init__(*args, **kwargs)
        self.patience = patience


def halved(x):
    return x / 2


def doubled(env):
    return Scale(env, 2)


def forgetful(env):
    Scale(env)


def steps_taken(model, env):
    return model.num_timesteps


gym.register("MineCorridor-v0", Corridor)
gym.register("MineLong-v0", Corridor, kwargs={"length": 8})
gym.register("MineErrand-v0", Errand, disable_env_checker=True)
gym.register("MineScaled-v0", lambda: Scale(Monitor(Corridor())))
'''
