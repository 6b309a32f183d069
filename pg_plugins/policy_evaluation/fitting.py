"""The loop that fits a critic."""

from collections.abc import Iterable

import torch
from tensordict import TensorDictBase
from torch.nn.utils import get_total_norm

from pg_plugins.policy_evaluation.base import EvaluationLoss
from pg_plugins.policy_evaluation.gradient_td import GradientTDLoss


def fit_value(
    loss: EvaluationLoss, batches: Iterable[TensorDictBase], optimizer: torch.optim.Optimizer
) -> list[float]:
    """Take one step on each batch, and return each one's squared error from before its step.

    Raises ``ValueError`` rather than step along a gradient that is not finite.
    """
    if isinstance(batches, TensorDictBase):
        raise TypeError("batches is one tensordict. For n steps on it, pass [tensordict] * n.")
    optimized = {p for group in optimizer.param_groups for p in group["params"]}
    if isinstance(loss, GradientTDLoss) and loss.auxiliary not in optimized:
        raise ValueError("Gradient TD has weights of its own: optimise loss.parameters().")
    errors = []
    for index, batch in enumerate(batches):
        output = loss(batch)
        optimizer.zero_grad()
        output["loss_value"].sum().backward()
        gradients = [p.grad for p in loss.parameters() if p.grad is not None]
        if not get_total_norm(gradients, torch.inf).isfinite():
            raise ValueError(
                f"The gradient on batch {index} is not finite: its data holds a NaN or an "
                "infinity, or the fit has diverged. No step was taken on it."
            )
        optimizer.step()
        errors.append(output["squared_error"].mean().item())
    return errors
