"""Steps the envs that one process holds, as Stable-Baselines3's DummyVecEnv would."""

import math
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from copy import deepcopy
from multiprocessing.sharedctypes import RawArray
from typing import Any

import gymnasium as gym
import numpy as np

Info = dict[str, Any]


class Column:
    """A row for each env. It is in shared memory, unless it holds Python objects."""

    def __init__(self, shape: tuple[int, ...], dtype: Any) -> None:
        self._shape, self._dtype = shape, np.dtype(dtype)
        size = math.prod(shape) * self._dtype.itemsize
        self._memory: Any = None if self._dtype.hasobject else RawArray("B", max(size, 1))

    def array(self) -> np.ndarray:
        return np.ndarray(self._shape, self._dtype, self._memory)


# The rewards, the done flags, and each part of the observation under the keys that lead to it.
Columns = tuple[Column, Column, dict[tuple[Any, ...], Column]]


def make_env(function: Callable[[], Any]) -> gym.Env:
    if isinstance(env := function(), gym.Env):
        return env
    # This converts an env of the old Gym and refuses anything else, but it imports torch.
    from stable_baselines3.common.vec_env.patch_gym import _patch_env

    return _patch_env(env)


class Block:
    """Holds the envs of some `rows` of a vector env, and writes their results into those rows."""

    def __init__(self, rows: range, columns: Columns) -> None:
        self.rows, self.envs = rows, list[gym.Env]()
        self._columns = columns  # An array alone would not keep its memory allocated.
        self.rewards, self.dones = columns[0].array(), columns[1].array()
        self.parts = {path: column.array() for path, column in columns[2].items()}
        self.unshared = [array for array in self.parts.values() if array.dtype.hasobject]

    def add(self, env: gym.Env) -> None:
        if any(env.unwrapped is other.unwrapped for other in self.envs):
            raise ValueError(
                "The functions in env_fns returned the same instance twice. Each must make a new "
                "env, as `lambda: gym.make(...)` does."
            )
        self.envs.append(env)

    def step(self, actions: Any) -> tuple[list[Info], dict[int, Info]]:
        """Returns the envs' own infos, and by row the reset infos of those whose episode ended."""
        rewards, dones, whole = self.rewards, self.dones, self.parts.get(())
        infos, reset_infos, first = [], {}, self.rows.start
        for row, env in enumerate(self.envs, first):
            observation, rewards[row], terminated, truncated, info = env.step(actions[row - first])
            dones[row] = done = terminated or truncated
            info["TimeLimit.truncated"] = truncated and not terminated
            if done:
                info["terminal_observation"] = deepcopy(observation)  # The reset may write over it.
                observation, reset_infos[row] = env.reset()
            if whole is None:
                self._write(row, observation)
            else:
                whole[row] = observation
            infos.append(info)
        return infos, reset_infos

    def reset(self, seeds: list[int | None], options: list[Any]) -> dict[int, Info]:
        """Takes the seeds and options of all rows. Returns the reset infos of its own."""
        infos = {}
        for row, env in enumerate(self.envs, self.rows.start):
            given = {"options": options[row]} if options[row] else {}
            observation, infos[row] = env.reset(seed=seeds[row], **given)
            self._write(row, observation)
        return infos

    def apply(self, function: Callable[..., Any], rows: Iterable[int], *args: Any) -> list[Any]:
        return [function(self.envs[row - self.rows.start], *args) for row in rows]

    def close(self) -> None:
        with ExitStack() as stack:  # which closes the rest too if one of them raises an error
            for env in reversed(self.envs):
                stack.callback(env.close)

    def _write(self, row: int, observation: Any) -> None:
        for path, array in self.parts.items():
            part = observation
            for key in path:
                part = part[key]
            array[row] = part


# These are for `Block.apply`.


def get_attribute(env: gym.Env, name: str) -> Any:
    return env.get_wrapper_attr(name)


def has_attribute(env: gym.Env, name: str) -> bool:
    return env.has_wrapper_attr(name)


def call_method(env: gym.Env, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return env.get_wrapper_attr(name)(*args, **kwargs)


def has_wrapper(env: gym.Env, name: tuple[str, str]) -> bool:
    """It goes by `class_name`, since a class of the main script may be a copy in a worker."""
    if not isinstance(env, gym.Wrapper):
        return False
    return name in map(class_name, type(env).__mro__) or has_wrapper(env.env, name)


def class_name(kind: type) -> tuple[str, str]:
    return kind.__module__.replace("__mp_main__", "__main__"), kind.__qualname__
