"""What the losses share: keys, the critic's and the entropy's terms, masks and reduction."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, get_args

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from tensordict.utils import NestedKey, unravel_key
from torch import Tensor
from torchrl.objectives import LossModule, ValueEstimators
from torchrl.objectives.utils import dispatch_value_estimator, distance_loss
from torchrl.objectives.value import ValueEstimatorBase

from pg_plugins._torch import BUFFERS
from pg_plugins.estimators import QMinusV
from pg_plugins.functional import distributions
from pg_plugins.functional.shapes import for_each_agent
from pg_plugins.functional.surrogates import (
    clipped_value,
    masked_mean,
    sampled_entropy,
    squared_error,
    standardized,
)
from pg_plugins.objectives.layout import alike, axes_apart, decision_shape, listed, numbers

CriticError = Literal["l2", "l1", "smooth_l1"]


class PolicyLoss(LossModule):
    """An actor's objective, with a critic's error and an entropy bonus.

    A subclass defines :meth:`policy_terms`. Coefficients are buffers: assign a number to one and
    a traced update uses it at once.

    Args:
        actor_network: A module with ``get_dist``, such as a ``ProbabilisticActor``.
        critic_network: The module that writes ``"state_value"``, if there is one to fit.
        q_network: The module that writes ``"state_action_value"``, if there is one to fit too.
        entropy_coeff: The weight of the entropy bonus.
        entropy_bonus: ``False`` sets that weight to 0.
        critic_coeff: The weight of the critic's error.
        loss_critic_type: That error: the square (``"l2"``), ``"l1"`` or ``"smooth_l1"``.
        normalize_advantage: Whether to standardise the advantages of each batch.
        normalize_advantage_exclude_dims: The axes of the advantage along which each position is
            standardised by itself. As in TorchRL, ``(-2,)`` does so for each agent.
        clip_value: How far a value may move from the batch's ``"state_value"``.
        reduction: How steps combine. Those where ``("collector", "mask")`` is false count for
            nothing.
    """

    @dataclass
    class _AcceptedKeys:
        # These two default to the actor's keys, which are lists for a composite distribution.
        action: NestedKey | list[NestedKey] = "action"
        sample_log_prob: NestedKey | list[NestedKey] = "action_log_prob"
        advantage: NestedKey = "advantage"
        value: NestedKey = "state_value"
        state_action_value: NestedKey = "state_action_value"
        value_target: NestedKey = "value_target"
        reward: NestedKey = "reward"
        done: NestedKey = "done"
        terminated: NestedKey = "terminated"
        # These are optional.
        mask: NestedKey = ("collector", "mask")
        weight: NestedKey = "step_weight"  # multiplies the advantage, as gamma^t does
        unsquashed_action: NestedKey = "unsquashed_action"
        scaled_advantage: NestedKey = "scaled_advantage"  # set before a batch is split up

    default_keys = _AcceptedKeys
    default_value_estimator = ValueEstimators.MAGAE  # TorchRL's GAE, for any number of agents
    functional = False
    critic_network_params = target_critic_network_params = None  # as TorchRL's, if not functional
    policy_in_keys: ClassVar[tuple[str, ...]] = ()  # what `policy_terms` reads, by accepted name
    policy_out_keys: ClassVar[tuple[str, ...]] = ("loss_objective",)
    replayed_methods = ("_losses",)  # Traced even when a subclass overrides `forward`.
    actor_network: Any
    entropy_coeff: Tensor
    critic_coeff: Tensor
    clip_value: Tensor | None

    def __init__(
        self,
        actor_network: TensorDictModuleBase,
        critic_network: TensorDictModuleBase | None = None,
        *,
        q_network: TensorDictModuleBase | None = None,
        entropy_coeff: float = 0.0,
        entropy_bonus: bool = True,
        critic_coeff: float = 0.5,
        loss_critic_type: CriticError = "l2",
        normalize_advantage: bool = False,
        normalize_advantage_exclude_dims: Sequence[int] = (),
        clip_value: float | None = None,
        reduction: Literal["mean", "sum", "none"] = "mean",
    ) -> None:
        super().__init__()
        if reduction not in ("mean", "sum", "none"):
            raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}.")
        if loss_critic_type not in (kinds := get_args(CriticError)):
            raise ValueError(f"loss_critic_type must be one of {kinds}, got {loss_critic_type!r}.")
        self.actor_network, self.critic_network = actor_network, critic_network
        self.q_network, self.loss_critic_type = q_network, loss_critic_type
        self.normalize_advantage, self.reduction = normalize_advantage, reduction
        self.normalize_advantage_exclude_dims = tuple(normalize_advantage_exclude_dims)
        self.register_coefficient("entropy_coeff", entropy_coeff if entropy_bonus else 0.0)
        self.register_coefficient("critic_coeff", critic_coeff)
        self.register_coefficient("clip_value", clip_value)
        if hasattr(actor_network, "dist_sample_keys"):
            own: Any = actor_network.dist_sample_keys, actor_network.log_prob_keys
            action, log_prob = (keys[0] if len(keys) == 1 else list(keys) for keys in own)
            self.set_keys(action=action, sample_log_prob=log_prob)

    @abstractmethod
    def policy_terms(
        self, batch: TensorDictBase, log_prob: Tensor, advantage: Tensor
    ) -> dict[str, Tensor]:
        """``"loss_objective"`` and any other terms or diagnostics, shaped like ``log_prob``."""

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """The loss terms to add up, beside detached diagnostics."""
        return self._losses(tensordict)

    def _losses(self, tensordict: TensorDictBase) -> TensorDictBase:
        batch = self.with_advantage(tensordict)
        log_prob, entropy, value = self._evaluate(batch)
        terms = self.policy_terms(batch, log_prob, self.scaled_advantage(batch))
        terms["entropy"] = -log_prob if entropy is None else entropy
        if value is not None:
            terms |= self.critic_terms(batch, value)

        mask = self._given_mask(batch)
        out = {name: self._reduce(term, mask) for name, term in terms.items()}
        out["loss_entropy"] = -self.entropy_coeff * out["entropy"]
        if value is not None:
            out["loss_critic"] = self.critic_coeff * out["value_error"]
        return TensorDict(
            {name: x if name.startswith("loss_") else x.detach() for name, x in out.items()},
            batch.shape if self.reduction == "none" else (),
        )

    def with_advantage(self, tensordict: TensorDictBase) -> TensorDictBase:
        """A shallow copy, in which the value estimator has written any missing advantage."""
        keys, batch = self.tensor_keys, tensordict.copy()
        if batch.get(keys.advantage, None) is None:
            if batch.get(("next", keys.reward), None) is None:
                raise KeyError(f"The batch has no {keys.advantage!r}, nor rewards to estimate it.")
            self.value_estimator(batch)
        return batch

    def scaled_advantage(self, batch: TensorDictBase) -> Tensor:
        """The advantage as :meth:`policy_terms` gets it: standardised if asked, then weighted."""
        keys = self.tensor_keys
        if batch.get(keys.scaled_advantage, None) is not None:
            return self.read(batch, keys.scaled_advantage)
        advantage = self._numbers(batch, keys.advantage).detach()
        if self.normalize_advantage:
            advantage, mask = alike(advantage, self._given_mask(batch))
            dims, stored = self.normalize_advantage_exclude_dims, batch[keys.advantage].shape
            advantage = standardized(advantage, mask, axes_apart(dims, stored, advantage))
        advantage = for_each_agent(advantage, self.decision_shape(batch))
        weighted = batch.get(keys.weight, None) is not None
        return advantage * self.read(batch, keys.weight) if weighted else advantage

    def critic_terms(self, batch: TensorDictBase, value: Tensor) -> dict[str, Tensor]:
        """``"value_error"``, which ``critic_coeff`` turns into ``"loss_critic"``."""
        keys = self.tensor_keys
        if self.clip_value is not None:
            old = self._numbers(batch, keys.value).detach()
            value = clipped_value(value, old, self.clip_value)
        target = self._numbers(batch, keys.value_target)
        error = self._error(value, target)
        if self.q_network is not None:
            q = self._numbers(self.q_network(batch.copy()), keys.state_action_value)
            error = torch.add(*alike(error, self._error(q, target)))
        return {"value_error": error}

    def log_ratio(self, batch: TensorDictBase, log_prob: Tensor) -> Tensor:
        """``log pi(a|s) - log pi_old(a|s)``."""
        old = (batch[key].detach() for key in listed(self.tensor_keys.sample_log_prob))
        return log_prob - distributions.total(old, log_prob.shape)

    def decision_shape(self, batch: TensorDictBase) -> torch.Size:
        """The batch's shape, and then the number of agents if each of several has an action."""
        return decision_shape(batch, self.tensor_keys)

    def read(self, batch: TensorDictBase, key: NestedKey) -> Tensor:
        """An entry with one number for each step or each agent, in :meth:`decision_shape`."""
        return for_each_agent(self._numbers(batch, key).detach(), self.decision_shape(batch))

    def mask(self, batch: TensorDictBase) -> Tensor | None:
        """Which steps count, or ``None`` if all do."""
        key = self.tensor_keys.mask
        return None if batch.get(key, None) is None else self.read(batch, key)

    @property
    def ignores_padding(self) -> bool:
        """Whether rows that ``("collector", "mask")`` leaves out surely change nothing."""
        return self.tensor_keys.mask == self.default_keys.mask

    def register_coefficient(self, name: str, value: float | None) -> None:
        """Keep ``value`` as a buffer of the actor's dtype and device."""
        trained = (x for x in self.parameters() if x.requires_grad and x.is_floating_point())
        like = next(trained, None)
        if like is None:
            like = torch.empty(0, device=next(self.parameters(), torch.empty(0)).device)
        kind: Any = {"dtype": like.dtype, "device": like.device}
        self.register_buffer(name, None if value is None else torch.tensor(float(value), **kind))

    def __setattr__(self, name: str, value: Any) -> None:
        buffers = vars(self).get(BUFFERS, {})
        if name not in buffers or isinstance(value, Tensor):
            super().__setattr__(name, value)
        elif value is None or buffers[name] is None:
            self.register_coefficient(name, value)
        else:
            buffers[name].fill_(value)

    @property
    def in_keys(self) -> list[NestedKey]:
        names, networks = ["action", "advantage", *self.policy_in_keys], list(self.children())
        if self.critic_network is not None:
            names += ["value_target"] + ["value"] * (self.clip_value is not None)
        keys = [key for network in networks for key in self._inputs_of(network)]
        keys += [key for name in names for key in listed(getattr(self.tensor_keys, name))]
        return list(dict.fromkeys(map(unravel_key, keys)))

    @property
    def out_keys(self) -> list[NestedKey]:
        critic = [] if self.critic_network is None else ["loss_critic", "value_error"]
        return [*self.policy_out_keys, "loss_entropy", "entropy", *critic]

    def make_value_estimator(self, value_type: Any = None, **hyperparams: Any) -> PolicyLoss:
        """Choose what computes missing advantages: an estimator, its class, or TorchRL's enum."""
        value_type = value_type or self.default_value_estimator
        if isinstance(value_type, type):
            q = {"q_network": self.q_network} if issubclass(value_type, QMinusV) else {}
            value_type = value_type(**{"value_network": self.critic_network, **q, **hyperparams})
        if isinstance(value_type, ValueEstimatorBase):
            super().make_value_estimator(value_type)
        else:
            dispatch_value_estimator(self, value_type, supported=ValueEstimators, **hyperparams)
        self._forward_value_estimator_keys()
        return self

    def _forward_value_estimator_keys(self, **_: Any) -> None:
        if (estimator := self._value_estimator) is not None:
            ours, theirs = vars(self.tensor_keys), vars(estimator.tensor_keys)
            shared = {k: x for k, x in ours.items() if k in theirs and not isinstance(x, list)}
            estimator.set_keys(**shared)

    def _inputs_of(self, network: Any) -> list[NestedKey]:
        return [] if network is self._value_estimator else getattr(network, "in_keys", [])

    def _evaluate(self, batch: TensorDictBase) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The log-probability of each action, the entropy and the value."""
        keys, actor, critic = self.tensor_keys, self.actor_network, self.critic_network
        unsquashed = batch.get(keys.unsquashed_action, None)
        if hasattr(actor, "evaluate_with"):  # one pass through the layers that the two share
            return actor.evaluate_with(critic, batch, batch[keys.action], unsquashed)
        distribution = actor.get_dist(batch.copy())
        parts = distribution if isinstance(distribution, Mapping) else {keys.action: distribution}
        log_probs, entropies = [], []
        for key, part in parts.items():
            if unsquashed is None or len(parts) > 1:
                log_probs.append(distributions.log_prob(part, batch[key].detach()))
            else:
                log_probs.append(distributions.squashed_log_prob(part, unsquashed.detach()))
            exact = distributions.entropy(part)
            entropies.append(sampled_entropy(log_probs[-1]) if exact is None else exact)
        shape = self.decision_shape(batch)
        log_prob, entropy = (distributions.total(x, shape) for x in (log_probs, entropies))
        value = None if critic is None else self._numbers(critic(batch.copy()), keys.value)
        return log_prob, entropy, value

    def _numbers(self, batch: TensorDictBase, key: NestedKey) -> Tensor:
        return numbers(batch, key, self.decision_shape(batch))

    def _error(self, value: Tensor, target: Tensor) -> Tensor:
        value, target = alike(value, target)
        if self.loss_critic_type == "l2":
            return squared_error(value, target)
        return distance_loss(value, target.detach(), self.loss_critic_type)

    def _given_mask(self, batch: TensorDictBase) -> Tensor | None:
        key = self.tensor_keys.mask
        return None if batch.get(key, None) is None else self._numbers(batch, key)

    def _reduce(self, term: Tensor, mask: Tensor | None) -> Tensor:
        term, mask = alike(term, mask)
        if self.reduction == "mean":
            return masked_mean(term, mask)
        term = term if mask is None else torch.where(mask, term, 0.0)
        return term.sum() if self.reduction == "sum" else term
