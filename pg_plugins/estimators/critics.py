"""Calling a critic on a rollout's states, and on the states that they led to."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from tensordict.utils import NestedKey, expand_as_right
from torch import Tensor
from torchrl.modules import set_recurrent_mode


def input_keys(network: TensorDictModuleBase | None, key: NestedKey) -> list[NestedKey]:
    """The entries needed to get ``key``: the network's inputs, or ``key`` if there is none."""
    return [key] if network is None else list(network.in_keys)


def call_critic(
    network: TensorDictModuleBase,
    data: TensorDictBase,
    key: NestedKey,
    params: TensorDictBase | None = None,
) -> Tensor:
    """The network's output ``key``, by a plain call that leaves ``data`` as it is."""
    with _using(network, params):
        return network(_inputs(network, data))[key]


def call_critic_on_next(
    network: TensorDictModuleBase,
    data: TensorDictBase,
    key: NestedKey,
    params: TensorDictBase | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """:func:`call_critic` on the next states, with a recurrent critic's memory carried over."""
    if "is_init" not in network.in_keys:
        return call_critic(network, data["next"], key, params)
    starts = data["is_init"]
    if mask is not None:
        starts = starts | ~expand_as_right(mask, starts)
    with _using(network, params):
        seen = network(_inputs(network, data).set("is_init", starts))
        following = data["next"].copy().update(seen.get("next", {}))
        with set_recurrent_mode(False):
            stepped = call_critic(network, following.set("is_init", torch.zeros_like(starts)), key)
    if not any(getattr(module, "recurrent_mode", False) for module in network.modules()):
        return stepped
    # In recurrent mode, the network returns its memory only at the end of each sequence, so
    # `stepped` is right only there. Elsewhere, the next value is the following step's value.
    time = data.ndim - 1
    ends = torch.cat([starts[..., 1:, :], torch.ones_like(starts[..., :1, :])], dim=time)
    return torch.where(expand_as_right(ends, stepped), stepped, seen[key].roll(-1, time))


def _inputs(network: TensorDictModuleBase, data: TensorDictBase) -> TensorDictBase:
    return data.select(*network.in_keys, strict=False)


def _using(
    network: TensorDictModuleBase, params: TensorDictBase | None
) -> AbstractContextManager[Any]:
    if params is None:
        return nullcontext()
    return params.to_module(network, preserve_module_state=False)
