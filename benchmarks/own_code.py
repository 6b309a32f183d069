"""Code such as users write, which really runs at every call."""

from importlib import import_module
from typing import Any

import gymnasium as gym
import torch
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import Tensor, nn


class Residual(BaseFeaturesExtractor):
    def __init__(self, observation_space: gym.spaces.Box) -> None:
        super().__init__(observation_space, features_dim=32)
        self.embed = nn.Linear(observation_space.shape[0], 32)
        self.block = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 32), nn.ReLU())

    def forward(self, observations: Tensor) -> Tensor:
        embedded = self.embed(observations)
        return embedded + self.block(embedded)


class Stateful(BaseFeaturesExtractor):
    """Counts its calls, branches on its data and draws random numbers."""

    def __init__(self, observation_space: gym.spaces.Box) -> None:
        super().__init__(observation_space, features_dim=32)
        self.embed, self.calls = nn.Linear(observation_space.shape[0], 32), 0

    def forward(self, observations: Tensor) -> Tensor:
        self.calls += 1
        if observations.abs().max().item() > 2:
            observations = observations.clamp(-2, 2)
        if self.training:
            observations = observations + 0.01 * torch.randn_like(observations)
        return self.embed(observations).relu()


class Recurrent(BaseFeaturesExtractor):
    """A GRU over the numbers of an observation."""

    def __init__(self, observation_space: gym.spaces.Box) -> None:
        super().__init__(observation_space, features_dim=32)
        self.gru = nn.GRU(1, 32, batch_first=True)

    def forward(self, observations: Tensor) -> Tensor:
        return self.gru(observations[..., None])[1][0]


class Attending(BaseFeaturesExtractor):
    """A transformer's layer over the numbers of an observation."""

    def __init__(self, observation_space: gym.spaces.Box) -> None:
        super().__init__(observation_space, features_dim=32)
        self.embed = nn.Linear(1, 32)
        self.layer = nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0, batch_first=True)

    def forward(self, observations: Tensor) -> Tensor:
        return self.layer(self.embed(observations[..., None])).mean(1)


class Hooked(ActorCriticPolicy):
    """Keeps its latest logits, by a hook."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.seen: dict[str, Tensor] = {}
        self.action_net.register_forward_hook(lambda _, x, y: self.seen.update(logits=y.detach()))


def loss_with_a_term() -> type:
    from pg_plugins.objectives import PPOClipLoss  # A peer's process does not pay for the import.

    class WithATerm(PPOClipLoss):
        def policy_terms(self, batch: Any, log_prob: Tensor, advantage: Tensor) -> Any:
            terms = super().policy_terms(batch, log_prob, advantage)
            return terms | {"loss_confidence": 0.01 * log_prob.square()}

    return WithATerm


def loss_with_decay() -> type:
    from pg_plugins.objectives import PPOClipLoss

    class WithDecay(PPOClipLoss):
        def forward(self, tensordict: Any) -> Any:
            weight = self.actor_network.module.action_net.weight
            return super().forward(tensordict).set("loss_decay", 1e-3 * weight.square().sum())

    return WithDecay


def torchrl_loss(name: str) -> type:
    return getattr(import_module("torchrl.objectives"), name)


class Shaping(gym.Wrapper):
    def step(self, action: Any) -> Any:
        observation, reward, *rest = self.env.step(action)
        return observation, reward - abs(observation[0]), *rest


def shaped_cartpole() -> gym.Env:
    return Shaping(gym.make("CartPole-v1"))
