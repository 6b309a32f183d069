"""Collects a rollout from an env on an accelerator, and keeps it there."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from tensordict.utils import NestedKey
from torch import Tensor

from pg_plugins.functional.errors import is_finite
from pg_plugins.functional.surrogates import masked_mean
from pg_plugins.functional.transfers import on_device, on_host
from pg_plugins.sb3.device_calls import DeviceCalls
from pg_plugins.sb3.envs.batched import BatchedVecEnv, map_arrays
from pg_plugins.sb3.policies.views import observation_keys
from pg_plugins.sb3.rollouts.recording import not_finite
from pg_plugins.sb3.rollouts.rollout import BUFFER_KEYS, MASK, Rollout

Tensors = dict[NestedKey, Tensor]
NEXT_VALUE = ("next", "state_value")
_OUTCOME = ("reward", "done", "terminated")


@dataclass
class DeviceRollout(Rollout):
    """Its buffer holds only the rewards and the episode starts, until `in_buffer` is called."""

    tensors: Tensors = field(default_factory=dict)  # `[steps, envs, ...]`, as an estimator reads

    def rows(self) -> dict[NestedKey, Any]:
        device = self.tensors["action"].device
        skipped = (*_OUTCOME, NEXT_VALUE, MASK)
        entries = {key: x for key, x in self.tensors.items() if key not in skipped} | self.extras
        return {key: on_device(x, device).flatten(0, 1) for key, x in entries.items()}

    def explained_variance(self) -> float:
        returns, mask = self.tensors["value_target"], self.tensors.get(MASK)
        errors = returns - self.tensors["state_value"]
        spreads = [masked_mean((x - masked_mean(x, mask)) ** 2, mask) for x in (errors, returns)]
        unexplained, spread = torch.stack(spreads).tolist()
        return 1 - unexplained / spread if spread else math.nan

    def in_buffer(self, bootstrap_factor: float) -> Rollout:
        """Fill the buffer as the ordinary collector does, and return the rollout that it holds."""
        buffer, arrays = self.buffer, on_host(self.tensors)
        for key, rows in self.observations().items():
            rows[...] = arrays[key]
        for name, key in BUFFER_KEYS.items():
            getattr(buffer, name)[...] = arrays[key]
        truncated = arrays["done"] > arrays["terminated"]
        buffer.rewards[truncated] += bootstrap_factor * arrays[NEXT_VALUE][truncated]
        return Rollout(buffer, self.mask, on_host(self.extras), observed=self.observed)


class DeviceCollector:
    """One rollout. `step` never waits for the device; `catch_up` and `finish` do, a few times.

    Attributes:
        observation: What the envs show now, on the device.
        starts: The envs whose next step continues no episode, as of the latest `catch_up`.
    """

    def __init__(
        self,
        env: BatchedVecEnv,
        calls: DeviceCalls,
        buffer: RolloutBuffer,
        observation: Any,
        starts: np.ndarray,
    ) -> None:
        self._env, self._calls, self._buffer = env, calls, buffer
        self._device, self._space = calls.policy.device, calls.policy.action_space
        self._keys = observation_keys(buffer.observation_space)
        self.observation, self.starts = map_arrays(self._upload, observation), starts
        if isinstance(self._space, spaces.Box):
            self._low, self._high = self._upload(self._space.low), self._upload(self._space.high)
        self._tensors: Tensors = {}
        self._infos: list[dict[str, Any]] = []  # one for each step so far
        self._mask = np.ones(buffer.rewards.shape, dtype=bool)

    def step(self) -> None:
        actions, unsquashed, values, log_probs = self._calls.act_on_device(self.observation)
        self._store_observation(self._keys, self.observation)
        self._store("action", actions.reshape(len(actions), -1))
        self._store("state_value", values.flatten())
        self._store("action_log_prob", log_probs)
        if unsquashed is not None:
            self._store("unsquashed_action", unsquashed)
        step = self._env.step_on_device(self._for_env(actions))
        for key, tensor in zip(_OUTCOME, (step.reward, step.done, step.terminated), strict=True):
            self._store(key, tensor)
        both = self._env.observation_space, self._buffer.observation_space
        final = _channels_first(step.final_observation, *both)
        self._store_observation([("final", key) for key in self._keys], final)
        self.observation = _channels_first(step.observation, *both)
        self._infos.append(step.info)

    def catch_up(self) -> Iterator[tuple[int, list[dict[str, Any]]]]:
        """For each new step: its number of transitions, and the infos of the episodes it ended."""
        buffer, new = self._buffer, slice(self._buffer.pos, len(self._infos))
        rewards, dones = (on_host(self._tensors[key][new]) for key in ("reward", "done"))
        for reward, done, info in zip(rewards, dones, self._infos[new], strict=True):
            ended, at = self._env.count_step(reward, done, info), buffer.pos
            if self._env.reset_steps is not None:
                self._mask[at] = ~self._env.reset_steps
            buffer.rewards[at] = np.where(self._mask[at], reward, 0)
            buffer.episode_starts[at], self.starts = self.starts, done | ~self._mask[at]
            buffer.pos, buffer.full = at + 1, at + 1 == buffer.buffer_size
            yield int(np.count_nonzero(self._mask[at])), ended

    def finite_observation(self) -> Any:
        """`observation` as arrays, or None if no later rollout could start from it."""
        arrays = on_host(self.observation)
        return arrays if all(map(is_finite, self._calls.parts(arrays))) else None

    def finish(self, first_step: int) -> DeviceRollout:
        """The rollout, with the value of each next state. Raises `NotFinite` if it is unfit."""
        tensors, mask = self._tensors, None if self._env.reset_steps is None else self._mask
        finals = [tensors.pop(("final", key)).flatten(0, 1) for key in self._keys]
        truncated = tensors["done"] & ~tensors["terminated"]
        if mask is not None:
            tensors[MASK] = self._upload(mask)
            tensors["reward"] = tensors["reward"].where(tensors[MASK], 0)
            tensors["done"] = tensors["done"] | ~tensors[MASK]
        tensors["terminated"] = tensors["done"] & ~truncated
        last_values = self._calls.values_on_device(*self._calls.parts(self.observation))  # type: ignore[arg-type]
        next_values = tensors[NEXT_VALUE] = torch.cat(
            [tensors["state_value"][1:], last_values[None]]
        )
        if len(rows := truncated.flatten().nonzero()[:, 0]):
            next_values.view(-1)[rows] = self._calls.values_on_device(*(x[rows] for x in finals))
        self._require_finite(finals, truncated, first_step)
        extras: Any = {key: tensors.pop(key) for key in tensors.keys() & {"unsquashed_action"}}
        return DeviceRollout(self._buffer, mask, extras, tensors=tensors)

    def _require_finite(self, finals: list[Tensor], truncated: Tensor, first_step: int) -> None:
        """Refuse the earliest number that is not finite, since it may have caused the others."""
        tensors, (steps, envs) = self._tensors, truncated.shape

        def is_bad(*parts: Any, steps: int = steps) -> Tensor:
            bad = [~part.isfinite().reshape(steps, envs, -1).all(-1) for part in parts]
            return torch.stack(bad).any(0)

        seen = is_bad(*(tensors[key] for key in self._keys))
        latest = is_bad(*self._calls.parts(self.observation), steps=1)
        if len(found := seen[0].nonzero()):  # It came from a reset.
            raise not_finite("observation", int(found[0]), first_step)
        faults = {
            "action that the policy chose": is_bad(tensors["action"]),
            "value": is_bad(tensors["state_value"]),
            "log_prob": is_bad(tensors["action_log_prob"]),
            "observation": torch.cat([seen[1:], latest]),
            "final observation": is_bad(*finals) & truncated,
            "reward": is_bad(tensors["reward"]),
        }
        if len(found := torch.stack(list(faults.values()), 1).nonzero()):
            step, quantity, env = found[0].tolist()
            raise not_finite(list(faults)[quantity], env, first_step + (step + 1) * envs)

    def _for_env(self, actions: Tensor) -> Tensor:
        """A copy of the actions, scaled or clipped to their bounds."""
        if not isinstance(self._space, spaces.Box):
            return actions.clone()
        if self._calls.policy.squash_output:
            return self._low + 0.5 * (actions + 1.0) * (self._high - self._low)
        return actions.clamp(self._low, self._high)

    def _store_observation(self, keys: Sequence[Any], observation: Any) -> None:
        like = self._calls.parts(self._buffer.observations)
        for key, part, rows in zip(keys, self._calls.parts(observation), like, strict=True):
            self._store(key, part.reshape(rows.shape[1:]))

    def _store(self, key: NestedKey, tensor: Any) -> None:
        if key not in self._tensors:
            self._tensors[key] = tensor.new_empty((self._buffer.buffer_size, *tensor.shape))
        self._tensors[key][len(self._infos)] = tensor.detach()

    def _upload(self, array: np.ndarray) -> Tensor:
        return on_device(array, self._device)


def _channels_first(observation: Any, own: Any, plain: Any) -> Any:
    """An observation of the env's `own` space, with its images laid out as in the `plain` one."""
    if isinstance(own, spaces.Dict):
        return {key: _channels_first(observation[key], own[key], plain[key]) for key in own}
    return observation if own.shape == plain.shape else observation.movedim(-1, -3)
