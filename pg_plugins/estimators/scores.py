"""The weights of the variance-minimising baseline."""

from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.utils import NestedKey
from torch import Tensor

from pg_plugins.functional.baselines import squared_score_norms


def score_norms(
    actor: Any,
    tensordict: TensorDictBase,
    *,
    action_key: NestedKey = "action",
    mask_key: NestedKey = ("collector", "mask"),
) -> Tensor:
    """``|grad log pi(a_t|s_t)|^2`` as ``[*batch, T, 1]``, for an actor that has ``get_dist``.

    Padding is skipped, and gets 0.
    """
    everything = torch.ones(tensordict.batch_size, dtype=torch.bool, device=tensordict.device)
    mask = tensordict.get(mask_key, everything).reshape(tensordict.batch_size)
    if not mask.any():
        return torch.zeros(*mask.shape, 1, device=mask.device)
    steps = tensordict.select(*actor.in_keys, action_key, strict=False)[mask]
    keys = list(steps.keys(include_nested=True, leaves_only=True))

    def log_prob(*entries: Tensor) -> Tensor:
        step = TensorDict(dict(zip(keys, entries, strict=True)), batch_size=[1])
        action = step[action_key]
        return actor.get_dist(step).log_prob(action)

    norms = squared_score_norms(actor, log_prob, *(steps[key] for key in keys))
    return norms.new_zeros(mask.shape).masked_scatter(mask.to(norms.device), norms).unsqueeze(-1)
