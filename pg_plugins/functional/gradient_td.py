"""Gradient TD for a linear ``V(s) = theta' phi(s)`` (Sutton et al., 2008 and 2009).

Each method gives, for each transition, the directions in which ``theta`` and the auxiliary
weights ``w`` move. Features are ``[*batch, n]``. ``discounted_next`` is ``gamma phi(s')``, and 0
at a terminal state. The TD residual ``delta`` and the importance ratio ``rho`` are ``[*batch, 1]``.
"""

import torch
from torch import Tensor


def gtd(
    features: Tensor, discounted_next: Tensor, delta: Tensor, rho: Tensor, w: Tensor
) -> tuple[Tensor, Tensor]:
    """Descends the squared norm of TD's expected update, which ``w`` tracks."""
    return rho * (features - discounted_next) * _dot(features, w), rho * delta * features - w


def gtd2(
    features: Tensor, discounted_next: Tensor, delta: Tensor, rho: Tensor, w: Tensor
) -> tuple[Tensor, Tensor]:
    """Descends the projected Bellman error. ``w' phi`` tracks the expected residual."""
    expected = _dot(features, w)
    return rho * (features - discounted_next) * expected, (rho * delta - expected) * features


def tdc(
    features: Tensor, discounted_next: Tensor, delta: Tensor, rho: Tensor, w: Tensor
) -> tuple[Tensor, Tensor]:
    """TD's own update, with a correction that makes it descend the projected Bellman error."""
    expected = _dot(features, w)
    direction = rho * (delta * features - discounted_next * expected)
    return direction, (rho * delta - expected) * features


def projected_bellman_error(features: Tensor, delta: Tensor, rho: Tensor) -> Tensor:
    """``E[rho delta phi]' E[phi phi']^+ E[rho delta phi]`` over ``N`` transitions, ``[N, n]``."""
    projected = features @ (torch.linalg.pinv(features) @ (rho * delta))
    return projected.square().mean()


def _dot(features: Tensor, w: Tensor) -> Tensor:
    return (features @ w).unsqueeze(-1)
