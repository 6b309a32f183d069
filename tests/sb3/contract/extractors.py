"""A user's extractor, around any layer of six features."""

from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn


class Extractor(BaseFeaturesExtractor):
    def __init__(self, space, layer):
        super().__init__(space, 6)
        self.net = nn.Sequential(nn.Linear(*space.shape, 6, bias=False), layer(), nn.Tanh())

    def forward(self, observations):
        return self.net(observations)


def with_layer(layer):
    """`policy_kwargs` for the layer that `layer()` makes."""
    return {"features_extractor_class": Extractor, "features_extractor_kwargs": {"layer": layer}}
