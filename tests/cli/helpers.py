import csv

import gymnasium as gym
import numpy as np
import torch

from pg_plugins import PPO

TINY = ["--algo", "ppo", "--set", "n_steps=32", "--set", "batch_size=32", "--set", "n_epochs=1"]


class Countdown(gym.Env):
    """Pays `reward` for five steps, whatever the action. `on_step` lets a test interfere."""

    observation_space = gym.spaces.Box(0, 5, (1,))
    action_space = gym.spaces.Discrete(2)
    on_step = staticmethod(lambda: None)

    def __init__(self, reward=1.0, length=5):
        self.reward, self.length = reward, length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.length
        return np.ones(1, np.float32), {}

    def step(self, action):
        self.on_step()
        self.left -= 1
        return np.ones(1, np.float32), self.reward, self.left == 0, False, {}


gym.register("CliCountdown-v0", Countdown)


def log_column(folder, name, kind=float):
    with (folder / "progress.csv").open() as file:
        return [kind(row[name]) for row in csv.DictReader(file)]


def logged_steps(folder):
    return log_column(folder, "time/total_timesteps", int)


def weights(folder):
    policy = PPO.load(folder / "model.zip").policy
    return torch.nn.utils.parameters_to_vector(policy.parameters())


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}
