"""Rank 0 has one env and rank 1 has two. They must learn what one process learns from all three.

Policies act greedily and rows go in the order of their envs, so both runs see the same minibatches.
"""

from functools import partial
from unittest import mock

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.env_util import make_vec_env

from pg_plugins import A2C, NPG, PPO, REINFORCE, TRPO, ActorCritic, MaskablePPO, RecurrentPPO
from pg_plugins.objectives import PolicyLoss
from pg_plugins.sb3.base import Algorithm
from pg_plugins.sb3.rollouts.buffer import BufferRollout
from pg_plugins.training import batching


class SquashedLoss(PolicyLoss):
    def policy_terms(self, batch, log_prob, advantage):
        return {"loss_objective": -advantage.tanh() * log_prob}


class OwnAlgorithm(Algorithm):
    def __init__(self, policy, env, *, batch_size=8, **options):
        self.batch_size = batch_size
        super().__init__(policy, env, normalize_advantage=True, **options)

    def choose_loss(self):
        return SquashedLoss, {}

    def learn_from(self, rollout, learner):
        return learner.update(rollout, n_epochs=2, batch_size=self.batch_size)


class OrderedBuffer(RolloutBuffer):
    def get(self, batch_size=None):
        with mock.patch("numpy.random.permutation", np.arange):
            yield from super().get(batch_size)


class Masked(gym.Wrapper):
    def action_masks(self):
        return np.array([True, self.unwrapped.state[3] > -0.3])


def cart_poles(count, **options):
    return make_vec_env("CartPole-v1", count, **options)


def as_image(env):
    return gym.wrappers.ReshapeObservation(env, (1, 2, 2))


def next_step(count):
    return gym.make_vec("CartPole-v1", count, "sync")


STEPS = {"n_steps": 16}
BATCHES = STEPS | {"batch_size": 16}
EPOCHS = BATCHES | {"n_epochs": 2}
NORMALIZED = {"normalize_observations": True, "normalize_rewards": True}
TRACED = {"trace": True}
PIECES = TRACED | {"env": partial(cart_poles, wrapper_class=as_image)}
EPISODES = {"n_episodes": 2, "learning_rate": 0.3}
CASES = {
    "PPO": (PPO, EPOCHS | NORMALIZED | TRACED | {"ent_coef": 0.1, "discount_gradient": True}),
    "PPO that stops early": (PPO, BATCHES | {"target_kl": 1e-4, "max_grad_norm": 10}),
    "PPO with a penalty": (PPO, EPOCHS | {"kl_penalty": 1.0, "kl_penalty_target": 1e-4}),
    "PPO that recomputes": (PPO, EPOCHS | {"recompute_advantages": True}),
    "PPO with an own buffer": (PPO, EPOCHS | {"rollout_buffer_class": OrderedBuffer}),
    "PPO with reset steps": (PPO, EPOCHS | NORMALIZED | {"batch_size": None, "env": next_step}),
    "PPO in pieces": (PPO, EPOCHS | PIECES),
    "MaskablePPO": (MaskablePPO, EPOCHS | {"env": partial(cart_poles, wrapper_class=Masked)}),
    "RecurrentPPO": (RecurrentPPO, EPOCHS),
    "A2C": (A2C, STEPS),
    "ActorCritic": (ActorCritic, STEPS),
    "TRPO": (TRPO, BATCHES | TRACED | {"n_critic_updates": 2, "target_kl": 0.3}),
    "NPG in pieces": (NPG, BATCHES | PIECES | {"n_critic_updates": 2}),
    "REINFORCE": (REINFORCE, EPISODES),
    "REINFORCE with a mean": (REINFORCE, EPISODES | {"baseline": "mean"}),
    "REINFORCE with the optimal baseline": (REINFORCE, EPISODES | {"baseline": "optimal"}),
    "a subclass": (OwnAlgorithm, BATCHES | TRACED),
}


def in_order(rollout):
    return np.arange(rollout.size).reshape(-1, rollout.buffer.n_envs).T.ravel()


def weights(model):
    return np.concatenate([x.numpy().ravel() for x in model.policy.state_dict().values()])


def trained(kind, n_envs, env=cart_poles, **settings):
    # Adam would hide a gradient of the wrong size.
    arch = {"net_arch": [8], "optimizer_class": torch.optim.SGD}
    arch |= {"lstm_hidden_size": 4} if kind is RecurrentPPO else {}
    settings = {"learning_rate": lambda left: 0.02 + 0.02 * left, "trace": False} | settings
    policy = "MlpLstmPolicy" if kind is RecurrentPPO else "MlpPolicy"
    model = kind(policy, env(n_envs), seed=3, policy_kwargs=arch, **settings)
    model.policy.action_dist.sample, before = model.policy.action_dist.mode, weights(model)
    with (
        mock.patch.object(BufferRollout, "shuffled_rows", in_order),
        mock.patch.multiple(batching, WHOLE_BYTES=0, PIECE_BYTES=6 * 16),  # six tiny images
    ):
        model.learn(1 if kind is REINFORCE else 80, log_interval=None)
    return {
        "change": weights(model) - before,
        "logs": dict(model.logger.name_to_value),
        "steps": model.num_timesteps,
        "episodes": sorted(episode["l"] for episode in model.ep_info_buffer),
        "path": model.fast_path,
        "may_split": model._rollout.is_private,
    }


def compare(kind, settings, rank):
    together = trained(kind, rank + 1, distributed=True, **settings)
    doubled = {k: 2 * settings[k] for k in ("batch_size", "n_episodes") if settings.get(k)}
    return together, None if rank else trained(kind, 3, **settings | doubled | {"trace": False})


SCENARIOS = {name: partial(compare, *case) for name, case in CASES.items()}
