"""What can be added to any actor-critic policy: normalisation, other variances and a Q network."""

from functools import cache
from typing import Any, Literal

import torch
from gymnasium import spaces
from stable_baselines3.common.distributions import DiagGaussianDistribution
from stable_baselines3.common.policies import ActorCriticPolicy, BaseModel
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.torch_layers import create_mlp
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from torch import Tensor, nn

from pg_plugins.sb3.normalization import Normalized, ObservationNormalizer
from pg_plugins.sb3.policies import renew_optimizer

Variance = Literal["learned", "fixed", "state"]
_EXTRACTORS = ("features_extractor", "pi_features_extractor", "vf_features_extractor")


class StateDependentGaussian(DiagGaussianDistribution):
    """The network gives the mean, and what to add to the log standard deviation."""

    def proba_distribution(self, mean_actions: Tensor, log_std: Tensor) -> Any:
        mean, offset = mean_actions.chunk(2, -1)
        return super().proba_distribution(mean, (log_std + offset).clamp(-20, 2))


class _Extensions:
    def __init__(
        self: Any,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        *,
        extensions: dict[str, Any],
        **kwargs: Any,
    ) -> None:
        super().__init__(observation_space, action_space, lr_schedule, **kwargs)  # type: ignore[call-arg]
        self._extensions, before = extensions, list(map(id, self.parameters()))
        if extensions.get("normalize_observations"):
            _normalize_observations(self)
        if "variance" in extensions:
            _set_variance(self, extensions["variance"])
        if extensions.get("q_network"):
            _add_q_network(self)
        if list(map(id, self.parameters())) != before:
            renew_optimizer(self, lr_schedule)

    def _get_constructor_parameters(self: Any) -> dict[str, Any]:
        return super()._get_constructor_parameters() | {"extensions": self._extensions}  # type: ignore[misc]

    def predict_q(self: Any, obs: PyTorchObs, actions: Tensor) -> Tensor:
        features: Any = BaseModel.extract_features(self, obs, self.vf_features_extractor)
        parts = [features] if isinstance(features, Tensor) else list(features.values())
        parts.append(preprocess_obs(actions, self.action_space, normalize_images=False))
        return self.q_net(torch.cat([part.flatten(1) for part in parts], 1))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _blank, (type(self).__bases__[1],), self.__getstate__()


@cache
def extended(policy_class: type[ActorCriticPolicy]) -> type[ActorCriticPolicy]:
    """The policy class, with one more argument: `extensions`."""
    return type(policy_class.__name__, (_Extensions, policy_class), {"__module__": __name__})


def _blank(policy_class: type[ActorCriticPolicy]) -> ActorCriticPolicy:
    return object.__new__(extended(policy_class))


def _normalize_observations(policy: ActorCriticPolicy) -> None:
    normalizer = ObservationNormalizer(policy.observation_space)
    extractors = {name: getattr(policy, name) for name in _EXTRACTORS}
    wrapped = {extractor: Normalized(normalizer, extractor) for extractor in extractors.values()}
    for name, extractor in extractors.items():
        setattr(policy, name, wrapped[extractor])


def _set_variance(policy: ActorCriticPolicy, variance: Variance) -> None:
    gaussian = type(policy.action_dist) is DiagGaussianDistribution
    if not (gaussian or (variance == "fixed" and hasattr(policy, "log_std"))):
        raise ValueError(
            f"variance={variance!r} needs a Gaussian policy: Box actions, and neither gSDE nor a "
            "TorchRL actor."
        )
    policy.log_std.requires_grad_(False)
    if variance == "state":
        mean: Any = policy.action_net
        policy.action_net = nn.Linear(
            mean.in_features, 2 * mean.out_features, mean.bias is not None
        )
        for new, old in zip(policy.action_net.parameters(), mean.parameters(), strict=True):
            new.data = torch.cat([old.data, torch.zeros_like(old)])
        policy.action_dist = StateDependentGaussian(mean.out_features)


def _add_q_network(policy: ActorCriticPolicy) -> None:
    arch = policy.net_arch.get("vf", []) if isinstance(policy.net_arch, dict) else policy.net_arch
    inputs = policy.features_dim + spaces.flatdim(policy.action_space)
    # Without a hidden layer, an action would be worth the same in every state.
    policy.q_net = nn.Sequential(*create_mlp(inputs, 1, arch or [64], policy.activation_fn))
