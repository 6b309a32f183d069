"""Tiny envs whose every step is known in advance, and the algorithms under test."""

import inspect
from copy import deepcopy
from functools import partial
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import batch_space

import pg_plugins
from tests.tasks import GENERAL, suited

ALGORITHMS = [getattr(pg_plugins, name) for name in (*GENERAL, "RecurrentPPO")]
FIXED_STEPS = [cls for cls in ALGORITHMS if "n_steps" in inspect.signature(cls).parameters]
LENGTHS = (2, 3, 5)


def tiny(algorithm, env, policy="MlpPolicy", **settings):
    """A model with rollouts of about 12 steps, the cheapest update and no tracing."""
    cheap = {"n_steps": 12, "n_episodes": 3, "batch_size": 12, "n_epochs": 1, "n_critic_updates": 1}
    known = inspect.signature(algorithm).parameters
    cheap = {name: value for name, value in cheap.items() if name in known}
    network = suited(algorithm, policy, settings.pop("policy_kwargs", {"net_arch": [4]}))
    return algorithm(env=env, **network, **cheap | {"seed": 0, "trace": False} | settings)


class Counter(gym.Env):
    """Observes (episode, step) and pays the step's number. Even episodes end by truncation."""

    observation_space = spaces.Box(0, np.inf, (2,))
    action_space = spaces.Discrete(2)

    def __init__(self, length=3, reuse=False):
        self.length, self.reuse = length, reuse
        self.state = np.zeros(2, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state[:] = self.state[0] + 1, 0
        return self._observe(), {"step": 0}

    def step(self, action):
        self.state[1] += 1
        episode, step = map(int, self.state)
        over, odd = step == self.length, episode % 2 == 1
        return self._observe(), float(step), over and odd, over and not odd, {"step": step}

    def lengthen(self, steps):
        self.length += steps
        return self.length

    def _observe(self):
        return self.state if self.reuse else self.state.copy()


def counters(reuse=False):
    return [partial(Counter, length, reuse) for length in LENGTHS]


def sync(mode, reuse=False):
    return SyncVectorEnv(counters(reuse), copy=not reuse, autoreset_mode=mode)


class NativeCounters(VectorEnv):
    """Three `Counter`s in one array, which it reuses. It has no single envs to ask."""

    def __init__(self, mode=AutoresetMode.NEXT_STEP):
        self.metadata, self.mode, self.num_envs = {"autoreset_mode": mode}, mode, len(LENGTHS)
        self.single_observation_space = Counter.observation_space
        self.single_action_space = Counter.action_space
        self.observation_space = batch_space(Counter.observation_space, self.num_envs)
        self.action_space = batch_space(Counter.action_space, self.num_envs)
        self.state = np.zeros((self.num_envs, 2), np.float32)

    def reset(self, *, seed=None, options=None):
        partial_reset = self.mode is AutoresetMode.DISABLED and options
        self._restart(options["reset_mask"] if partial_reset else slice(None))
        return self.state, {}

    def step(self, actions):
        was_over = self.state[:, 1] == LENGTHS
        self.state[:, 1] += 1
        rewards = self.state[:, 1].copy()  # not zero on a reset step, which must not matter
        if self.mode is AutoresetMode.NEXT_STEP:
            self._restart(was_over)
        over, odd = self.state[:, 1] == LENGTHS, self.state[:, 0] % 2 == 1
        info = {"step": self.state[:, 1].astype(int), "build": ("toy", (1, 2), 3)}
        if self.mode is AutoresetMode.SAME_STEP:
            info |= {"final_obs": self.state.copy(), "_final_obs": over}
            self._restart(over)
        return self.state, rewards, over & odd, over & ~odd, info

    def _restart(self, rows):
        self.state[rows, 0] += 1
        self.state[rows, 1] = 0


class Pool(NativeCounters, gym.Env):
    """As EnvPool's envs: both a `VectorEnv` and an `Env`, with a single env's spaces."""

    spec = SimpleNamespace(config={})  # EnvPool's own kind, with no `id` or `kwargs`.

    def __init__(self):
        super().__init__()
        self.observation_space, self.action_space = Counter.observation_space, Counter.action_space


class Sampler(gym.Env):
    """Observes samples of any space, is truncated after 3 steps, and keeps what it is sent."""

    def __init__(self, observation_space=Counter.observation_space, action_space=None):
        self.observation_space = deepcopy(observation_space)
        self.action_space = deepcopy(Counter.action_space if action_space is None else action_space)
        self.observation_space.seed(0)
        self.actions = []

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        self.actions.append(deepcopy(action))
        return self.observation_space.sample(), 1.0, False, len(self.actions) % 3 == 0, {}


def transitions(venv, count=12):
    """Each env's first `count` transitions, as plain values, with reset steps left out."""
    found = [[] for _ in range(venv.num_envs)]
    before = deepcopy(venv.reset())
    while min(map(len, found)) < count:
        after, rewards, dones, infos = venv.step(np.zeros(venv.num_envs, dtype=np.int64))
        skipped = getattr(venv.unwrapped, "reset_steps", None)
        for index, info in enumerate(infos):
            if skipped is None or not skipped[index]:
                episode = info.get("episode")
                step = {
                    "from": before[index].tolist(),
                    "to": (info["terminal_observation"] if dones[index] else after[index]).tolist(),
                    "reward": float(rewards[index]),
                    "done": bool(dones[index]),
                    "truncated": info["TimeLimit.truncated"],
                    "episode": episode and (float(episode["r"]), int(episode["l"])),
                }
                found[index].append(step)
        before = deepcopy(after)
    return [steps[:count] for steps in found]


def counter_transitions(length, count=12):
    """What `transitions` must find for a `Counter`, by arithmetic."""
    return [
        {
            "from": [episode + 1, step],
            "to": [episode + 1, step + 1],
            "reward": step + 1,
            "done": (done := step + 1 == length),
            "truncated": done and episode % 2 == 1,
            "episode": (length * (length + 1) / 2, length) if done else None,
        }
        for episode, step in (divmod(n, length) for n in range(count))
    ]


TRUE_TRANSITIONS = [counter_transitions(length) for length in LENGTHS]
