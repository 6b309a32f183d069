"""What policy-gradient methods maximise or fit, for each step."""

from collections.abc import Collection

import torch
from torch import Tensor

from pg_plugins.functional.shapes import require_same_shape


def score_objective(log_prob: Tensor, advantage: Tensor) -> Tensor:
    """``A log pi(a|s)``, whose gradient is the policy gradient (Williams, 1992)."""
    require_same_shape(log_prob=log_prob, advantage=advantage)
    return advantage * log_prob


def ratio_objective(log_ratio: Tensor, advantage: Tensor) -> Tensor:
    """``r A``, where ``r = pi(a|s) / pi_old(a|s)`` (Schulman et al., 2015)."""
    require_same_shape(log_ratio=log_ratio, advantage=advantage)
    return advantage * log_ratio.exp()


def clipped_objective(log_ratio: Tensor, advantage: Tensor, epsilon: float | Tensor) -> Tensor:
    """``min(r A, clip(r, 1 - epsilon, 1 + epsilon) A)`` (Schulman et al., 2017)."""
    require_same_shape(log_ratio=log_ratio, advantage=advantage)
    ratio = log_ratio.exp()
    free = advantage * ratio
    clipped = advantage * ratio.detach().clamp(1 - epsilon, 1 + epsilon)  # type: ignore[arg-type]
    # The clipped term is the smaller only outside the range, where it has no gradient.
    return torch.where(clipped < free, clipped, free)


def approximate_kl(log_ratio: Tensor) -> Tensor:
    """``r - 1 - log r``: an unbiased estimate of ``KL(pi_old || pi)`` that is never negative."""
    return log_ratio.exp() - 1 - log_ratio


def sampled_entropy(log_prob: Tensor) -> Tensor:
    """``-log pi(a|s)``, with a gradient whose mean over the policy's actions is the entropy's.

    The plain one has a mean of 0: it misses that the action is drawn from the policy.
    """
    return -log_prob.detach() * (log_prob - log_prob.detach()).exp()


def adapted_kl_coefficient(beta: float, kl: float, target: float) -> float:
    """Double ``beta`` above 1.5 times the target KL, and halve it below the target over 1.5.

    It stops near 1e-8 and 1e8, or a target that is out of reach would drive it to 0 or infinity.
    """
    if kl > 1.5 * target and beta < 1e8:
        return 2 * beta
    return beta / 2 if kl < target / 1.5 and beta > 1e-8 else beta


def squared_error(value: Tensor, target: Tensor) -> Tensor:
    """``(V(s) - sg[y])^2``. The stop-gradient makes TD a semi-gradient method."""
    require_same_shape(value=value, target=target)
    return (value - target.detach()).square()


def clipped_value(value: Tensor, old_value: Tensor, limit: float | Tensor) -> Tensor:
    """``V_old + clip(V - V_old, -limit, limit)``."""
    require_same_shape(value=value, old_value=old_value)
    return old_value + (value - old_value).clamp(-limit, limit)  # type: ignore[arg-type]


def masked_mean(x: Tensor, mask: Tensor | None) -> Tensor:
    """The mean where ``mask`` is true, or 0 if it is nowhere."""
    if mask is None:
        return x.mean()
    require_same_shape(x=x, mask=mask)
    return torch.where(mask, x, 0.0).sum() / mask.sum().clamp(min=1)


def standardized(x: Tensor, mask: Tensor | None = None, apart: Collection[int] = ()) -> Tensor:
    """``(x - mean) / (std + 1e-8)``. A single number has no spread, and stays as it is.

    Each position along the axes in ``apart`` has a mean and a spread of its own.
    """
    if mask is None and not apart:
        return x if x.numel() == 1 else (x - x.mean()) / (x.std() + 1e-8)
    mask = torch.ones_like(x, dtype=torch.bool) if mask is None else mask
    require_same_shape(x=x, mask=mask)
    axes = [axis for axis in range(x.ndim) if axis not in apart]
    count = mask.sum(axes, keepdim=True)
    centred = x - torch.where(mask, x, 0.0).sum(axes, keepdim=True) / count.clamp(min=1)
    squares = torch.where(mask, centred.square(), 0.0).sum(axes, keepdim=True)
    spread = (squares / (count - 1).clamp(min=1)).sqrt()
    return torch.where(count > 1, centred / (spread + 1e-8), x)
