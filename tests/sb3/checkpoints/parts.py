"""Classes and functions as a user would define them in an imported module."""

from dataclasses import dataclass
from enum import Enum
from typing import ClassVar, NamedTuple

from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from tensordict import TensorDict
from torch import nn
from torchrl.objectives import ClipPPOLoss


class Extractor(BaseFeaturesExtractor):
    def __init__(self, observation_space, scale=1.0):
        super().__init__(observation_space, 5)
        self.scale = scale
        self.layer = nn.Linear(observation_space.shape[0], 5)

    def forward(self, observations):
        return self.scale * self.layer(observations)


class Cube(nn.Module):
    def forward(self, x):
        return x**3


class Policy(ActorCriticPolicy):
    pass


class NativePolicy(ActorCriticPolicy):
    """Acts through a TorchRL actor."""

    def __init__(self, *args, actor, critic, **kwargs):
        super().__init__(*args, **kwargs)
        self.actor, self.critic = actor, critic

    def _predict(self, observation, deterministic=False):
        return self.actor(TensorDict(observation=observation.float()).auto_batch_size_(1))["action"]


class Loss(ClipPPOLoss):
    pass


class Pooling(Enum):
    MEAN = 1
    MAX = 2


class Size(NamedTuple):
    width: int
    depth: int


@dataclass(frozen=True)
class Settings:
    size: Size
    pooling: Pooling


def baseline(observations):
    return observations.sum(-1)


@dataclass
class Halving:
    """A schedule that ignores the progress, and halves at each call."""

    rate: float = 0.02
    calls: ClassVar[int] = 0

    def __call__(self, _):
        self.rate /= 2
        return self.rate
