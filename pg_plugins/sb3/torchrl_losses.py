"""TorchRL's own policy losses, and subclasses of them, as an algorithm's `loss_class`."""

from collections.abc import Iterator, Mapping
from copy import copy
from functools import cache
from numbers import Real
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import ProbabilisticTensorDictModule
from torch import Tensor, nn
from torch import distributions as D
from torchrl.objectives import A2CLoss, KLPENPPOLoss, PPOLoss, ReinforceLoss

from pg_plugins.functional import distributions
from pg_plugins.objectives import PolicyLoss, PPOPenaltyLoss
from pg_plugins.sb3.critic_rate import used_by_actor
from pg_plugins.sb3.policies.context import STEP_INDEX
from pg_plugins.sb3.policies.views import ActorView, CriticView, policy_actions
from pg_plugins.sb3.settings import BadSetting, takes
from pg_plugins.tracing.islands import foreign_parts
from pg_plugins.tracing.known import is_foreign

TORCHRL_LOSSES = PPOLoss, A2CLoss, ReinforceLoss  # ClipPPOLoss and KLPENPPOLoss are PPOLosses.
_KEYS = PPOPenaltyLoss.default_keys()
_THEIR_SETTINGS = {"kl_coeff": "beta"}
_OUR_TERMS = {"loss_actor": "loss_objective", "loss_value": "loss_critic"}
_APPLIED_IF_LACKING = {"normalize_advantage", "entropy_coeff", "critic_coeff"}


def build(kind: type, policy: Any, settings: Mapping[str, Any], given: Mapping[str, Any]) -> Any:
    """The loss, with whichever `settings` it takes, and with all of the `given` arguments."""
    arguments = {name: x for name, x in _translated(settings).items() if takes(kind, name)}
    base = _torchrl_base(kind)
    if lost := [
        name for name in _translated(settings) if takes(base, name) and name not in arguments
    ]:
        raise BadSetting(
            f"{kind.__name__} would ignore the model's settings for {', '.join(lost)}. "
            f"Have its constructor take `**kwargs` and pass them on to {base.__name__}'s."
        )
    if "kl_coeff" in settings and "beta" not in arguments:
        raise BadSetting(f"`kl_penalty` is set, but {kind.__name__} has no KL penalty.")
    if "q_network" in settings:
        raise BadSetting(f"QMinusV needs a loss that fits its Q, and {kind.__name__} does not.")
    actor, critic = _Actor(policy), CriticView(policy)
    # These losses pass on only the entries that a network lists.
    actor.in_keys = [*actor.in_keys, STEP_INDEX, "action", _KEYS.unsquashed_action]
    critic.in_keys = [*critic.in_keys, STEP_INDEX]
    loss = _with_replayed_base(kind)(actor, critic, **arguments | dict(given))
    if isinstance(loss, A2CLoss) and loss.entropy_bonus is not False:
        loss.entropy_bonus = True  # A weight of 0 turns it off for good, but the weight may change.
    if loss.functional and not loss.critic_network_params.requires_grad:
        loss.separate_losses = True  # Only PPO's losses keep this argument.
        reread_parameters(loss, policy)
    return loss


def reread_parameters(loss: Any, policy: Any) -> None:
    """A functional loss holds its networks' parameters, which a new or copied policy replaces."""
    if not (isinstance(loss, TORCHRL_LOSSES) and loss.functional):
        return
    loss.convert_to_functional(loss.actor_network, "actor_network")
    # Both networks hold the whole policy, so TorchRL would take every weight for a shared one.
    shared = used_by_actor(policy) if getattr(loss, "separate_losses", False) else None
    if loss.critic_network is not None:
        loss.convert_to_functional(loss.critic_network, "critic_network", compare_against=shared)


class LossAdapter(PolicyLoss):
    """Gives one of TorchRL's losses its batches, and names its terms as our own losses do.

    It also applies the settings for which that loss has no argument.
    """

    def __init__(self, loss: Any, settings: Mapping[str, Any]) -> None:
        super().__init__(loss.actor_network, loss.critic_network, reduction=loss.reduction)
        self.loss = loss
        _ = loss.in_keys  # ReinforceLoss would list them in its first call, which prevents tracing.
        lacking = (name for name in _APPLIED_IF_LACKING if not hasattr(loss, name))
        self._own_settings = {name for name in lacking if not takes(type(loss), name)}
        self.update({name: settings[name] for name in self._own_settings})

    def update(self, settings: Mapping[str, Any]) -> None:
        """Pass on some changed settings."""
        for name, value in _translated(settings).items():
            if name == "critic_coeff" and getattr(self.loss, name, value) is None:
                raise BadSetting(f"`vf_coef` was 0, so {type(self.loss).__name__} has no critic.")
            if name == "clip_value" and self.loss.clip_value is None and value is not None:
                value = self.entropy_coeff.new_tensor(value)  # An empty buffer takes no number.
            if name in self._own_settings or hasattr(self.loss, name):
                setattr(self if name in self._own_settings else self.loss, name, value)

    def take_over_normalizing(self) -> None:
        """TorchRL's own standardising knows nothing of masks, steps' weights or other ranks."""
        if getattr(self.loss, "normalize_advantage", False):
            self.loss.normalize_advantage, self.normalize_advantage = False, True
            self._own_settings.add("normalize_advantage")

    @property
    def ignores_padding(self) -> bool:
        return not (isinstance(self.loss, KLPENPPOLoss) or foreign_parts(self.loss))

    def policy_terms(self, *_: Any) -> dict[str, Tensor]:
        raise NotImplementedError("TorchRL's loss computes all the terms.")

    def _losses(self, tensordict: TensorDictBase) -> TensorDictBase:
        batch = tensordict.copy()
        batch["action"] = policy_actions(self.actor_network.module, batch["action"])
        batch["advantage"] = self.scaled_advantage(tensordict)
        for key in ("advantage", "state_value", "value_target"):
            batch[key] = batch[key].reshape(*batch.shape, 1)
        terms = {_OUR_TERMS.get(name, name): x for name, x in self.loss(batch).items()}

        if "critic_coeff" in self._own_settings:
            terms["value_error"] = terms["loss_critic"].detach()
            terms["loss_critic"] = self.critic_coeff * terms["loss_critic"]
        elif "loss_critic" in terms and getattr(self.loss, "critic_coeff", None) is not None:
            weight = torch.as_tensor(self.loss.critic_coeff).clamp(min=1e-30)
            terms["value_error"] = terms["loss_critic"].detach() / weight
        if "entropy_coeff" in self._own_settings and "loss_entropy" not in terms:
            log_prob, entropy, _ = self._evaluate(tensordict)
            entropy = self._reduce(-log_prob if entropy is None else entropy, self.mask(batch))
            terms |= {"entropy": entropy.detach(), "loss_entropy": -self.entropy_coeff * entropy}
        return TensorDict(terms)


class _Actor(ActorView):
    """The policy, with what TorchRL's losses expect of a `ProbabilisticActor`."""

    def __init__(self, policy: Any) -> None:
        super().__init__(policy)
        self.old_policy = ProbabilisticTensorDictModule(
            {"parameters": _KEYS.old_distribution}, ["action"], distribution_class=_OldPolicy
        )

    def modules(self, *_: Any) -> Iterator[nn.Module]:
        """`KLPENPPOLoss` must find one probabilistic module, and the policy may have its own."""
        yield from (self, self.old_policy)

    def build_dist_from_params(self, tensordict: TensorDictBase) -> D.Distribution:
        return self.old_policy.get_dist(tensordict)

    def get_dist(self, tensordict: TensorDictBase) -> D.Distribution:
        """A distribution that takes the batch's flat actions, whatever its own shape."""
        distribution = super().get_dist(tensordict)
        unsquashed = tensordict.get(_KEYS.unsquashed_action, None)

        def log_prob(action: Tensor) -> Tensor:
            if action is not tensordict.get("action", None):
                return distribution.log_prob(action)
            if unsquashed is not None:  # Once tanh saturates, only this tells the probability.
                return distributions.squashed_log_prob(distribution, unsquashed)
            return distribution.log_prob(
                action.reshape(*tensordict.shape, *distribution.event_shape)
            )

        exact = copy(distribution)
        vars(exact)["log_prob"] = log_prob
        return exact


class _OldPolicy(D.Distribution):
    """The policy that acted, of which only its KL divergence from the present one is known."""

    def __init__(self, parameters: Tensor) -> None:
        super().__init__(parameters.shape[:-1], validate_args=False)
        self.parameters = parameters


@D.register_kl(_OldPolicy, D.Distribution)
def _kl_divergence(old: _OldPolicy, new: D.Distribution) -> Tensor:
    parameters = distributions.parameters(new, old.batch_shape)
    return distributions.kl_divergence(new, old.parameters, parameters)


def _translated(settings: Mapping[str, Any]) -> dict[str, Any]:
    """TorchRL would keep a whole number in a tensor of integers, and refuses NumPy's numbers."""
    return {
        _THEIR_SETTINGS.get(name, name): float(x)
        if isinstance(x, Real) and type(x) is not bool
        else x
        for name, x in settings.items()
    }


def _torchrl_base(kind: type) -> Any:
    return next(each for each in kind.__mro__ if each.__module__.startswith("torchrl."))


@cache
def _with_replayed_base(kind: Any) -> type:
    """The class, or if it overrides `forward`, one in which `super().forward` can be traced."""
    if not is_foreign(kind.forward):
        return kind
    base = _torchrl_base(kind)

    class Replayed(base):  # type: ignore[misc, valid-type]
        replayed_methods = ("_losses",)
        _losses = base.forward

        def forward(self, *args: Any, **kwargs: Any) -> Any:
            return self._losses(*args, **kwargs)

        def __reduce__(self) -> Any:
            return _blank, (kind,), self.__getstate__()

    return type(kind.__name__, (kind, Replayed), {"__module__": kind.__module__})


def _blank(kind: type) -> Any:
    return object.__new__(_with_replayed_base(kind))
