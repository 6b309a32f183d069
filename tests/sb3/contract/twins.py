"""Runs one script with our class and with Stable-Baselines3's, and compares what comes out.

With the same seed both draw the same random numbers, so a short run ends with the same weights.
"""

import gymnasium as gym
import stable_baselines3
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env

from pg_plugins import A2C, PPO

STOCK = {PPO: stable_baselines3.PPO, A2C: stable_baselines3.A2C}
ROLLOUT = 32  # 16 steps of 2 envs


def short_episodes(name="Pendulum-v1", **options):
    """Two envs whose time limit falls within a rollout."""
    return make_vec_env(lambda: gym.make(name, max_episode_steps=11), 2, **options)


def tiny(cls, env="Pendulum-v1", policy="MlpPolicy", policy_kwargs=None, **settings):
    # At this rate, a change that is missed moves the weights far more than rounding does.
    defaults = {"n_steps": 16, "learning_rate": 3e-3, "seed": 0, "device": "cpu"}
    if issubclass(cls, PPO | stable_baselines3.PPO):
        defaults |= {"batch_size": 16, "n_epochs": 2}
    env = short_episodes(env) if isinstance(env, str) else env
    policy_kwargs = {"net_arch": [8]} | (policy_kwargs or {})
    return cls(policy, env, policy_kwargs=policy_kwargs, **defaults | settings)


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=2e-5, equal_nan=True)


def assert_traced(model, but=(), island=None):
    """Every stage is replayed whole, unless it names the `island`."""
    paths = model.fast_path
    named = {x for x, path in paths.items() if path.startswith("traced") and f"{island}." in path}
    assert named or not island, paths
    assert paths.keys() >= {"act", "advantage", "gradient", "optimizer"}
    slow = {stage: path for stage, path in paths.items() if path not in ("traced", "fused")}
    assert slow.keys() <= {*but, *named}, slow


def same_weights(script, cls=PPO):
    """`script` takes a class and returns a trained model. Returns ours and theirs."""
    ours, theirs = script(cls), script(STOCK[cls])
    assert ours.num_timesteps == theirs.num_timesteps
    assert_close(ours.policy.state_dict(), theirs.policy.state_dict())
    return ours, theirs


class Hooks(BaseCallback):
    """Calls functions of itself at each step, and at the start and the end of each rollout."""

    def __init__(self, step=id, start=id, end=id):
        super().__init__()
        self.step, self.start, self.end = step, start, end

    def _on_step(self):
        return self.step(self) is not False

    def _on_rollout_start(self):
        self.start(self)

    def _on_rollout_end(self):
        self.end(self)
