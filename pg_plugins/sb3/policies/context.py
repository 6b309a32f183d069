"""Calls any policy with what it takes besides an observation: action masks and memory.

A context maps these keys to tensors with one row for each observation:

- ``"action_mask"``: which options are legal;
- the four of ``MEMORY``: the recurrent states before the step, ``[rows, layers, size]``;
- ``"is_init"``: whether the step starts an episode, so that those states count as zeros;
- ``"step_index"``, if rows form sequences: see :class:`pg_plugins.functional.sequences.Sequences`.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor

from pg_plugins.functional.sequences import Sequences
from pg_plugins.sb3.policies.memory import CURRENT_SEQUENCES
from pg_plugins.training.rollout import STEP_INDEX

ACTION_MASK, IS_INIT = "action_mask", "is_init"
MEMORY = ("hidden_states_pi", "cell_states_pi", "hidden_states_vf", "cell_states_vf")
Context = Mapping[str, Tensor]


def is_recurrent(policy: Any) -> bool:
    return isinstance(policy, RecurrentActorCriticPolicy)


def takes_masks(policy: Any) -> bool:
    return isinstance(policy, MaskableActorCriticPolicy) or getattr(policy, "takes_masks", False)


def context_keys(policy: Any) -> tuple[str, ...]:
    """What the policy needs to take one step."""
    return (*MEMORY, IS_INIT) * is_recurrent(policy) + (ACTION_MASK,) * takes_masks(policy)


def blank_memory(policy: Any, rows: int) -> dict[str, Tensor]:
    """The context of a recurrent policy that has seen nothing."""
    shape = rows, policy.lstm_actor.num_layers, policy.lstm_actor.hidden_size
    zeros = torch.zeros(shape, device=policy.device)
    return dict.fromkeys(MEMORY, zeros) | {IS_INIT: zeros.new_zeros(rows)}


def act(policy: Any, obs: PyTorchObs, context: Context, *deterministic: bool) -> tuple[Tensor, ...]:
    """Actions, values, log-probabilities and then any memory, as it is after the step."""
    memory = _memory(context, "both")
    actions, values, log_probs, *states = policy(obs, *memory, *deterministic, **_masks(context))
    return actions, values, log_probs, *(x.transpose(0, 1) for s in states for p in s for x in p)


def predict(
    policy: Any, obs: PyTorchObs, context: Context, deterministic: bool
) -> tuple[Tensor, ...]:
    """Actions, and then any memory of the actor's."""
    memory = _memory(context, "pi")
    result = policy._predict(obs, *memory, deterministic=deterministic, **_masks(context))
    return (result[0], *(state.transpose(0, 1) for state in result[1])) if memory else (result,)


def evaluate(
    policy: Any, obs: PyTorchObs, context: Context, actions: Tensor
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Values, log-probabilities and entropies."""
    with _in_sequences(context):
        return policy.evaluate_actions(obs, actions, *_memory(context, "both"), **_masks(context))


def distribution(policy: Any, obs: PyTorchObs, context: Context) -> Any:
    memory = _memory(context, "pi")
    with _in_sequences(context):
        result = policy.get_distribution(obs, *memory, **_masks(context))
    return result[0] if memory else result


def values(policy: Any, obs: PyTorchObs, context: Context) -> Tensor:
    with _in_sequences(context):
        return policy.predict_values(obs, *_memory(context, "vf"))


def recurrent_states(context: Context) -> RNNStates:
    """The memory, as sb3-contrib lays it out."""
    pi_hidden, pi_cell, vf_hidden, vf_cell = (context[key].transpose(0, 1) for key in MEMORY)
    return RNNStates((pi_hidden, pi_cell), (vf_hidden, vf_cell))


def as_states(memory: Sequence[np.ndarray], device: torch.device) -> RNNStates:
    """The arrays of `MEMORY`, as sb3-contrib's callbacks, buffers and subclasses take them."""
    tensors = (torch.as_tensor(array, device=device) for array in memory)
    return recurrent_states(dict(zip(MEMORY, tensors, strict=True)))


def _memory(context: Context, whose: str) -> tuple[Any, ...]:
    if IS_INIT not in context:
        return ()
    states = recurrent_states(context)
    return getattr(states, whose, states), context[IS_INIT].float().flatten()


def _masks(context: Context) -> dict[str, Tensor]:
    return {"action_masks": context[ACTION_MASK]} if ACTION_MASK in context else {}


@contextmanager
def _in_sequences(context: Context) -> Iterator[None]:
    ordered = STEP_INDEX in context
    rows = [context[key].flatten() for key in (STEP_INDEX, IS_INIT) if ordered]
    token = CURRENT_SEQUENCES.set(Sequences(*rows) if ordered else None)
    try:
        yield
    finally:
        CURRENT_SEQUENCES.reset(token)
