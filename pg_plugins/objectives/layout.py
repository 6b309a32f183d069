"""Where a batch has a number for each step, and where it has one for each agent."""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.utils import NestedKey
from torch import Tensor

from pg_plugins.functional.shapes import for_each_agent


def decision_shape(batch: TensorDictBase, keys: Any) -> torch.Size:
    """The batch's shape, and then the number of agents if each of several has an action.

    That shows in an advantage of ``[*batch, agents, 1]``, or in the batch size of the nested
    tensordict that holds the actions. As in TorchRL, composite actions need the former.
    """
    advantage = batch.get(keys.advantage, None)
    if advantage is not None and advantage.shape[batch.ndim + 1 :] == (1,):
        return advantage.shape[:-1]
    if not isinstance(keys.action, tuple):
        return batch.shape
    shape = batch.get(keys.action[:-1], batch).shape
    old = batch.get(listed(keys.sample_log_prob)[0], None)
    is_joint = old is not None and old.shape[: len(shape)] != shape
    return batch.shape if is_joint else shape


def numbers(batch: TensorDictBase, key: NestedKey, decisions: torch.Size) -> Tensor:
    """An entry without its trailing axis. A whole team's is not repeated for each agent."""
    entry = batch[key]
    for shape in (decisions, batch.shape):
        if entry.shape in (shape, (*shape, 1)):
            return entry.reshape(shape)
    raise ValueError(
        f"Expected one {key!r} for each step of a batch of shape {list(decisions)}, "
        f"got shape {list(entry.shape)}."
    )


def axes_apart(dims: Sequence[int], stored: torch.Size, advantage: Tensor) -> set[int]:
    """The axes of `advantage` that `dims` name, which count in its `stored` shape."""
    axes = {dim + len(stored) if dim < 0 else dim for dim in dims}
    if dims and (not axes <= {*range(len(stored))} or axes >= {*range(advantage.ndim)}):
        raise ValueError(
            f"normalize_advantage_exclude_dims={dims} must name some, but not all, of the axes "
            f"of the advantage, whose shape is {list(stored)}."
        )
    return axes


def alike(x: Tensor, y: Any) -> tuple[Tensor, Any]:
    """If one of the two has a number for each agent, the other is repeated to match."""
    if y is None or x.ndim == y.ndim:
        return x, y
    shape = max(x.shape, y.shape, key=len)
    return for_each_agent(x, shape), for_each_agent(y, shape)


def listed(keys: NestedKey | list[NestedKey]) -> list[NestedKey]:
    """A composite distribution has a list of keys where another has one."""
    return keys if isinstance(keys, list) else [keys]
