"""The natural gradient, without ever forming the Fisher matrix."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.autograd import grad

TensorFunction = Callable[[Tensor], Tensor]


def conjugate_gradient(product: TensorFunction, b: Tensor, max_steps: int) -> Tensor:
    """Solve ``A x = b``, starting from 0, for a positive definite ``A`` given as ``v -> A v``.

    Stops once the residual is lost in rounding, or at a direction without positive curvature.
    """
    x, residual, direction = torch.zeros_like(b), b, b
    error = residual.dot(residual)
    negligible = error * (32 * torch.finfo(b.dtype).eps) ** 2
    for _ in range(max_steps):
        if not error > negligible:
            break
        image = product(direction)
        if not (curvature := direction.dot(image)) > 0:
            break
        x = x + error / curvature * direction
        residual = residual - error / curvature * image
        error, previous = residual.dot(residual), error
        direction = residual + error / previous * direction
    return x


def fisher_product(
    outputs: Tensor, mean_kl: TensorFunction, weights: Sequence[Tensor]
) -> TensorFunction:
    """``v -> F v = J' M J v``, over activations that are computed once.

    ``J`` is the Jacobian of the distribution's parameters, ``outputs``, in the ``weights``.
    ``M`` is the Hessian of ``mean_kl``, the divergence from ``outputs`` to its argument.
    """
    moved = outputs.detach().requires_grad_()
    (slope,) = grad(mean_kl(moved), moved, create_graph=True)
    # J'u is linear in u, so differentiating it with respect to u gives J v.
    u = torch.zeros_like(outputs, requires_grad=True)
    pulled_back = flat_gradient(outputs, weights, u, create_graph=True)
    back = partial(grad, retain_graph=True)

    def product(v: Tensor) -> Tensor:
        jv = back(pulled_back, u, v)
        (mjv,) = back(slope, moved, jv)
        return flat_gradient(outputs, weights, mjv)

    return product


def natural_step(
    gradient: Tensor, fisher: TensorFunction, max_kl: float, max_steps: int
) -> Tensor | None:
    """``sqrt(2 eps / g'x) x``, where ``F x = g``. ``None`` if there is no direction to go in."""
    x = conjugate_gradient(fisher, gradient, max_steps)
    step = (2 * max_kl / gradient.dot(x)).sqrt() * x
    return step if step.isfinite().all() else None


def flat_gradient(
    output: Tensor, weights: Sequence[Tensor], v: Tensor | None = None, create_graph: bool = False
) -> Tensor:
    """``v' d output / d weights`` as one vector. The graph is kept."""
    parts = grad(output, weights, v, True, create_graph, materialize_grads=True)
    return torch.cat([part.reshape(-1) for part in parts])


def reached_by(output: Tensor, weights: Sequence[Tensor]) -> list[Tensor]:
    """The trainable ``weights`` on which ``output`` depends."""
    weights = [weight for weight in weights if weight.requires_grad]
    if not (weights and output.requires_grad):
        return []
    parts = grad(output.sum(), weights, retain_graph=True, allow_unused=True)
    return [weight for weight, part in zip(weights, parts, strict=True) if part is not None]
