"""An env with any spaces that fails on an illegal action, and the smallest models for it."""

import copy

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv

import pg_plugins
from pg_plugins.sb3.envs import as_vec_env

ACTIONS = {
    "discrete": spaces.Discrete(4),
    "multi": spaces.MultiDiscrete([3, 2]),
    "binary": spaces.MultiBinary(3),
    "offset": spaces.Discrete(4, start=-2),
    "grid": spaces.MultiDiscrete([[2, 3], [3, 2]], start=[[1, 0], [-1, 5]]),
    "box": spaces.Box(np.float32([-1, 2]), np.float32([1, 5])),
    "dict": spaces.Dict(force=spaces.Box(-1, 3, (2,)), tool=spaces.Discrete(3, start=1)),
    "tuple": spaces.Tuple(
        [spaces.MultiBinary(2), spaces.Dict(a=spaces.Box(0, 1, ()), b=spaces.Discrete(3))]
    ),
}
OBSERVATIONS = {
    "box": spaces.Box(-1, 1, (3,)),
    "discrete": spaces.Discrete(5),
    "image": spaces.Box(0, 255, (36, 36, 1), np.uint8),
    "dict": spaces.Dict(seen=spaces.Box(-1, 1, (3,)), secret=spaces.Box(0, 9, (2,))),
    "table": spaces.Dict(seen=spaces.Discrete(3), secret=spaces.Discrete(2)),
    "nested": spaces.Dict(
        seen=spaces.Dict(a=spaces.Box(-1, 1, (3,)), b=spaces.Discrete(3, start=1)),
        secret=spaces.Box(0, 9, (2,)),
    ),
}
_BATCHES = {"n_steps": 12, "batch_size": 8}
SMALL = {
    "PPO": _BATCHES | {"n_epochs": 2},
    "A2C": {"n_steps": 12},
    "ActorCritic": {"n_steps": 12},
    "REINFORCE": {"n_episodes": 3},
    "NPG": _BATCHES | {"n_critic_updates": 1, "cg_max_steps": 3},
    "TRPO": _BATCHES | {"n_critic_updates": 1, "cg_max_steps": 3},
}
ROLLOUT = 24


def chosen(space, action):
    """For each discrete choice in an action: how many options it has, and which was taken."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        keys = space.keys() if isinstance(space, spaces.Dict) else range(len(space))
        return [pair for key in keys for pair in chosen(space[key], action[key])]
    if isinstance(space, spaces.Box):
        return []
    if isinstance(space, spaces.MultiBinary):
        return [(2, int(bit)) for bit in np.ravel(action)]
    counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return list(zip(np.ravel(counts), np.ravel(action - space.start), strict=True))


class Game(gym.Env):
    """Random observations and masks. Episodes end by chance or after 5 steps, with no legal action.

    It counts the `illegal` actions, and fails on one if it is `strict`.
    """

    def __init__(self, actions="discrete", observations="box", strict=False):
        self.action_space = copy.deepcopy(ACTIONS.get(actions))
        self.observation_space = copy.deepcopy(OBSERVATIONS[observations])
        self.counts = [n for n, _ in chosen(self.action_space, self.action_space.sample())]
        self.strict, self.illegal, self.over = strict, 0, True

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.over = 0, False
        return self._next(), {}

    def step(self, action):
        if not isinstance(self.action_space, spaces.MultiBinary):  # SB3 gives bits as floats.
            assert self.action_space.contains(action), action
        taken = [index for _, index in chosen(self.action_space, action)]
        self.illegal += not all(mask[i] for mask, i in zip(self.legal, taken, strict=True))
        assert not (self.strict and self.illegal), "an illegal action"
        reward = float(np.cos(spaces.flatten(self.action_space, action).cumsum()).sum())
        self.time += 1
        ends, cut = bool(self.np_random.random() < 0.2), self.time == 5
        self.over = ends or cut
        return self._next(), reward, ends, cut, {}

    def action_masks(self):
        return np.concatenate(self.legal) & (not self.over)

    def _next(self):
        self.legal = [
            self.np_random.permutation(n) < self.np_random.integers(n) + 1 for n in self.counts
        ]
        space = self.observation_space
        return _random(space, self.np_random)


def _random(space, generator):
    if isinstance(space, spaces.Dict):
        return {key: _random(part, generator) for key, part in space.items()}
    if isinstance(space, spaces.Discrete):
        return space.start + generator.integers(space.n)
    return generator.uniform(space.low, space.high).astype(space.dtype)


def games(*arguments, n_envs=2, **settings):
    envs = [lambda: Game(*arguments, **settings)] * n_envs
    if "nested" in arguments:  # which DummyVecEnv cannot hold
        return as_vec_env(gym.vector.SyncVectorEnv(envs))
    return DummyVecEnv(envs)


def tiny(algorithm, env, policy="MlpPolicy", policy_kwargs=None, **settings):
    """`algorithm` is a name of ours or any class."""
    kind = getattr(pg_plugins, algorithm) if isinstance(algorithm, str) else algorithm
    sizes = {"net_arch": [8]}
    if any(word in str(policy) for word in ("Lstm", "Gru", "Recurrent")):
        sizes["lstm_hidden_size"] = 6
    settings = {"seed": 0, "device": "cpu"} | SMALL.get(kind.__name__, SMALL["PPO"]) | settings
    return kind(policy, env, policy_kwargs=sizes | (policy_kwargs or {}), **settings)


def weights(model):
    return copy.deepcopy(model.policy.state_dict())


def assert_same_weights(actual, expected, atol=0.0):
    torch.testing.assert_close(weights(actual), weights(expected), rtol=0, atol=atol)
