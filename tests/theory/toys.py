"""Tiny envs, and the means to watch one update of an algorithm."""

from collections import namedtuple

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv

from pg_plugins import A2C, NPG, PPO, REINFORCE, TRPO, ActorCritic

ALGORITHMS = [REINFORCE, ActorCritic, A2C, NPG, TRPO, PPO]
SGD = {"optimizer_class": torch.optim.SGD}
Step = namedtuple("Step", "time state action reward reached terminated truncated")


class Signpost(gym.Env):
    """Five steps, each of which pays 1 for the action that the observation points at."""

    def __init__(self, signs=2, actions=2):
        self.observation_space = spaces.Box(0, 1, (signs,))
        self.action_space, self.signs = spaces.Discrete(actions), np.eye(signs, dtype=np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        reward, self.time = self.pay(action), self.time + 1
        return self.observe(), reward, self.time == 5, False, {}

    def observe(self):
        self.sign = self.np_random.integers(len(self.signs))
        return self.signs[self.sign].copy()

    def pay(self, action):
        return float(action == self.sign)


class Dial(Signpost):
    """`Signpost` with a continuous action, which is best at -1/2 or 1/2."""

    def __init__(self, signs=2, dials=1):
        super().__init__(signs)
        self.action_space = spaces.Box(-1, 1, (dials,))

    def pay(self, action):
        return 1 - float(np.abs(action - (self.sign % 2 - 0.5)).mean())


class Walk(gym.Env):
    """Random rewards on three states. It ends by chance or at `limit`, and logs every step."""

    observation_space, action_space = spaces.Discrete(3), spaces.Discrete(2)

    def __init__(self, limit=6, hazard=0.2):
        self.limit, self.hazard, self.log = limit, hazard, []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.state = 0, int(self.np_random.integers(3))
        return self.state, {}

    def step(self, action):
        reached, reward = int(self.np_random.integers(3)), self.np_random.normal(action)
        ends = self.np_random.random() < self.hazard, self.time + 1 == self.limit
        self.log.append(Step(self.time, self.state, int(action), reward, reached, *ends))
        self.time, self.state = self.time + 1, reached
        return reached, reward, *ends, {}


def episodes(log):
    """A log cut at the end of each episode. The last may be unfinished."""
    starts = [0] + [i for i, step in enumerate(log) if step.time == 0 and i]
    return [log[a:b] for a, b in zip(starts, [*starts[1:], len(log)], strict=True)]


def short(algorithm, n_steps=16):
    """Arguments for small updates."""
    if algorithm is REINFORCE:
        return {"n_episodes": 4}
    return {"n_steps": n_steps} | ({"batch_size": n_steps} if algorithm in (NPG, TRPO, PPO) else {})


def tabular(algorithm, envs, **options):
    """A model that takes plain gradient steps on random tables."""
    env = DummyVecEnv([lambda env=env: env for env in envs])
    if algorithm not in (NPG, TRPO):
        options = {"max_grad_norm": np.inf} | options
    model = algorithm("TabularPolicy", env, **{"policy_kwargs": SGD, "seed": 0} | options)
    generator = torch.Generator().manual_seed(0)
    for table in model.policy.parameters():
        table.data.normal_(std=0.5, generator=generator)
    return model


def tables(model):
    """The logits as `[state, action]`, and V."""
    nets = model.policy.action_net, model.policy.value_net
    logits, value = (net.weight.detach().double().numpy().T for net in nets)
    return logits, value[:, 0]


def update(model, envs):
    """Learn from one more rollout. Returns each env's steps in it."""
    for env in envs:
        env.log = []
    model.learn(1, reset_num_timesteps=False)
    return [env.log for env in envs]


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)


def score(logits, step):
    """`grad log pi(a|s)` of a softmax table."""
    result = np.zeros_like(logits)
    result[step.state] = np.eye(2)[step.action] - softmax(logits[step.state])
    return result


def k_step_targets(log, value, gamma, k):
    targets = []
    for episode in episodes(log):
        for t in range(len(episode)):
            ahead = episode[t:][:k]
            rest = 0 if ahead[-1].terminated else value[ahead[-1].reached]
            targets.append(np.polyval([rest, *(step.reward for step in ahead[::-1])], gamma))
    return np.array(targets)


def gae(log, value, gamma, lmbda):
    advantages = []
    for episode in episodes(log):
        deltas = k_step_targets(episode, value, gamma, 1) - [value[s.state] for s in episode]
        advantages += [np.polyval(deltas[t:][::-1], gamma * lmbda) for t in range(len(episode))]
    return np.array(advantages)
