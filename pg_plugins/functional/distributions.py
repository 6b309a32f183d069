"""Exact log-probabilities and KL divergences of action distributions.

A distribution's parameters, as one ``[*batch, P]`` tensor, can be stored beside a rollout and
differentiated against. That is all that a KL penalty or a Fisher matrix needs.
"""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch import distributions as D


class Product(D.Distribution):
    """Independent distributions, one for each element of the last axis."""

    arg_constraints: ClassVar[dict[str, Any]] = {}  # type: ignore[misc]

    def __init__(self, parts: Sequence[D.Distribution]) -> None:
        self.parts = list(parts)
        super().__init__(parts[0].batch_shape, torch.Size([len(parts)]), validate_args=False)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return torch.stack([part.sample(sample_shape) for part in self.parts], -1)

    def log_prob(self, value: Tensor) -> Tensor:
        pairs = zip(self.parts, value.unbind(-1), strict=True)
        return torch.stack([part.log_prob(x) for part, x in pairs]).sum(0)

    def entropy(self) -> Tensor:
        return torch.stack([part.entropy() for part in self.parts]).sum(0)

    @property
    def mode(self) -> Tensor:
        return torch.stack([part.mode for part in self.parts], -1)


def per_step(x: Tensor, batch: Sequence[int]) -> Tensor:
    """Sum over every axis after ``batch``: the parts of an action are independent."""
    return x.flatten(len(batch)).sum(-1) if x.ndim > len(batch) else x


def entropy(distribution: D.Distribution) -> Tensor | None:
    """The entropy, or ``None`` where it has no closed form."""
    try:
        return distribution.entropy()
    except NotImplementedError:
        return None


def squashed_log_prob(distribution: Any, unsquashed: Tensor) -> Tensor:
    """``log p(u) - log |df/du|`` for the action ``f(u)``. Exact also where ``f`` saturates."""
    log_prob, x = distribution.base_dist.log_prob(unsquashed), unsquashed
    for transform in distribution.transforms:
        y = transform(x)
        log_prob, x = log_prob - per_step(transform.log_abs_det_jacobian(x, y), log_prob.shape), y
    return log_prob


def parameters(distribution: D.Distribution, batch: Sequence[int]) -> Tensor:
    """Everything that defines the distribution at each step, as ``[*batch, P]``."""
    tensors = [t for _, named in _families(distribution) for t in named.values()]
    return torch.cat([tensor.reshape(*batch, -1) for tensor in tensors], -1)


def kl_divergence(like: D.Distribution, old: Tensor, new: Tensor) -> Tensor:
    """``KL(old || new)`` at each step, for two sets of :func:`parameters` of ``like``'s kind."""
    pairs = zip(_rebuilt(like, old), _rebuilt(like, new), strict=True)
    return torch.stack([per_step(D.kl_divergence(p, q), old.shape[:-1]) for p, q in pairs]).sum(0)


def _families(distribution: Any) -> Iterator[tuple[type[D.Distribution], dict[str, Tensor]]]:
    """The independent parts. A fixed invertible transform changes no KL, so it is left off."""
    kind = type(distribution)
    if isinstance(distribution, Product):
        for part in distribution.parts:
            yield from _families(part)
    elif isinstance(distribution, D.Independent) or hasattr(distribution, "transforms"):
        yield from _families(distribution.base_dist)
    elif isinstance(distribution, D.Categorical | D.OneHotCategorical):
        yield D.Categorical, {"logits": distribution.logits}
    elif isinstance(distribution, D.Bernoulli):
        yield D.Bernoulli, {"logits": distribution.logits}
    elif isinstance(distribution, D.MultivariateNormal):
        yield kind, {"loc": distribution.loc, "scale_tril": distribution.scale_tril}
    else:
        yield kind, {name: getattr(distribution, name) for name in distribution.arg_constraints}


def _rebuilt(like: D.Distribution, flat: Tensor) -> Iterator[D.Distribution]:
    steps, start = flat.shape[:-1].numel(), 0
    for kind, named in _families(like):
        arguments: dict[str, Any] = {}
        for name, tensor in named.items():
            width = tensor.numel() // steps
            arguments[name] = flat[..., start : start + width].reshape(tensor.shape)
            start += width
        yield kind(**arguments, validate_args=False)
