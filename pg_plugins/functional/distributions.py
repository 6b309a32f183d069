"""Exact log-probabilities and KL divergences of action distributions.

A distribution's parameters, as one ``[*batch, P]`` tensor, can be stored beside a rollout and
differentiated against. That is all that a KL penalty or a Fisher matrix needs.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch import distributions as D

import pg_plugins._torchrl  # noqa: F401
from pg_plugins.functional.actions import Product, ScaledBeta

# isort: split
from torchrl.modules.distributions.truncated_normal import TruncatedNormal

_Family = tuple[type[D.Distribution], dict[str, Tensor]]  # a class, and its arguments


def per_step(x: Tensor, batch: Sequence[int]) -> Tensor:
    """Sum over every axis after ``batch``: the parts of an action are independent."""
    return x.flatten(len(batch)).sum(-1) if x.ndim > len(batch) else x


def total(parts: Iterable[Tensor], batch: Sequence[int]) -> Tensor:
    """:func:`per_step`, summed over several parts."""
    return reduce(torch.add, (per_step(part, batch) for part in parts))


def log_prob(distribution: D.Distribution, action: Tensor) -> Tensor:
    """``log pi(a|s)``. An action that would broadcast against the distribution is an error."""
    expected = distribution.batch_shape + distribution.event_shape
    # TorchRL's one-hot distributions leave their last axis out of `event_shape`.
    if action.shape[: len(expected)] == expected:
        result = distribution.log_prob(action)
        if result.shape == distribution.batch_shape:
            return result
    raise ValueError(f"Expected actions of shape {list(expected)}, got {list(action.shape)}.")


def entropy(distribution: D.Distribution) -> Tensor | None:
    """The entropy, or ``None`` where it has no closed form."""
    try:
        return distribution.entropy()
    except NotImplementedError:
        return None


def squashed_log_prob(distribution: Any, unsquashed: Tensor) -> Tensor:
    """``log p(u) - log |df/du|`` for the action ``f(u)``. Exact also where ``f`` saturates."""
    if isinstance(distribution, D.Independent):
        parts = squashed_log_prob(distribution.base_dist, unsquashed)
        return per_step(parts, distribution.batch_shape)
    result, x = distribution.base_dist.log_prob(unsquashed), unsquashed
    for transform in distribution.transforms:
        y = transform(x)
        result, x = result - per_step(transform.log_abs_det_jacobian(x, y), result.shape), y
    return result


def parameters(distribution: D.Distribution, batch: Sequence[int]) -> Tensor:
    """Everything that defines the distribution at each step, as ``[*batch, P]``."""
    tensors = [t for _, named in _families(distribution) for t in named.values()]
    return torch.cat([tensor.reshape(*batch, -1) for tensor in tensors], -1)


def kl_divergence(like: D.Distribution, old: Tensor, new: Tensor) -> Tensor:
    """``KL(old || new)`` at each step, for two sets of :func:`parameters` of ``like``'s kind."""
    families = list(_families(like))
    pairs = zip(_rebuilt(families, old), _rebuilt(families, new), strict=True)
    return total((_kl(p, q) for p, q in pairs), old.shape[:-1])


def _kl(p: Any, q: Any) -> Tensor:
    if isinstance(p, D.Categorical):
        # torch's is infinite wherever a probability of q rounds to 0.
        return torch.where(p.probs > 0, p.probs * (p.logits - q.logits), 0.0)
    if isinstance(p, TruncatedNormal):
        # log q is quadratic, so its mean under p needs only p's mean and variance.
        return p.variance / (2 * q.scale**2) - q.log_prob(p.mean) - p.entropy()
    return D.kl_divergence(p, q)


def _families(distribution: Any) -> Iterator[_Family]:
    """The independent parts. A fixed invertible transform changes no KL, so it is left off."""
    kind = type(distribution)
    if isinstance(distribution, Product | Mapping):
        parts = distribution.parts if isinstance(distribution, Product) else distribution.values()
        for part in parts:
            yield from _families(part)
    elif isinstance(distribution, D.Independent) or _is_only_transformed(distribution):
        yield from _families(distribution.base_dist)
    elif isinstance(distribution, ScaledBeta):
        yield from _families(distribution.unit)
    elif isinstance(distribution, D.Categorical | D.OneHotCategorical):
        yield D.Categorical, {"logits": distribution.logits}
    elif isinstance(distribution, D.Bernoulli):
        logits = distribution.logits
        yield D.Categorical, {"logits": torch.stack([torch.zeros_like(logits), logits], -1)}
    elif isinstance(distribution, TruncatedNormal):
        bounds = {"a": distribution._non_std_a, "b": distribution._non_std_b}
        yield kind, {"loc": distribution.loc, "scale": distribution.scale, **bounds}
    elif isinstance(distribution, D.MultivariateNormal):
        yield kind, {"loc": distribution.loc, "scale_tril": distribution.scale_tril}
    else:
        names = [name for name in distribution.arg_constraints if name != "probs"]
        yield kind, {name: getattr(distribution, name) for name in names}


def _is_only_transformed(distribution: Any) -> bool:
    """Not so for torch's named families: a Gumbel's transforms hold its parameters."""
    kind = type(distribution)
    named = kind.__module__.startswith("torch.") and kind is not D.TransformedDistribution
    if named or not isinstance(distribution, D.TransformedDistribution):
        return False
    steps = [part for t in distribution.transforms for part in getattr(t, "parts", [t])]
    if any(isinstance(x, Tensor) and x.requires_grad for t in steps for x in vars(t).values()):
        raise NotImplementedError(f"{kind.__name__} has a learned transform, and so no exact KL.")
    return True


def _rebuilt(families: Sequence[_Family], flat: Tensor) -> Iterator[D.Distribution]:
    steps, start = flat.shape[:-1].numel(), 0
    for kind, named in families:
        arguments: dict[str, Any] = {}
        for name, tensor in named.items():
            width = tensor.numel() // steps
            arguments[name] = flat[..., start : start + width].reshape(tensor.shape)
            start += width
        yield kind(**arguments, validate_args=False)
