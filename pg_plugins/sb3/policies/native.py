"""A user's own TorchRL actor and critic, as a Stable-Baselines3 policy."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from tensordict import TensorDict
from tensordict.nn import TensorDictModuleBase
from torch import Tensor
from torch import distributions as D
from torchrl.modules import OneHotCategorical

from pg_plugins.functional.distributions import entropy, per_step
from pg_plugins.sb3.policies.simple import renew_optimizer


class TorchRLPolicy(ActorCriticPolicy):
    """Trains the modules given as ``policy_kwargs={"actor": ..., "critic": ...}``, in place.

    They get the observation under their input key, or a Dict's entries under their own names:
    as floats, with discrete values one-hot and images scaled to [0, 1].

    Args:
        actor: A module with ``get_dist``, such as a ``ProbabilisticActor``.
        critic: A module whose last output is the state's value, such as a ``ValueOperator``.
    """

    row_wise = False
    actor: Any

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        *,
        actor: TensorDictModuleBase,
        critic: TensorDictModuleBase | None = None,
        **kwargs: Any,
    ) -> None:
        if not hasattr(actor, "get_dist"):
            raise ValueError("`actor` must have `get_dist`, as a ProbabilisticActor does.")
        if kwargs.get("use_sde"):
            raise ValueError("`use_sde` does not work with a TorchRL actor.")
        kwargs |= {"features_extractor_class": _Unchanged, "share_features_extractor": True}
        super().__init__(observation_space, action_space, lr_schedule, **kwargs)
        self.actor, self.critic = actor, critic
        self.action_dist = _Distribution()  # type: ignore[assignment]
        self._try_out()
        renew_optimizer(self, lr_schedule)

    def _build(self, lr_schedule: Schedule) -> None:
        """The networks are given."""

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | {"actor": self.actor, "critic": self.critic}

    def forward(self, obs: Tensor, deterministic: bool = False) -> tuple[Tensor, Tensor, Tensor]:
        distribution = self.get_distribution(obs)
        actions = distribution.get_actions(deterministic)
        shaped = actions.reshape((-1, *self.action_space.shape))  # type: ignore[misc]
        return shaped, self.predict_values(obs), distribution.log_prob(actions)

    def evaluate_actions(
        self, obs: PyTorchObs, actions: Tensor
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        distribution = self.get_distribution(obs)
        return self.predict_values(obs), distribution.log_prob(actions), distribution.entropy()

    def get_distribution(self, obs: PyTorchObs) -> Any:
        distribution = self.actor.get_dist(self._inputs(obs, self.actor))
        if isinstance(distribution, D.OneHotCategorical | OneHotCategorical):
            distribution = D.Categorical(logits=distribution.logits)
        self.action_dist.distribution = distribution
        return self.action_dist

    def predict_values(self, obs: PyTorchObs) -> Tensor:
        inputs = self._inputs(obs, self.critic or self.actor)
        if self.critic is None:
            return torch.zeros(len(inputs), 1, device=self.device)
        return self.critic(inputs)[self.critic.out_keys[-1]].reshape(len(inputs), 1)

    def _inputs(self, obs: PyTorchObs, module: TensorDictModuleBase) -> TensorDict:
        features: Any = self.extract_features(obs)
        entries = features if isinstance(features, dict) else {module.in_keys[0]: features}
        return TensorDict(entries, [len(next(iter(entries.values())))])

    @torch.no_grad()
    def _try_out(self) -> None:
        """One call gives lazy layers their shapes, and shows whether the modules fit the env."""
        self.to(self.device).set_training_mode(False)
        observation = blank_observation(self)
        sample = self.get_distribution(observation).get_actions()
        self.predict_values(observation)
        self.set_training_mode(True)
        expected = self.action_space
        sizes = np.ravel(getattr(expected, "nvec", getattr(expected, "n", 0)))
        distribution = self.action_dist.distribution
        choices = distribution.logits.shape[-1] if isinstance(distribution, D.Categorical) else 0
        discrete = isinstance(expected, spaces.Discrete | spaces.MultiDiscrete)
        if sample.numel() != np.prod(expected.shape) or (discrete and choices > sizes.min()):  # type: ignore[arg-type]
            raise ValueError(f"The actor's {distribution} does not give actions of {expected}.")


def blank_observation(policy: ActorCriticPolicy) -> PyTorchObs:
    """A batch of one observation that is all zeros."""

    def zeros(space: Any) -> Any:
        if isinstance(space, spaces.Dict):
            return {key: zeros(part) for key, part in space.items()}
        return np.zeros((1, *space.shape), space.dtype)

    return policy.obs_to_tensor(zeros(policy.observation_space))[0]


class _Unchanged(BaseFeaturesExtractor):
    def __init__(self, observation_space: spaces.Space) -> None:
        super().__init__(observation_space, spaces.flatdim(observation_space))

    def forward(self, observation: Any) -> Any:
        return _without_index_axis(observation, self._observation_space)


def _without_index_axis(observation: Any, space: Any) -> Any:
    """A buffer stores a Discrete observation with an axis of its own, which one-hot keeps."""
    if isinstance(space, spaces.Dict):
        return {key: _without_index_axis(part, space[key]) for key, part in observation.items()}
    return observation.flatten(1) if isinstance(space, spaces.Discrete) else observation


class _Distribution:
    """The latest torch distribution, with the methods that SB3 calls."""

    distribution: Any
    unsquashed: Tensor | None = None  # the latest sample before its transforms, if there are any

    def get_actions(self, deterministic: bool = False) -> Tensor:
        return self.mode() if deterministic else self.sample()

    def sample(self) -> Tensor:
        if (transformed := self._transformed()) is None:
            return self.distribution.sample()
        self.unsquashed = transformed.base_dist.sample()
        return D.ComposeTransform(transformed.transforms)(self.unsquashed)

    def mode(self) -> Tensor:
        if hasattr(type(self.distribution), "deterministic_sample"):
            return self.distribution.deterministic_sample
        if (transformed := self._transformed()) is not None:
            return D.ComposeTransform(transformed.transforms)(transformed.base_dist.mean)
        discrete = self.distribution.support.is_discrete
        return self.distribution.mode.nan_to_num() if discrete else self.distribution.mean

    def log_prob(self, actions: Tensor) -> Tensor:
        shape = self.distribution.batch_shape + self.distribution.event_shape
        return per_step(self.distribution.log_prob(actions.reshape(shape)), shape[:1])

    def entropy(self) -> Tensor | None:
        exact = entropy(self.distribution)
        return None if exact is None else per_step(exact, exact.shape[:1])

    def _transformed(self) -> Any:
        """The distribution, without any `Independent` around it, if it transforms a sample."""
        inner = self.distribution
        while isinstance(inner, D.Independent):
            inner = inner.base_dist
        return inner if isinstance(inner, D.TransformedDistribution) else None
