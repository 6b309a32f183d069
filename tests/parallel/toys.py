"""Envs for the tests of worker processes. A spawned worker imports this, so it has no torch."""

import os
import random
import signal
import sys
import time
from collections import OrderedDict
from copy import deepcopy

import gymnasium as gym
import numpy as np
from gymnasium import spaces

BOX = spaces.Box(-1, 1, (3,))


class Echo(gym.Env):
    """Observes samples of a space, and puts its action and all sorts of values in its info."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    render_mode = "rgb_array"

    def __init__(self, space=BOX, length=3, log=None):
        self.observation_space, self.action_space = deepcopy(space), spaces.Discrete(3)
        self.length, self.log, self.time, self.episodes = length, log, 0, 0
        self.fault, self.unpicklable = None, (step for step in ())

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(1000)))
        self.time, self.episodes = 0, self.episodes + 1
        info = {"seed": seed, "options": options, "episodes": self.episodes}
        return self.observation_space.sample(), info

    def step(self, action):
        if fault := self.fault:
            self.fault = None
            fault()
        self.time += 1
        x = self.np_random.normal()
        numbers = [np.float64(x), np.float32(x), np.float16(x), np.uint64(2**64 - 1), np.int8(-3)]
        others = [x, 2**70, np.bool_(x > 0), np.float64("nan"), -np.float32(0), None, "text"]
        info = dict(enumerate(numbers + others)) | {"action": action, "deep": {"x": [np.ones(2)]}}
        info = OrderedDict(info) if self.time == 4 else info
        ends = self.time >= self.length
        return self.observation_space.sample(), x, ends and x > 0, np.bool_(ends), info

    def render(self):
        return np.full((2, 2, 3), self.length + self.time, np.uint8)

    def close(self):
        if self.log:
            self.log.touch()

    def action_masks(self):
        return np.arange(3) != (self.time + self.length) % 3

    def add(self, amount, *, times=1):
        self.length += amount * times
        return self.length

    def run(self, function):
        return function()


class Reusing(gym.Env):
    """Writes each observation and info over the last."""

    observation_space, action_space = spaces.Box(0, 9, (1,)), spaces.Discrete(2)

    def __init__(self):
        self.array = np.zeros(1, np.float32)
        self.info = {"array": self.array}

    def reset(self, *, seed=None, options=None):
        self.array[:] = 0
        return self.array, {}

    def step(self, action):
        self.array += 1
        return self.array, self.array[0], self.array[0] == 2, False, self.info


class Awkward(Exception):
    """Pickle cannot rebuild it."""

    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def fail():
    raise KeyError("the env's own words")


def fail_awkwardly():
    raise Awkward("this", "that")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def press_ctrl_c(seconds):
    """A terminal sends it to every process of the job."""
    os.kill(os.getpid(), signal.SIGINT)
    os.kill(os.getppid(), signal.SIGINT)
    time.sleep(seconds)


def global_draws():
    return random.random(), np.random.random(), sys.modules["torch"].rand(()).item()


def has_torch():
    return "torch" in sys.modules
