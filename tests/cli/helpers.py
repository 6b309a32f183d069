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


class Gates(Countdown):
    """One gate of three is open at each step, and only the mask says which. The others pay 0."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 5}  # noqa: RUF012
    action_space = gym.spaces.Discrete(3)

    def __init__(self, render_mode=None):
        super().__init__()
        self.render_mode = render_mode

    def action_masks(self):
        return np.arange(3) == self.left % 3

    def step(self, action):
        self.reward = float(action == self.left % 3)
        return super().step(action)

    def render(self):
        return np.zeros((16, 16, 3), np.uint8)


class Crane(Gates):
    """`Gates`, with Dict observations and a Dict action that has a continuous part."""

    observation_space = gym.spaces.Dict(
        hidden=Gates.observation_space, seen=Gates.observation_space
    )
    action_space = gym.spaces.Dict(gate=Gates.action_space, speed=gym.spaces.Box(0, 2, (1,)))

    def reset(self, **kwargs):
        observation, info = super().reset(**kwargs)
        return dict.fromkeys(self.observation_space, observation), info

    def step(self, action):
        assert action in self.action_space
        observation, *rest = super().step(action["gate"])
        return dict.fromkeys(self.observation_space, observation), *rest


gym.register("CliCountdown-v0", Countdown)
gym.register("CliGates-v0", Gates)
gym.register("CliCrane-v0", Crane)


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


def evaluations(folder):
    with (folder / "evaluations.csv").open() as file:
        return {int(row["steps"]): float(row["mean_return"]) for row in csv.DictReader(file)}
