"""Importance ratios, for evaluating one policy on another's data."""

import torch
from tensordict import TensorDictBase
from tensordict.nn import ProbabilisticTensorDictSequential
from tensordict.utils import NestedKey
from torch import Tensor

from pg_plugins.functional.shapes import require_same_shape


@torch.no_grad()
def importance_ratios(
    actor: ProbabilisticTensorDictSequential,
    tensordict: TensorDictBase,
    *,
    action_key: NestedKey = "action",
    log_prob_key: NestedKey = "action_log_prob",
) -> Tensor:
    """``pi(a_t|s_t) / mu(a_t|s_t)`` as ``[*batch, T, 1]``.

    ``pi`` is ``actor``, which has ``get_dist``. The data holds ``log mu`` at ``log_prob_key``.
    """
    distribution = actor.get_dist(tensordict.select(*actor.in_keys, strict=False))
    target, behaviour = distribution.log_prob(tensordict[action_key]), tensordict[log_prob_key]
    require_same_shape(target_log_prob=target, behaviour_log_prob=behaviour)
    return (target - behaviour).exp().reshape(*tensordict.batch_size, -1).prod(-1, keepdim=True)
