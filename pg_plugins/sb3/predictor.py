"""`predict`, through the traced policy."""

import ctypes
from collections.abc import Sequence
from copy import copy
from functools import partial
from typing import Any

import numpy as np
from stable_baselines3.common.policies import BasePolicy
from torch import Size, Tensor, cat
from torch.distributions import Distribution

from pg_plugins._torch import BATCH_SHAPE
from pg_plugins.functional.errors import NotFinite, is_finite
from pg_plugins.sb3.envs.batched import map_arrays
from pg_plugins.sb3.envs.codec import SpaceCodec
from pg_plugins.sb3.inspection import is_row_wise, set_mode
from pg_plugins.sb3.policies.context import is_recurrent
from pg_plugins.sb3.policies.masks import MaskFormat
from pg_plugins.sb3.policy_calls import (
    SCRATCH,
    Given,
    Observation,
    PolicyCalls,
    env_actions,
    with_batch_axis,
)
from pg_plugins.tracing import Traced
from pg_plugins.tracing.known import is_known
from pg_plugins.training.batching import in_pieces

# Each size of batch has a trace, with memory for all its results. Larger ones are split.
_MAX_TRACED_BYTES = 2**20
_MAX_TRACED_ROWS = 1024  # The results of small observations take far more memory than they do.
# Torch keeps a small record of each size of convolution. Those split up the C library's free
# memory, which then grows with every size of batch, unless glibc is asked to give it back.
_LARGE_BYTES = 2**16
_give_back_free_memory = getattr(ctypes.pythonapi, "malloc_trim", int)


class Predictor:
    """Gives what `policy.predict` gives, with its inputs and its result checked.

    Args:
        codec: Translates the env's spaces, if they are not the policy's.
        mask_format: None if the policy takes no masks.
    """

    def __init__(
        self, calls: PolicyCalls, codec: SpaceCodec | None, mask_format: MaskFormat | None
    ) -> None:
        self._calls, self._codec, self._mask_format = calls, codec, mask_format
        self._policy, self._keys = calls.policy, calls.actor_keys
        self._sample = self._latest = Traced(
            partial(calls.prediction, False),
            [calls.policy],
            ignored=SCRATCH,
            shows_ignored=True,
            prepare=partial(set_mode, calls.policy, False),
            device=calls.policy.device,
            enabled=calls.trace,
        )
        self._likeliest = self._sample.alongside(calls.prediction, True, shows_ignored=True)
        self._large_count = 0  # the rows of the latest large batch

    @property
    def status(self) -> dict[str, str]:
        return {"predict": self._latest.status}

    def predict(
        self, seen: Any, state: Any, episode_start: Any, deterministic: bool, masks: Any
    ) -> tuple[Any, Any]:
        """Takes the arguments of `Algorithm.predict`, in order, and speaks the env's spaces."""
        if self._codec is None:
            return self._predict(seen, state, episode_start, deterministic, masks)
        seen = self._codec.encode(seen, vars(self._policy).get("actor_keys"))
        action, state = self._predict(seen, state, episode_start, deterministic, masks)
        return self._codec.decode(action), state

    def _predict(
        self, seen: Any, state: Any, episode_start: Any, deterministic: bool, masks: Any
    ) -> tuple[np.ndarray, Any]:
        calls, policy = self._calls, self._policy
        if type(seen) is tuple and len(seen) == 2 and isinstance(seen[1], dict):
            return BasePolicy.predict(policy, seen)  # type: ignore[arg-type]  # SB3 explains.
        if self._keys is not None and isinstance(seen, dict):
            seen = _only(self._keys, seen)
        batch, is_batch = with_batch_axis(policy, seen)
        count, rows, size = _checked_rows(batch)
        given: list[np.ndarray] = []
        if calls.context_keys or masks is not None:
            given = self._memory(count, state, episode_start) if is_recurrent(policy) else []
            given += self._masks(count, masks, is_batch)

        stock, outputs = is_known(policy.predict), None
        with calls.lock:
            if stock and count == rows:
                outputs = self._call(batch, given, deterministic)
            elif stock and deterministic and not given:
                outputs = self._call_in_pieces(batch, rows)
            if size > _LARGE_BYTES and count != self._large_count:
                self._large_count = count
                _give_back_free_memory(0)
            if outputs is None:
                options = {} if masks is None else {"action_masks": given[-1]}
                return policy.predict(seen, state, episode_start, deterministic, **options)
        actions, *memory = outputs
        if not is_finite(actions):
            raise NotFinite(
                "The action is NaN or infinite: the observation or a weight is too large."
            )
        actions = env_actions(policy, policy.action_space, actions)
        state = tuple(x.swapaxes(0, 1) for x in memory) if memory else state
        return actions if is_batch else actions[0, ...], state

    def _call(self, batch: Observation, given: Given, deterministic: bool) -> list[Any]:
        traced = self._latest = self._likeliest if deterministic else self._sample
        # The policy may write to what it is given.
        if self._calls.takes_one_array:
            outputs = traced(batch.copy())  # type: ignore[arg-type]
        else:
            own = {key: part.copy() for key, part in batch.items()} if self._keys else batch.copy()  # type: ignore[union-attr]
            outputs = self._calls.with_noise(traced, own, self._keys, given)
        if self._policy.training:  # A trace sets the mode only if some layer reads it.
            set_mode(self._policy, False)
        return outputs

    def _call_in_pieces(self, batch: Any, rows: int) -> list[Any] | None:
        """The likeliest actions, `rows` at a time. None if one call on them all could differ."""
        policy, keys = self._policy, self._keys
        set_mode(policy, False)
        self._likeliest.check()
        first = map_arrays(lambda part: part[:rows], batch)
        replays = partial(self._calls.with_noise, self._likeliest.has_no_islands, first, keys, ())
        if not (is_row_wise(policy) and replays()):
            return None
        distributions = []

        def call(*parts: np.ndarray) -> list[Any]:
            piece = parts[0] if keys is None else dict(zip(keys, parts, strict=True))
            outputs = self._call(piece, (), deterministic=True)
            distributions.append(policy.action_dist.distribution)
            return outputs

        outputs = in_pieces(call, [batch] if keys is None else list(map(batch.get, keys)), rows)
        policy.action_dist.distribution = _joined(distributions)
        return outputs

    def _memory(self, count: int, state: Any, episode_start: Any) -> list[np.ndarray]:
        layers, _, size = self._policy.lstm_hidden_state_shape  # type: ignore[misc]
        starts = np.zeros(count, bool) if episode_start is None else np.asarray(episode_start, bool)
        if starts.size != count:
            raise ValueError(f"Expected {count} `episode_start` flag(s), got {starts.size}.")
        if state is None and self._mask_format and episode_start is not None and not starts.all():
            raise ValueError(
                "`predict` was given no `state` in the middle of an episode. sb3-contrib's masked "
                "evaluation drops it: use the helpers in pg_plugins.evaluation."
            )
        shape = 2, layers, count, size
        pair = np.zeros(shape, np.float32) if state is None else np.asarray(state, np.float32)
        if pair.shape != shape:
            raise ValueError(f"Expected a `state` of two {shape[1:]} arrays, got {pair.shape}.")
        return [*pair.swapaxes(1, 2)] * 2 + [starts.reshape(count)]  # The critic's is not read.

    def _masks(self, count: int, masks: Any, is_batch: bool) -> list[np.ndarray]:
        if self._mask_format is None:
            if masks is not None:
                raise ValueError(
                    "`action_masks` needs a model that was built with use_masking=True."
                )
            return []
        if masks is None:
            return [np.ones((count, self._mask_format.width), bool)]
        return [self._mask_format.rows(masks if is_batch else [masks], count)]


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


def _joined(parts: Sequence[Any], axes: int = 0) -> Any:
    """One torch distribution for the rows of all of these. Their tensors have `axes` or more."""
    first = parts[0]
    if isinstance(first, list | tuple) and not isinstance(first, Size):
        return type(first)(_joined(each, axes) for each in zip(*parts, strict=True))
    if not isinstance(first, Distribution):
        return cat(parts) if isinstance(first, Tensor) and first.ndim >= axes else first  # type: ignore[arg-type]
    whole, axes = copy(first), len(first.batch_shape)
    vars(whole).update(
        {name: _joined([vars(x)[name] for x in parts], axes) for name in vars(first)}
    )
    rows = sum(x.batch_shape[0] for x in parts)
    vars(whole)[BATCH_SHAPE] = Size([rows, *first.batch_shape[1:]])
    return whole
