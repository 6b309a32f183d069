"""Derivatives of recorded code, which stop at the parameters and at what islands have returned."""

from collections.abc import Callable, Sequence
from threading import local
from typing import Any

import torch
from torch import Tensor

Rest = Callable[[], None] | None


class _Current(local):
    recording: Any = None


current = _Current()


def differentiate(
    loss: Tensor, parameters: Sequence[Tensor | None]
) -> tuple[Sequence[Tensor | None], Rest]:
    """`loss.backward()`, for a traced function that may have islands.

    Returns the part of each parameter's gradient that can be replayed, and a function that adds
    all the rest to `.grad`, or None if there is no more. Return that function among the outputs.
    """
    if not loss.requires_grad:
        return [None] * len(parameters), None
    if current.recording is None:
        return [None] * len(parameters), loss.backward
    return current.recording.differentiate(loss, parameters)


def has_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def leaves_of(tensor: Tensor) -> dict[int, Tensor]:
    """The leaves that `tensor`'s gradient would reach, by id."""
    if tensor.grad_fn is None:
        return {id(tensor): tensor}
    nodes, seen = [tensor.grad_fn], {tensor.grad_fn, None}
    for node in nodes:
        for earlier, _ in node.next_functions:
            if earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)  # type: ignore[arg-type]
    return {id(x.variable): x.variable for x in nodes if hasattr(x, "variable")}


def quiet_gradients(
    outputs: Sequence[Tensor],
    leaves: Sequence[Tensor],
    weights: Sequence[Tensor] | None,
    **options: Any,
) -> Sequence[Any]:
    """`torch.autograd.grad`, without the leaves' hooks. They run when the gradient is handed on."""
    hooks: Any = [(x._backward_hooks, dict(x._backward_hooks)) for x in leaves if x._backward_hooks]
    for table, _ in hooks:
        table.clear()
    try:
        return torch.autograd.grad(
            outputs, leaves, weights, retain_graph=True, allow_unused=True, **options
        )
    finally:
        for table, entries in hooks:
            table.update(entries)
