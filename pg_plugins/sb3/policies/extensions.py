"""What can be added to any actor-critic policy, in any combination."""

import math
from functools import cache
from typing import Any, Literal

import torch
from gymnasium import spaces
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.distributions import DiagGaussianDistribution
from stable_baselines3.common.policies import ActorCriticPolicy, BaseModel
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.torch_layers import create_mlp
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from torch import Tensor, nn

from pg_plugins.sb3.envs.structure import leaves
from pg_plugins.sb3.policies.asymmetry import graft_critic, subspace
from pg_plugins.sb3.policies.heads import ActionHeads, WithActionHeads, install_heads, with_offset
from pg_plugins.sb3.policies.masks import MASKED_METHODS, ContribMasked, taking_masks
from pg_plugins.sb3.policies.memory import WithStatePerRow
from pg_plugins.sb3.policies.normalization import Normalized, ObservationNormalizer
from pg_plugins.sb3.policies.simple import renew_optimizer

Variance = Literal["learned", "fixed", "state"]
_EXTRACTORS = ("features_extractor", "pi_features_extractor", "vf_features_extractor")


class StateDependentGaussian(DiagGaussianDistribution):
    """The network gives the mean, and what to add to the log standard deviation."""

    def proba_distribution(self, mean_actions: Tensor, log_std: Tensor) -> Any:
        return super().proba_distribution(*with_offset(mean_actions, log_std))


class _Extensions:
    def __init__(
        self: Any,
        observation_space: Any,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        *,
        extensions: dict[str, Any],
        **kwargs: Any,
    ) -> None:
        build: Any = super().__init__
        if "keys" in extensions:
            actor, critic = (subspace(observation_space, keys) for keys in extensions["keys"])
            kwargs["share_features_extractor"] = False
            build(actor, action_space, lr_schedule, **kwargs)
        else:
            build(observation_space, action_space, lr_schedule, **kwargs)
        self._extensions, before = extensions, list(map(id, self.parameters()))
        if "keys" in extensions:
            donor = type(self)(critic, action_space, lr_schedule, extensions={}, **kwargs)
            graft_critic(self, donor, observation_space)
        if "heads" in extensions:
            state_variance = extensions.get("variance") == "state"
            actions, family = extensions["heads"]
            install_heads(self, ActionHeads(actions, family, state_variance))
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
        space = self._extensions.get("heads", [self.action_space])[0]
        parts += _action_features(actions.reshape(len(actions), -1), space)
        return self.q_net(torch.cat([part.flatten(1) for part in parts], 1))


def extended(policy_class: type, extensions: dict[str, Any]) -> Any:
    """The class to build for a policy. With any `extensions`, it takes them as an argument."""
    needs = {
        _Extensions: bool(extensions),
        WithActionHeads: "heads" in extensions,
        WithStatePerRow: issubclass(policy_class, RecurrentActorCriticPolicy),
        ContribMasked: issubclass(policy_class, MaskableActorCriticPolicy),
    }
    bases = (*filter(needs.get, needs), policy_class)
    return _combined(bases, "masks" in extensions) if any(needs.values()) else policy_class


@cache
def _combined(bases: tuple[type, ...], masks: bool) -> type:
    def pickled(policy: nn.Module, protocol: Any) -> Any:
        return _blank, (bases, masks), policy.__getstate__()

    methods = {name: taking_masks(getattr(bases[-1], name)) for name in MASKED_METHODS if masks}
    members = methods | {"takes_masks": masks, "__module__": __name__, "__reduce_ex__": pickled}
    return type(bases[-1].__name__, bases, members)


def _blank(bases: tuple[type, ...], masks: bool) -> Any:
    return object.__new__(_combined(bases, masks))


def _normalize_observations(policy: ActorCriticPolicy) -> None:
    normalizer = ObservationNormalizer(policy.observation_space)
    extractors = {name: getattr(policy, name) for name in _EXTRACTORS}
    wrapped = {extractor: Normalized(normalizer, extractor) for extractor in extractors.values()}
    for name, extractor in extractors.items():
        setattr(policy, name, wrapped[extractor])


def _set_variance(policy: ActorCriticPolicy, variance: Variance) -> None:
    gaussian = type(policy.action_dist) is DiagGaussianDistribution
    adaptable = variance == "fixed" or isinstance(policy.action_dist, ActionHeads)
    if not (gaussian or (adaptable and hasattr(policy, "log_std"))):
        raise ValueError(
            f"variance={variance!r} needs a Gaussian policy: Box actions, and none of gSDE, a "
            "Beta distribution or a TorchRL actor."
        )
    policy.log_std.requires_grad_(False)
    if variance == "state" and gaussian:
        mean: Any = policy.action_net
        policy.action_net = nn.Linear(
            mean.in_features, 2 * mean.out_features, mean.bias is not None
        )
        for new, old in zip(policy.action_net.parameters(), mean.parameters(), strict=True):
            new.data = torch.cat([old.data, torch.zeros_like(old)])
        policy.action_dist = StateDependentGaussian(mean.out_features)


def _action_features(actions: Tensor, space: spaces.Space) -> list[Tensor]:
    """Each part of the action, with its choices one-hot."""
    parts = [leaf for _, leaf in leaves(space)]
    columns = actions.split([math.prod(part.shape) for part in parts], 1)
    plain = (spaces.MultiDiscrete(x.nvec.ravel()) if hasattr(x, "nvec") else x for x in parts)
    return [preprocess_obs(*pair, False) for pair in zip(columns, plain, strict=True)]  # type: ignore[misc]


def _add_q_network(policy: Any) -> None:
    arch = policy.net_arch.get("vf", []) if isinstance(policy.net_arch, dict) else policy.net_arch
    actions = policy._extensions.get("heads", [policy.action_space])[0]
    inputs = policy.vf_features_extractor.features_dim + spaces.flatdim(actions)
    # Without a hidden layer, an action would be worth the same in every state.
    policy.q_net = nn.Sequential(*create_mlp(inputs, 1, arch or [64], policy.activation_fn))
