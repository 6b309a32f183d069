"""Collects a rollout from an env on an accelerator, and keeps it there."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from tensordict.utils import NestedKey
from torch import Tensor

from pg_plugins.functional.errors import is_finite
from pg_plugins.functional.transfers import on_device, on_host
from pg_plugins.sb3.device_calls import DeviceCalls
from pg_plugins.sb3.envs.batched import map_arrays
from pg_plugins.sb3.policies.views import observation_keys
from pg_plugins.sb3.rollouts.buffer import BufferRollout
from pg_plugins.sb3.rollouts.collector import Collector, Position
from pg_plugins.sb3.rollouts.writer import not_finite

_OUTCOME = ("reward", "done", "terminated")


class DeviceCollector(Collector):
    """The host waits for the device at the rollout's end, or at each step for a callback."""

    calls: DeviceCalls

    def start(self, position: Position, timestep: int, is_passive: bool) -> Position:
        self.calls.check()
        self._env, self._first_timestep = self._env.unwrapped, timestep
        self._device, self._space = self.calls.policy.device, self.calls.policy.action_space
        self._keys = observation_keys(self.buffer.observation_space)
        if isinstance(self._space, spaces.Box):
            self._low, self._high = self._upload(self._space.low), self._upload(self._space.high)
        self._observation, self._starts = map_arrays(self._upload, position[0]), position[1]
        self._tensors: dict[NestedKey, Tensor] = {}
        self._infos: list[dict[str, Any]] = []  # one for each step so far
        return position

    def step(self, position: Position, space: Any) -> tuple[int, Any, Any]:
        """Returns what the host has newly learned: a count of steps, and the episodes ended."""
        actions, unsquashed, values, log_probs = self.calls.act_on_device(self._observation)
        self._store_observation(self._keys, self._observation)
        self._store("action", actions.reshape(len(actions), -1))
        self._store("state_value", values.flatten())
        self._store("action_log_prob", log_probs)
        if unsquashed is not None:
            self._store("unsquashed_action", unsquashed)
        step = self._env.step_on_device(self._for_env(actions))
        for key, tensor in zip(_OUTCOME, (step.reward, step.done, step.terminated), strict=True):
            self._store(key, tensor)
        both = self._env.observation_space, self.buffer.observation_space
        final = _channels_first(step.final_observation, *both)
        self._store_observation([("final", key) for key in self._keys], final)
        self._observation = _channels_first(step.observation, *both)
        self._infos.append(step.info)
        is_due = self._has_callback or len(self._infos) == self.horizon.n_steps
        count, ended = self._catch_up() if is_due else (0, [])
        return count, ended, np.ones(len(ended), dtype=bool)

    def store(self, *_: Any) -> Position:
        """An observation that is not fetched or not finite is None, which makes `learn` reset."""
        arrays = on_host(self._observation) if self.buffer.pos == len(self._infos) else None
        is_usable = arrays is not None and all(map(is_finite, self.calls.parts(arrays)))
        return arrays if is_usable else None, self._starts, []

    stop = store

    def finish(self, *position: Any) -> BufferRollout:
        tensors, value = self._tensors, self.calls.values_on_device
        rollout = BufferRollout(tensors, self.horizon.finish(self.buffer), buffer=self.buffer)
        if rollout.mask is not None:
            tensors["reward"] = tensors["reward"].where(self._upload(rollout.mask), 0)
        finals = [tensors.pop(("final", key)) for key in self._keys]
        truncated = tensors.pop("done") & ~tensors.pop("terminated")
        self._require_finite(finals, truncated)
        del tensors["reward"]  # The buffer has it.
        rollout.last_values = value(*self.calls.parts(self._observation))
        rollout.last_starts = self._starts
        if len(places := truncated.nonzero()):
            values = value(*(final[places.unbind(1)] for final in finals))
            waiting = zip(map(tuple, places.tolist()), on_host(values), strict=True)
            rollout.time_limits.waiting.update(waiting)
        return rollout

    def final_variables(self) -> dict[str, Any]:
        return {}  # No callback that runs with this collector reads them.

    def _catch_up(self) -> tuple[int, list[dict[str, Any]]]:
        buffer, new = self.buffer, slice(self.buffer.pos, len(self._infos))
        rewards, dones = (on_host(self._tensors[key][new]) for key in ("reward", "done"))
        count, ended = 0, []
        for reward, done, info in zip(rewards, dones, self._infos[new], strict=True):
            ended += self._env.count_step(reward, done, info)
            count += self.horizon.count(done)[0]
            buffer.rewards[buffer.pos], buffer.episode_starts[buffer.pos] = reward, self._starts
            self._starts, buffer.pos = self.horizon.starts(done), buffer.pos + 1
        buffer.full = buffer.pos == buffer.buffer_size
        return count, ended

    def _require_finite(self, finals: list[Tensor], truncated: Tensor) -> None:
        """Refuse the earliest number that is not finite, since it may have caused the others."""
        tensors, (steps, envs) = self._tensors, truncated.shape

        def is_bad(*parts: Any, steps: int = steps) -> Tensor:
            bad = [~part.isfinite().reshape(steps, envs, -1).all(-1) for part in parts]
            return torch.stack(bad).any(0)

        seen = is_bad(*(tensors[key] for key in self._keys))
        latest = is_bad(*self.calls.parts(self._observation), steps=1)
        if len(found := seen[0].nonzero()):  # It came from a reset.
            raise not_finite("observation", int(found[0]), self._first_timestep)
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
            raise not_finite(list(faults)[quantity], env, self._first_timestep + (step + 1) * envs)

    def _for_env(self, actions: Tensor) -> Tensor:
        """A copy of the actions, scaled or clipped to their bounds."""
        if not isinstance(self._space, spaces.Box):
            return actions.clone()
        if self.calls.policy.squash_output:
            return self._low + 0.5 * (actions + 1.0) * (self._high - self._low)
        return actions.clamp(self._low, self._high)

    def _store_observation(self, keys: Sequence[Any], observation: Any) -> None:
        like = self.calls.parts(self.buffer.observations)
        for key, part, rows in zip(keys, self.calls.parts(observation), like, strict=True):
            self._store(key, part.reshape(rows.shape[1:]))

    def _store(self, key: NestedKey, tensor: Any) -> None:
        if key not in self._tensors:
            self._tensors[key] = tensor.new_empty((self.buffer.buffer_size, *tensor.shape))
        self._tensors[key][len(self._infos)] = tensor.detach()

    def _upload(self, array: np.ndarray) -> Tensor:
        return on_device(array, self._device)


def _channels_first(observation: Any, own: Any, plain: Any) -> Any:
    """An observation of the env's `own` space, with its images laid out as in the `plain` one."""
    if isinstance(own, spaces.Dict):
        return {key: _channels_first(observation[key], own[key], plain[key]) for key in own}
    return observation if own.shape == plain.shape else observation.movedim(-1, -3)
