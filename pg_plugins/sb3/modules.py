"""Builds a model's estimator and loss, and keeps them in step with its settings."""

from collections import defaultdict
from collections.abc import Collection
from typing import Any

import torch
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import Tensor, nn
from torchrl.objectives import LossModule
from torchrl.objectives.value import ValueEstimatorBase

from pg_plugins.estimators import MonteCarlo
from pg_plugins.functional.transfers import has_float64
from pg_plugins.sb3.policies.context import is_recurrent
from pg_plugins.sb3.policies.native import TorchRLPolicy
from pg_plugins.sb3.settings import BadSetting, takes
from pg_plugins.sb3.torchrl_losses import LossAdapter

Settings = dict[str, Any]
Recipe = tuple[type, Settings]  # a class, and the arguments with which to build it


class SettingChanges:
    """Only changed settings are passed on to a part, so what a user sets on the part stays."""

    def __init__(self) -> None:
        self.latest = defaultdict[str, Settings](dict)

    def of(self, part: str, settings: Settings, fixed: Collection[str] = ()) -> Settings:
        """Those of a part's settings that differ from the last time, but for the `fixed` ones."""
        before, self.latest[part] = self.latest[part], settings
        if before == settings:
            return {}
        others = {k: x for k, x in settings.items() if before.get(k, x) is not x and k not in fixed}
        return {name: value for name, value in others.items() if before[name] != value}


def build_estimator(
    kind: type, settings: Settings, required: Settings, device: torch.device
) -> ValueEstimatorBase:
    """It is given all `required` arguments, and whichever of the `settings` it takes."""
    estimator = kind(**{name: x for name, x in settings.items() if takes(kind, name)} | required)
    return (estimator if has_float64(device) else estimator.float()).to(device)


def torchrl_estimator_settings(actor: nn.Module, n_steps: int) -> Settings:
    """Its loop over the steps is traced if it is short. A long one is slow even to record."""
    return {"actor_network": actor, "vectorized": n_steps > 128}


def update_estimator(estimator: ValueEstimatorBase, settings: Settings) -> None:
    for name, value in settings.items():
        if isinstance(held := getattr(estimator, name, None), Tensor):
            held.fill_(value)
        elif hasattr(estimator, name):
            vars(estimator)[name] = value


def update_loss(loss: LossModule, settings: Settings, strict: bool) -> None:
    """With `strict`, a setting that the loss keeps under another name is an error."""
    if isinstance(loss, LossAdapter):
        loss.update(settings)
        return
    for name, value in settings.items():
        if strict and not hasattr(loss, name):
            raise BadSetting(
                f"{name!r} has changed, but {type(loss).__name__} has no attribute of that name. "
                f"Keep it with `self.register_coefficient({name!r}, ...)`."
            )
        setattr(loss, name, value)


def needs_critic(estimator: ValueEstimatorBase) -> bool:
    return not isinstance(estimator, MonteCarlo) or estimator.baseline == "value"


def refuse_misfits(estimator: Any, policy: ActorCriticPolicy, discount_gradient: bool) -> None:
    """Raise if the estimator cannot go with the policy, or with weights of gamma^t."""
    if discount_gradient and getattr(estimator, "weights", None) == "trajectory":
        raise BadSetting(
            "`discount_gradient` cannot go with whole-trajectory weights, which hold "
            "gamma^t already."
        )
    if is_recurrent(policy) and getattr(estimator, "baseline", None) == "optimal":
        raise BadSetting(
            "The optimal baseline cannot go with a recurrent policy: it needs the gradient "
            "of each step by itself."
        )
    if needs_critic(estimator) and isinstance(policy, TorchRLPolicy) and policy.critic is None:
        raise BadSetting(f"{type(estimator).__name__} needs a `critic` in policy_kwargs.")


def adopt_parameters(policy: ActorCriticPolicy, loss: LossModule) -> None:
    """Have a loss's own parameters trained and saved with the policy's."""
    known = set(policy.parameters())
    if own := [parameter for parameter in loss.parameters() if parameter not in known]:
        policy.loss_parameters = nn.ParameterList(own)
        policy.optimizer.add_param_group({"params": own})
