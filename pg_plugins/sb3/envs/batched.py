"""What the VecEnvs over other libraries' batched envs have in common."""

import time
from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices
from torch import Tensor

from pg_plugins.functional.transfers import on_host


def map_arrays(function: Callable[..., Any], first: Any, *others: Any) -> Any:
    """Apply ``function`` to the matching arrays of nested dicts and tuples."""
    if isinstance(first, dict):
        return {key: map_arrays(function, first[key], *(o[key] for o in others)) for key in first}
    if isinstance(first, tuple):
        return tuple(map_arrays(function, *parts) for parts in zip(first, *others, strict=True))
    return function(first, *others)


def copy_row(batch: Any, index: int) -> Any:
    """Return one env's observation from a batch."""
    return map_arrays(lambda array: array[index].copy(), batch)


def each_mask(batch: Any, count: int) -> list[Any]:
    """Each env's action mask, from a batch of them. A part that is None stays so."""

    def row(part: Any, index: int) -> Any:
        if part is not None and len(part) != count:
            raise ValueError(f"Expected action masks for {count} envs, got {len(part)}.")
        return None if part is None else part[index]

    return [map_arrays(partial(row, index=index), batch) for index in range(count)]


def accelerator_of(observation: Any) -> torch.device | None:
    """The device of an observation that is made of tensors, unless that is the CPU."""
    while isinstance(observation, dict | tuple):
        parts = observation.values() if isinstance(observation, dict) else observation
        observation = next(iter(parts), None)
    is_elsewhere = isinstance(observation, Tensor) and not observation.is_cpu
    return observation.device if is_elsewhere else None


class DeviceStep(NamedTuple):
    """A step of a batch of envs, as tensors that the env's next step may overwrite."""

    observation: Any
    final_observation: Any  # Only the rows of the envs that are done have a meaning.
    reward: Tensor
    done: Tensor
    terminated: Tensor
    info: dict[str, Any]  # What `count_step` needs of the env's own, on the host.


class BatchedVecEnv(VecEnv):
    """A VecEnv over one object, ``env``, that steps a whole batch. It does ``Monitor``'s job too.

    Attributes and methods are those of ``env``, and so are shared by the batch.
    """

    # The envs for which the latest step was a reset and no transition; None if that never happens.
    reset_steps: np.ndarray | None = None
    awaiting_reset: np.ndarray | None = None  # the same, for the next step
    accelerator: torch.device | None = None  # Where the latest reset's tensors were, if on one.
    steps_on_device = True  # Whether `step_on_device` can be used there.
    render_mode: str | None = None

    def __init__(
        self, env: Any, num_envs: int, observation_space: gym.Space, action_space: gym.Space
    ) -> None:
        self.env = env
        self._name = type(env).__name__  # Gymnasium's `repr` fails on a `spec` of another kind.
        super().__init__(num_envs, observation_space, action_space)
        self._returns = np.zeros(num_envs)
        self._steps = 0
        self._starts = np.zeros(num_envs, dtype=np.int64)  # `_steps` when each episode began
        self._start_time = time.time()

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    @abstractmethod
    def step_on_device(self, actions: Tensor) -> DeviceStep:
        """Step with no trip to the host. Each such step must later be passed to `count_step`."""

    def count_step(
        self, rewards: np.ndarray, dones: np.ndarray, info: dict[str, Any]
    ) -> list[dict[str, Any]]:
        """Do the bookkeeping of a step on the device. Returns an info for each episode it ended."""
        infos: dict[int, dict[str, Any]] = {index: {} for index in np.flatnonzero(dones).tolist()}
        self._record(rewards, list(infos), infos)
        return list(infos.values())

    def close(self) -> None:
        self.env.close()

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        owner = self if attr_name == "render_mode" else self._owner(attr_name)
        return [getattr(owner, attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self._require_all(indices)
        setattr(self._owner(attr_name), attr_name, value)

    def env_method(
        self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any
    ) -> list[Any]:
        self._require_all(indices)
        result = getattr(self._owner(method_name), method_name)(*args, **kwargs)
        if method_name == "action_masks":  # a batch, like the observations
            return each_mask(on_host(result) if self.accelerator else result, self.num_envs)
        return [result] * self.num_envs

    def env_is_wrapped(
        self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None
    ) -> list[bool]:
        # Answering yes for Monitor makes `evaluate_policy` read the "episode" infos.
        return [wrapper_class is Monitor for _ in self._get_indices(indices)]

    def _owner(self, name: str) -> Any:
        """The object that holds the attribute ``name``."""
        return self.env

    def _require_all(self, indices: VecEnvIndices) -> None:
        if list(self._get_indices(indices)) != list(range(self.num_envs)):
            raise ValueError(f"{self._name} can only be addressed as a whole, not at {indices=}")

    def _start_episodes(self) -> None:
        self._returns[:], self._starts[:] = 0, self._steps
        self._reset_seeds()
        self._reset_options()

    def _new_infos(self, terminated: np.ndarray, truncated: np.ndarray) -> list[dict[str, Any]]:
        return [{"TimeLimit.truncated": cut} for cut in (truncated > terminated).tolist()]

    def _record(self, rewards: np.ndarray, ended: list[int], infos: Any) -> None:
        """Count a step, and describe the episodes that it ends unless the env has done so."""
        self._returns += rewards
        self._steps += 1
        for index in ended:
            episode = {
                "r": float(self._returns[index]),
                "l": self._steps - int(self._starts[index]),
                "t": round(time.time() - self._start_time, 6),
            }
            infos[index].setdefault("episode", episode)
            self._returns[index], self._starts[index] = 0, self._steps
