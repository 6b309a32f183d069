"""The policy that collected a rollout, for the losses that penalise the KL divergence from it."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from tensordict import TensorDictBase
from torch import Tensor
from torchrl.objectives import KLPENPPOLoss

from pg_plugins.functional.distributions import parameters
from pg_plugins.functional.transfers import on_host
from pg_plugins.objectives import PPOPenaltyLoss
from pg_plugins.sb3.inspection import set_mode
from pg_plugins.sb3.rollouts.buffer import BufferRollout
from pg_plugins.tracing.validation import unvalidated
from pg_plugins.training.batching import PIECE_ROWS, for_each_row, piece_size


def remember_policy(loss: Any, rollout: BufferRollout, policy: Any, trace: bool) -> None:
    """Store the parameters of each step's distribution in the rollout, if the loss needs them."""
    if not isinstance(loss, PPOPenaltyLoss | KLPENPPOLoss):
        return
    key = getattr(loss.tensor_keys, "old_distribution", "old_distribution")

    def old(batch: TensorDictBase) -> Tensor:
        if isinstance(loss, PPOPenaltyLoss):
            return loss.remember(batch)[key]
        return parameters(loss.actor_network.get_dist(batch), batch.shape)

    rollout.entries[key] = for_each_step(old, rollout, policy, trace)


def for_each_step(
    function: Callable[[Any], Tensor], rollout: BufferRollout, policy: Any, trace: bool
) -> Any:
    """A function of batches, over the whole rollout and with the policy as it was to act."""
    rows = rollout.rows()
    size = (piece_size(rows.values(), rollout.size) or PIECE_ROWS) if trace else rollout.size
    set_mode(policy, False)
    with nullcontext() if policy.device.type == "cpu" else unvalidated():
        results = for_each_row(function, rows, size, policy.device)
    set_mode(policy, True)
    results = results if rollout.is_on_device else on_host(results)
    return results.reshape(*rollout.buffer.rewards.shape, *results.shape[1:])
