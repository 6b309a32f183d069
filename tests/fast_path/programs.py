"""Random small programs of the kind that users write, to be run on this library and on SB3.

A program has a policy with code of its own in it, an env and a callback that change what that code
reads, and perhaps a loss. Its code notes every call, so two runs can be compared call by call.
"""

import random
from contextlib import ExitStack
from functools import partial
from unittest import mock

import gymnasium as gym
import numpy as np
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common.distributions import CategoricalDistribution
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.utils import set_random_seed
from torch import nn
from torch.utils.checkpoint import checkpoint

from pg_plugins.objectives import PolicyGradientLoss, PPOClipLoss
from pg_plugins.tracing import shortcuts

WIDTH, STEPS, ENTROPY = 3, 6, 0.1
ACTIONS = [spaces.Discrete(3), spaces.Box(-1, 1, (2,)), spaces.MultiDiscrete([2, 3])]
GAIN = 1.0  # a global, which envs and callbacks change
CALLS = []


def note(place, x):
    CALLS.append((place, len(x), torch.is_grad_enabled()))


# What an extractor does to its features. Each takes the extractor too.


def counts(self, x):
    self.count += 1
    return x * (1 + self.count % 3 / 4)


def averages(self, x):
    self.mean = 0.9 * self.mean + 0.1 * x.detach().mean(0)
    return x - self.mean


def averages_in_place(self, x):
    with torch.no_grad():
        self.mean.lerp_(x.mean(0), 0.1)
    return x - self.mean.clone()


def clamps_its_weights(self, x):
    self.linear.weight.data = self.linear.weight.data.clamp(-0.8, 0.8)
    return self.linear(x)


def edits_a_column(_, x):
    x = x if x.is_leaf else x.clone()  # The observation itself is edited.
    x[:, 0] *= 0.5
    return x


def edits_through_data(self, x):
    x = self.linear(x)
    x.data = x.data.clamp(-0.5, 0.5)
    return x


def forks_the_generator(_, x):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(7)
        return x @ torch.randn(WIDTH, WIDTH)


def retunes_a_layer(self, x):
    self.block[1].negative_slope = 0.1 * (len(CALLS) % 2)
    return self.block(x)


LINES = [counts, averages, averages_in_place, clamps_its_weights, edits_a_column]
LINES += [edits_through_data, forks_the_generator, retunes_a_layer]
LINES += [
    lambda self, x: self.linear(x),
    lambda self, x: self.block(x),
    lambda self, x: x + self.block(x.tanh()),
    lambda self, x: self.noisy(x),
    lambda self, x: self.gru(x[None])[0][0],
    lambda self, x: self.block(x) if x.sum() > 0 else x.cos(),
    lambda self, x: x if self.training else x / 2,
    lambda self, x: x.detach() if len(CALLS) % 3 else x,
    lambda self, x: checkpoint(self.block, x, use_reentrant=False),
    lambda _, x: x * GAIN,
    lambda _, x: x / (1 + x.abs().max().item()),
    lambda _, x: x + 0.1 * torch.randn_like(x),
    lambda _, x: x + 0.1 * np.random.rand() + 0.1 * random.random(),
    lambda _, x: x + torch.tensor([[row[1], row[2], row[0]] for row in x.tolist()]),
    lambda _, x: torch.cat([torch.tensor([]), x[:, 1:], x[:, :1]], 1),
]


class Extractor(BaseFeaturesExtractor):
    def __init__(self, space, lines):
        super().__init__(space, WIDTH)
        linear = partial(nn.Linear, WIDTH, WIDTH)
        self.lines, self.count, self.linear, self.gru = lines, 0, linear(), nn.GRU(WIDTH, WIDTH)
        self.block = nn.Sequential(linear(), nn.LeakyReLU(), linear(), nn.Tanh())
        self.noisy = nn.Sequential(nn.BatchNorm1d(WIDTH, 0.1), nn.Dropout(0.2), linear(), nn.Tanh())
        self.register_buffer("mean", torch.zeros(WIDTH))

    def forward(self, x):
        note("extractor", x)
        for line in self.lines:
            x = line(self, x)
        return x


class Activation(nn.Module):
    def forward(self, x):
        note("activation", x)
        return x.mul_(GAIN).tanh()


class Tempered(CategoricalDistribution):
    def proba_distribution(self, action_logits):
        note("distribution", action_logits)
        return super().proba_distribution(action_logits * GAIN)

    def entropy(self):
        return super().entropy() * GAIN


# Policies, of which a program's may extend several.


class ScalesItsLatent(ActorCriticPolicy):
    def _get_action_dist_from_latent(self, latent_pi):
        note("latent", latent_pi)
        return super()._get_action_dist_from_latent(latent_pi * GAIN)


class ShiftsItsValues(ActorCriticPolicy):
    def forward(self, obs, deterministic=False):
        note("forward", obs)
        actions, values, log_probs = super().forward(obs, deterministic)
        return actions, values + GAIN, log_probs


class ScalesItsEntropy(ActorCriticPolicy):
    def evaluate_actions(self, obs, actions):
        note("evaluate", obs)
        values, log_probs, entropy = super().evaluate_actions(obs, actions)
        return values, log_probs, entropy * GAIN


class AddsNoise(ActorCriticPolicy):
    def extract_features(self, obs, features_extractor=None):
        note("features", obs)
        return super().extract_features(obs + torch.rand_like(obs) / 9, features_extractor)


class HasItsOwnDistribution(ActorCriticPolicy):
    def _build(self, lr_schedule):
        if isinstance(self.action_space, spaces.Discrete):
            self.action_dist = Tempered(self.action_space.n)
        super()._build(lr_schedule)


class HasKnownNoise(ActorCriticPolicy):
    def _build_mlp_extractor(self):
        super()._build_mlp_extractor()
        self.mlp_extractor.policy_net.extend([nn.BatchNorm1d(4, 0.1), nn.Dropout(0.2)])


POLICIES = [ScalesItsLatent, ShiftsItsValues, ScalesItsEntropy, AddsNoise]
POLICIES += [HasItsOwnDistribution, HasKnownNoise]


def first_layer(policy):
    return policy.mlp_extractor.policy_net[0]


def hook_that_scales(_, inputs, output):
    note("hook", output)
    return output * GAIN


def patched_linear(linear, x, *weights):
    note("patch", x)
    return linear(x, *weights) * 0.9


def set_gain(gain):
    global GAIN
    GAIN = gain


# What is done to the policy before the run, or by the env or a callback in the middle of it.
# One that returns a context lasts until the run ends.
CHANGES = [
    lambda p: set_gain(0.7),
    lambda p: set_gain(1.3),
    lambda p: p.action_net.register_forward_hook(hook_that_scales),
    lambda p: p.value_net.register_forward_hook(lambda _, x, y: note("watcher", y)),
    lambda p: first_layer(p).register_forward_hook(hook_that_scales),
    lambda p: p.mlp_extractor.register_forward_pre_hook(lambda _, x: x[0] * GAIN),
    lambda p: p.register_forward_hook(lambda _, x, y: note("policy hook", y[0])),
    lambda p: p.action_net.register_full_backward_hook(lambda _, x, y: note("backward", y[0])),
    lambda p: p.action_net.bias.register_hook(lambda x: note("bias", x) or x * GAIN),
    lambda p: p.value_net.weight.data.mul_(0.5).tolist(),
    lambda p: p.action_net.bias.data[:1].add_(0.5).tolist(),
    lambda p: setattr(p.value_net.bias, "data", p.value_net.bias.data + 1),
    lambda p: first_layer(p).weight.requires_grad_(False).tolist(),
    lambda p: p.mlp_extractor.value_net.__setitem__(1, nn.Softsign()),
    lambda p: setattr(p.value_net, "forward", lambda x: nn.Linear.forward(p.value_net, x) * GAIN),
    lambda p: mock.patch(
        "torch.nn.functional.linear", partial(patched_linear, torch._C._nn.linear)
    ),
    lambda p: mock.patch.object(nn.Tanh, "forward", lambda _, x: note("tanh", x) or x.sin()),
]


def penalty(log_prob):
    note("loss", log_prob)
    return 0.05 * GAIN * log_prob.square()


def with_a_term(loss):
    class WithATerm(loss):
        def policy_terms(self, batch, log_prob, advantage):
            terms = super().policy_terms(batch, log_prob, advantage)
            return terms | {"loss_penalty": penalty(log_prob)}

    return WithATerm


def decay(policy):
    note("loss", policy.action_net.weight)
    return 0.05 * GAIN * policy.action_net.weight.square().sum()


def with_decay(loss):
    class WithDecay(loss):
        def forward(self, tensordict):
            return super().forward(tensordict).set("loss_decay", decay(self.actor_network.module))

    return WithDecay


def add_to_sb3s_loss(policy, loss):
    """SB3 has no loss object, but whatever is taken from the entropy is added to its loss."""

    def evaluate_actions(obs, actions):
        values, log_prob, entropy = type(policy).evaluate_actions(policy, obs, actions)
        more = penalty(log_prob) if loss is with_a_term else decay(policy)
        return values, log_prob, entropy - more / ENTROPY

    policy.evaluate_actions = evaluate_actions


class Env(gym.Env):
    observation_space = spaces.Box(-1, 1, (WIDTH,))

    def __init__(self, action_space, on_step):
        self.action_space, self._on_step, self._steps = action_space, on_step, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._observe(), {}

    def step(self, action):
        self._steps += 1
        self._on_step(self._steps)
        reward = float(np.sum(action)) + self.np_random.normal()
        return self._observe(), reward, self._steps % 7 == 0, self._steps % 5 == 0, {}

    def _observe(self):
        return self.np_random.uniform(-1, 1, WIDTH).astype(np.float32)


def run(seed, library):
    """The program's final weights and buffers, its calls, and the next random numbers."""
    rng = random.Random(seed)

    def some(options, *counts):
        return rng.sample(options, rng.choice(counts))

    network = {"net_arch": [4], "share_features_extractor": rng.random() < 0.75}
    if lines := some(LINES, 0, 0, 1, 2, 3):
        network["features_extractor_class"] = partial(Extractor, lines=lines)
    if (
        edits_a_column in lines
    ):  # A second edit of the observation would break the first's gradient.
        network["share_features_extractor"] = True
    network["activation_fn"] = rng.choice([nn.Tanh, nn.Tanh, nn.ReLU, Activation])
    policy = type("Policy", (*some(POLICIES, 0, 0, 1, 2), ActorCriticPolicy), {})
    name, loss = (
        rng.choice(["PPO", "PPO", "A2C"]),
        rng.choice([None, None, with_a_term, with_decay]),
    )
    settings = {"n_steps": STEPS, "ent_coef": ENTROPY, "learning_rate": 3e-3}
    if name == "PPO":
        settings |= {"batch_size": STEPS, "n_epochs": 2, "target_kl": rng.choice([None, 1e-3])}
    if loss and library is not sb3:
        settings["loss_class"] = loss(PPOClipLoss if name == "PPO" else PolicyGradientLoss)
    before = some(CHANGES, 0, 0, 1, 2)
    by_env, by_callback = (
        {rng.randint(1, 2 * STEPS): change for change in some(CHANGES, 0, 0, 1)} for _ in range(2)
    )
    has_callback = bool(by_callback)

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(shortcuts, "_MIN_OPERATORS", rng.choice([2, 12])))

        def make(change):
            if change and hasattr(effect := change(model.policy), "__enter__"):
                stack.enter_context(effect)

        def callback(*_):
            make(by_callback.pop(model.num_timesteps // env.num_envs, None))
            return True

        build = partial(Env, rng.choice(ACTIONS), lambda step: make(by_env.pop(step, None)))
        env = make_vec_env(build, rng.choice([1, 1, 2]))
        env.seed(seed)
        set_random_seed(seed)
        model = getattr(library, name)(policy, env, policy_kwargs=network, device="cpu", **settings)
        model.set_logger(Logger(None, []))
        if loss and library is sb3:
            add_to_sb3s_loss(model.policy, loss)
        set_gain(1.0)
        CALLS.clear()
        for change in before:
            make(change)
        model.learn(3 * STEPS * env.num_envs, callback if has_callback else None)
        action, _ = model.predict(np.ones(WIDTH, np.float32))
    draws = torch.rand(1).item(), np.random.rand(), random.random()
    return model.policy.state_dict() | {"action": torch.tensor(action)}, CALLS.copy(), draws
