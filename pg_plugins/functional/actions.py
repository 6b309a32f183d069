"""Torch distributions of masked, bounded and mixed actions."""

from collections.abc import Sequence
from functools import reduce
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch import distributions as D

# Its probability is exactly 0. Unlike with minus infinity, no sum or product of it is NaN.
_ILLEGAL_LOGIT = -1e15


def masked_categorical(logits: Tensor, legal: Tensor | None) -> D.Categorical:
    """The softmax over the ``legal`` choices alone (Huang and Ontañón, 2020)."""
    logits = logits if legal is None else torch.where(legal, logits, _ILLEGAL_LOGIT)
    # Torch's check that probabilities add up to 1 can fail by rounding among many choices.
    return D.Categorical(logits=logits, validate_args=False)


class ScaledBeta(D.Distribution):
    """``low + (high - low) x``, for ``x ~ Beta(alpha, beta)`` (Chou et al., 2017)."""

    arg_constraints: ClassVar[dict[str, Any]] = {}

    def __init__(self, alpha: Tensor, beta: Tensor, low: Tensor, high: Tensor) -> None:
        self.unit = D.Beta(alpha, beta, validate_args=False)
        self.low, self.width = low, high - low
        super().__init__(self.unit.batch_shape, validate_args=False)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self.low + self.width * self.unit.sample(sample_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        # A sample can round to a bound, where the density is 0.
        edge = torch.finfo(value.dtype).eps
        unit = ((value - self.low) / self.width).clamp(edge, 1 - edge)
        return self.unit.log_prob(unit) - self.width.log()

    def entropy(self) -> Tensor:
        return self.unit.entropy() + self.width.log()

    @property
    def mean(self) -> Tensor:
        return self.low + self.width * self.unit.mean


class Product(D.Distribution):
    """Independent distributions of numbers or vectors, which lie end to end on the last axis."""

    arg_constraints: ClassVar[dict[str, Any]] = {}

    def __init__(self, parts: Sequence[D.Distribution]) -> None:
        self.parts = list(parts)
        self._widths = [part.event_shape.numel() for part in parts]
        super().__init__(parts[0].batch_shape, torch.Size([sum(self._widths)]), validate_args=False)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self._joined([part.sample(sample_shape) for part in self.parts])

    def log_prob(self, value: Tensor) -> Tensor:
        pairs = zip(self.parts, value.split(self._widths, -1), strict=True)
        terms = (part.log_prob(x if part.event_shape else x.squeeze(-1)) for part, x in pairs)
        return reduce(torch.add, terms)

    def entropy(self) -> Tensor:
        return reduce(torch.add, (part.entropy() for part in self.parts))

    @property
    def deterministic_sample(self) -> Tensor:
        """The likeliest of each choice, and the mean of each continuous part."""
        return self._joined([greedy(part) for part in self.parts])

    def _joined(self, values: Sequence[Tensor]) -> Tensor:
        pairs = zip(self.parts, values, strict=True)
        return torch.cat([x if part.event_shape else x[..., None] for part, x in pairs], -1)


@D.register_kl(ScaledBeta, ScaledBeta)
def _beta_kl(p: ScaledBeta, q: ScaledBeta) -> Tensor:
    if not (p.low.equal(q.low) and p.width.equal(q.width)):
        raise NotImplementedError("Betas with different bounds have no KL in closed form.")
    return D.kl_divergence(p.unit, q.unit)


@D.register_kl(Product, Product)
def _product_kl(p: Product, q: Product) -> Tensor:
    pairs = zip(p.parts, q.parts, strict=True)
    return reduce(torch.add, (D.kl_divergence(*pair) for pair in pairs))


def greedy(distribution: Any) -> Tensor:
    """The action to take without exploring."""
    if hasattr(type(distribution), "deterministic_sample"):
        return distribution.deterministic_sample
    return distribution.mode if isinstance(distribution, D.Categorical) else distribution.mean
