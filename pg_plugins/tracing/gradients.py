"""Derivatives of recorded code, which stop at the parameters and at what islands have returned."""

from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from pg_plugins._torch import backward_hooks_of

Gradients = tuple[Sequence[Tensor | None], Callable[[], None] | None]
current_cutter = ContextVar[Any]("cutter", default=None)  # Set while a recording is under way.


def differentiate(loss: Tensor, parameters: Sequence[Tensor | None]) -> Gradients:
    """`loss.backward()`, for a traced function that may have islands.

    Returns the part of each parameter's gradient that can be replayed, and a function that adds
    all the rest to `.grad`, or None if there is no more. Return that function among the outputs.
    """
    if not loss.requires_grad:
        return [None] * len(parameters), None
    if (cutter := current_cutter.get()) is None:
        return [None] * len(parameters), loss.backward
    return cutter.differentiate(loss, parameters)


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


def gradients_by_id(
    outputs: Sequence[Tensor], leaves: Iterable[Tensor], weights: Any, create_graph: bool = False
) -> dict[int, Tensor]:
    """`torch.autograd.grad`, without the leaves' hooks, which run when they get the gradient."""
    if not (leaves := [leaf for leaf in leaves if leaf.requires_grad]):
        return {}
    hooks = [(table, dict(table)) for table in map(backward_hooks_of, leaves) if table]
    for table, _ in hooks:
        table.clear()
    try:
        found = torch.autograd.grad(outputs, leaves, weights, True, create_graph, allow_unused=True)
    finally:
        for table, entries in hooks:
            table.update(entries)
    return {id(leaf): x for leaf, x in zip(leaves, found, strict=True) if x is not None}
