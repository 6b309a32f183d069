"""`predict`, through the traced policy."""

import ctypes
from collections import OrderedDict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy

from pg_plugins.functional.errors import NotFinite, is_finite
from pg_plugins.sb3.inspection import is_stock
from pg_plugins.sb3.policies.context import is_recurrent
from pg_plugins.sb3.policy_calls import Observation

if TYPE_CHECKING:
    from pg_plugins.sb3.fast_path import FastPath

# Each size of batch has a trace, with memory for all its results. Larger ones are split.
_MAX_TRACED_BYTES = 2**20
_MAX_TRACED_ROWS = 1024  # The results of small observations take far more memory than they do.
# Torch keeps a small record of each size of convolution. Those split up the C library's free
# memory, which then grows with every size of batch, unless glibc is asked to give it back.
_LARGE_BYTES = 2**16
_give_back_free_memory = getattr(ctypes.pythonapi, "malloc_trim", int)


def predict(
    model: FastPath,
    observation: Any,
    state: Any,
    episode_start: Any,
    deterministic: bool,
    action_masks: Any,
) -> tuple[np.ndarray, Any]:
    """What `policy.predict` gives, with its inputs and its result checked."""
    calls = model._policy_calls()
    policy, keys = calls.policy, calls.actor_keys
    if type(observation) is tuple and len(observation) == 2 and isinstance(observation[1], dict):
        return BasePolicy.predict(policy, observation)  # type: ignore[arg-type]  # SB3 explains.
    if keys is not None and isinstance(observation, dict):
        observation = _only(keys, observation)
    batch, is_batch = as_batch(policy, observation)
    count, rows, size = _checked_rows(batch)
    given: list[np.ndarray] = []
    if calls.context_keys or action_masks is not None:
        given = _memory(model, count, state, episode_start) if is_recurrent(policy) else []
        given += _masks(model, count, action_masks, is_batch)

    stock, outputs = is_stock(policy, "predict"), None
    with calls.lock:
        if stock and count == rows:
            outputs = calls.predict(batch, given, deterministic)
        elif stock and deterministic and not given:
            outputs = calls.predict_in_pieces(batch, count, rows)
        if size > _LARGE_BYTES and count != calls.latest_count:
            calls.latest_count = count
            _give_back_free_memory(0)
        if outputs is None:
            masks = {} if action_masks is None else {"action_masks": given[-1]}
            return model.policy.predict(observation, state, episode_start, deterministic, **masks)
    actions, *memory = outputs
    if not is_finite(actions):
        raise NotFinite("The action is NaN or infinite: the observation or a weight is too large.")
    actions = env_actions(policy, policy.action_space, actions)
    state = tuple(x.swapaxes(0, 1) for x in memory) if memory else state
    return actions if is_batch else actions[0, ...], state


def _only(keys: Sequence[str], observation: dict[str, Any]) -> dict[str, Any]:
    if missing := [key for key in keys if key not in observation]:
        raise ValueError(f"The observation given to `predict` lacks the keys {missing}.")
    return {key: observation[key] for key in keys}


def _checked_rows(batch: Observation) -> tuple[int, int, int]:
    """How many rows a finite batch has, how many of them one trace takes, and its bytes."""
    size = 0
    for part in batch.values() if isinstance(batch, dict) else (batch,):
        size += part.nbytes
        if not is_finite(part):
            raise NotFinite("The observation given to `predict` contains NaN or infinity.")
    count = len(part)
    if count <= _MAX_TRACED_ROWS and size <= _MAX_TRACED_BYTES:
        return count, count, size
    return count, min(max(count * _MAX_TRACED_BYTES // size, 1), _MAX_TRACED_ROWS), size


def _memory(model: FastPath, count: int, state: Any, episode_start: Any) -> list[np.ndarray]:
    layers, _, size = model.policy.lstm_hidden_state_shape  # type: ignore[misc]
    starts = np.zeros(count, bool) if episode_start is None else np.asarray(episode_start, bool)
    if starts.size != count:
        raise ValueError(f"Expected {count} `episode_start` flag(s), got {starts.size}.")
    if state is None and model.use_masking and episode_start is not None and not starts.all():
        raise ValueError(
            "`predict` was given no `state` in the middle of an episode. sb3-contrib's masked "
            "evaluation drops it: use the helpers in pg_plugins.evaluation."
        )
    shape = 2, layers, count, size
    pair = np.zeros(shape, np.float32) if state is None else np.asarray(state, np.float32)
    if pair.shape != shape:
        raise ValueError(f"Expected a `state` of two {shape[1:]} arrays, got {pair.shape}.")
    return [*pair.swapaxes(1, 2)] * 2 + [starts.reshape(count)]  # The critic's is not read.


def _masks(model: FastPath, count: int, masks: Any, is_batch: bool) -> list[np.ndarray]:
    if not model.use_masking:
        if masks is not None:
            raise ValueError("`action_masks` needs a model that was built with use_masking=True.")
        return []
    if masks is None:
        return [np.ones((count, model._mask_format.width), bool)]
    return [model._mask_format.rows(masks if is_batch else [masks], count)]


def env_actions(policy: ActorCriticPolicy, space: spaces.Space, actions: np.ndarray) -> np.ndarray:
    """The policy's actions, scaled or clipped to the bounds of `space`."""
    if not isinstance(space, spaces.Box):
        return actions
    if policy._squash_output:
        return policy.unscale_action(actions)
    # With as many axes as the actions, the bounds take NumPy's quick loop for a single env.
    return np.minimum(np.maximum(actions, space.low[None]), space.high[None])


def as_batch(policy: ActorCriticPolicy, observation: Any) -> tuple[Observation, bool]:
    """The observation with a leading axis, and whether it came with one."""
    space: Any = policy.observation_space
    if is_stock(policy, "obs_to_tensor"):
        if type(observation) is not dict and type(observation) is not OrderedDict:
            if found := _as_given(observation, space):
                return found
        elif type(space) is spaces.Dict:
            parts = {key: _as_given(x, space.spaces.get(key)) for key, x in observation.items()}
            kinds = {part and part[1] for part in parts.values()}
            if len(kinds) == 1 and None not in kinds:
                return {key: part[0] for key, part in parts.items()}, kinds.pop()  # type: ignore[index,return-value]
    tensors, is_batch = policy.obs_to_tensor(observation)
    if isinstance(tensors, dict):
        return {key: part.numpy(force=True) for key, part in tensors.items()}, is_batch
    return tensors.numpy(force=True), is_batch


def _as_given(array: Any, space: Any) -> tuple[np.ndarray, bool] | None:
    """`as_batch`, for an array that needs no conversion."""
    if type(array) is np.ndarray and type(space) is spaces.Box:
        if array.shape == space._shape:
            return array[None], False
        if array.shape[1:] == space._shape:
            return array, True
    return None
