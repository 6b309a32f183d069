"""One action distribution for any mix of choices and continuous parts, with or without masks."""

from collections.abc import Iterator
from contextvars import ContextVar
from functools import cache
from typing import Any, Literal, NamedTuple, Self

import torch
from gymnasium import spaces
from stable_baselines3.common.distributions import Distribution
from torch import Tensor, nn
from torch import distributions as D

from pg_plugins.functional.actions import Product, ScaledBeta, greedy, masked_categorical
from pg_plugins.sb3.envs.structure import choice_counts, leaves

Family = Literal["gaussian", "beta"]
# The masks of the call in progress, for a policy whose own methods do not pass them down.
CURRENT_MASKS: ContextVar[Any] = ContextVar("masks", default=None)


class _Head(NamedTuple):
    kind: str  # "choice", "gaussian" or "beta"
    width: int  # how many of the network's outputs it takes
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()


class ActionHeads(Distribution):
    """Each choice and each Box of an action space has its share of the network's outputs.

    Args:
        family: The distribution of the Boxes.
        state_variance: Whether the network also gives what to add to a Gaussian's log deviation.
    """

    distribution: Any

    def __init__(
        self, space: spaces.Space, family: Family = "gaussian", state_variance: bool = False
    ) -> None:
        super().__init__()
        self._per_number = 2 if family == "beta" or state_variance else 1
        self._heads = tuple(self._heads_for(space, family))
        self._is_scalar = isinstance(space, spaces.Discrete)
        self.n_outputs = sum(head.width for head in self._heads)
        self.n_gaussians = sum(len(head.low) for head in self._heads if head.kind == "gaussian")

    @property
    def distributions(self) -> Any:
        """The independent parts."""
        return [self.distribution] if self._is_scalar else self.distribution.parts

    def proba_distribution_net(self, latent_dim: int, bias: bool = True) -> nn.Linear:
        return nn.Linear(latent_dim, self.n_outputs, bias)

    def proba_distribution(self, action_logits: Tensor, log_std: Tensor | None = None) -> Self:
        self._outputs = action_logits, log_std
        self.apply_masking(CURRENT_MASKS.get())
        return self

    def apply_masking(self, masks: Any) -> None:
        """Allow only what `masks` allow: each choice's in turn, along the last axis."""
        outputs, log_std = self._outputs
        counts = [head.width for head in self._heads if head.kind == "choice"]
        if masks is not None:
            masks = torch.as_tensor(masks, dtype=torch.bool, device=outputs.device)
            masks = masks.reshape(len(outputs), sum(counts)).split(counts, -1)
        legal, parts, done = iter(masks or ()), [], 0
        shares = outputs.split([head.width for head in self._heads], -1)
        for head, share in zip(self._heads, shares if len(shares) > 1 else [outputs], strict=True):
            part: D.Distribution
            if head.kind == "choice":
                part = masked_categorical(share, next(legal, None))
            elif head.kind == "beta":
                alpha, beta = (1 + nn.functional.softplus(share)).chunk(2, -1)  # so it has one peak
                part = ScaledBeta(alpha, beta, *(_like(share, x) for x in (head.low, head.high)))
            else:
                assert log_std is not None
                part, done = _gaussian(share, log_std[done:][: len(head.low)]), done + len(head.low)
            parts.append(part if head.kind == "choice" else D.Independent(part, 1, False))
        self.distribution = parts[0] if self._is_scalar else Product(parts)

    def log_prob(self, actions: Tensor) -> Tensor:
        shape = self.distribution.batch_shape + self.distribution.event_shape
        return self.distribution.log_prob(actions.reshape(shape))

    def entropy(self) -> Tensor:
        return self.distribution.entropy()

    def sample(self) -> Tensor:
        return self.distribution.sample()

    def mode(self) -> Tensor:
        return greedy(self.distribution)

    def actions_from_params(self, *parameters: Tensor, deterministic: bool = False) -> Tensor:
        return self.proba_distribution(*parameters).get_actions(deterministic)

    def log_prob_from_params(self, *parameters: Tensor) -> tuple[Tensor, Tensor]:
        actions = self.actions_from_params(*parameters)
        return actions, self.log_prob(actions)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_outputs": None}  # It may hold a graph, which cannot be copied.

    def _heads_for(self, space: spaces.Space, family: Family) -> Iterator[_Head]:
        for _, leaf in leaves(space):
            if not isinstance(leaf, spaces.Box):
                yield from (_Head("choice", count) for count in choice_counts(leaf))
                continue
            low, high = (tuple(map(float, end.flat)) for end in (leaf.low, leaf.high))
            widths = torch.tensor(high) - torch.tensor(low)
            if family == "beta" and not (widths.isfinite() & (widths > 0)).all():
                raise ValueError(f"A Beta policy needs finite bounds with low < high, not {leaf}.")
            yield _Head(family, self._per_number * len(low), low, high)


def _like(tensor: Tensor, numbers: tuple[float, ...]) -> Tensor:
    """`tensor.new_tensor(numbers)`. An accelerator gets them only once, as the host must wait."""
    if tensor.is_cpu:
        return tensor.new_tensor(numbers)
    return _kept_tensor(numbers, dtype=tensor.dtype, device=tensor.device)


_kept_tensor = cache(torch.tensor)


def _gaussian(outputs: Tensor, log_std: Tensor) -> D.Normal:
    if outputs.shape[-1] > len(log_std):
        outputs, log_std = with_offset(outputs, log_std)
    return D.Normal(outputs, log_std.exp())


def with_offset(outputs: Tensor, log_std: Tensor) -> tuple[Tensor, Tensor]:
    """A mean and a log deviation, from outputs whose second half is added to `log_std`."""
    mean, offset = outputs.chunk(2, -1)
    return mean, (log_std + offset).clamp(-20, 2)


class WithActionHeads:
    """A policy whose distribution is `ActionHeads`."""

    def _get_action_dist_from_latent(self: Any, latent_pi: Tensor) -> ActionHeads:
        log_std = getattr(self, "log_std", None)
        return self.action_dist.proba_distribution(self.action_net(latent_pi), log_std)


Headed = WithActionHeads  # Policies that version 0.1.0 pickled name it so.


def install_heads(policy: Any, heads: ActionHeads) -> None:
    """Give a policy `heads`, and the output layer and deviations that they need."""
    policy.action_dist, old = heads, policy.action_net
    if old.out_features != heads.n_outputs:
        new = policy.action_net = heads.proba_distribution_net(
            old.in_features, old.bias is not None
        )
        if not old.weight.any():  # a table
            nn.init.zeros_(new.weight)
        elif policy.ortho_init:
            policy.init_weights(new, gain=0.01)
    if heads.n_gaussians:
        policy.log_std = nn.Parameter(torch.full([heads.n_gaussians], float(policy.log_std_init)))
    elif hasattr(policy, "log_std"):
        del policy.log_std
