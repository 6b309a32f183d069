"""A VecEnv that steps a block of envs on each core."""

import multiprocessing
import sys
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from itertools import pairwise
from multiprocessing.util import Finalize
from numbers import Integral
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn

from pg_plugins.parallel import block
from pg_plugins.parallel.block import Block, Column, Columns
from pg_plugins.parallel.cores import available_cores
from pg_plugins.parallel.packing import pack_actions, unpack_infos
from pg_plugins.parallel.worker import Worker, close_all
from pg_plugins.sb3.envs.quick_step import IMMUTABLE
from pg_plugins.sb3.envs.structure import KeyPath, children, leaves


class ParallelVecEnv(VecEnv):
    """Steps envs on several cores, with the results of Stable-Baselines3's ``DummyVecEnv``.

    The calling process steps the first block of envs, and a worker process steps each other one.

    Args:
        env_fns: A function for each env, which makes it.
        workers: How many cores to use, the caller's included. By default, all that are available.
            No more are used than there are envs.
        start_method: How `multiprocessing` starts the workers. By default it is ``"fork"`` on
            Linux and ``"spawn"`` elsewhere.

    Attributes:
        workers: How many cores it uses.
        local_envs: The envs that the calling process steps.
    """

    def __init__(
        self,
        env_fns: Iterable[Callable[[], gym.Env]],
        workers: int | None = None,
        *,
        start_method: str | None = None,
    ) -> None:
        makers = list(env_fns)
        if not makers or not all(map(callable, makers)):
            raise ValueError(f"env_fns must be one or more functions that make an env: {makers}")
        if workers is None:
            workers = available_cores()
        if isinstance(workers, bool) or not isinstance(workers, Integral) or workers < 1:
            raise ValueError(f"workers must be a whole number from 1 up, or None, not {workers!r}")
        default_method = "fork" if sys.platform == "linux" else "spawn"
        context = multiprocessing.get_context(start_method or default_method)
        count = len(makers)
        self.workers = min(int(workers), count)
        bounds = [count * index // self.workers for index in range(self.workers + 1)]
        own_rows, *other_rows = (range(*pair) for pair in pairwise(bounds))

        first = block.make_env(makers[0])
        columns = _columns(first.observation_space, count)
        self._block: Block = Block(own_rows, columns)
        self._block.add(first)
        self.local_envs = self._block.envs
        self._workers: list[Worker] = []
        self.closed: bool = False
        # Unlike `weakref.finalize`, this runs before `multiprocessing` waits for its children at
        # exit, and never in a fork.
        self._close_workers: Finalize = Finalize(self, close_all, (self._workers,), exitpriority=0)
        try:
            for rows in other_rows:
                self._workers.append(Worker(context, rows, columns))
                self._workers[-1].start(makers[rows.start : rows.stop])
            for maker in makers[1 : own_rows.stop]:
                self._block.add(block.make_env(maker))
            for worker in self._workers:
                worker.wait_until_ready()
            super().__init__(count, first.observation_space, first.action_space)
        except BaseException:
            self.close()
            raise
        self.metadata = first.metadata

    def reset(self) -> VecEnvObs:
        self._require_open()
        for worker in self._workers:
            worker.ask("reset", self._seeds, self._options)
        self._note_resets(self._block.reset(self._seeds, self._options))
        for worker in self._workers:
            self._receive(worker.rows, *worker.answer())
        self._reset_seeds()
        self._reset_options()
        return self._observations(self.observation_space)

    def step_async(self, actions: np.ndarray) -> None:
        self.actions = actions

    def step_wait(self) -> VecEnvStepReturn:
        self._require_open()
        for worker in self._workers:
            worker.ask("step", pack_actions(self.actions, worker.rows))
        infos, reset_infos = self._block.step(self.actions)
        self._note_resets(reset_infos)
        infos = list(map(_copy, infos))
        for worker in self._workers:
            packed, reset_infos, unshared = worker.answer()
            infos += unpack_infos(packed)
            if reset_infos or unshared:
                self._receive(worker.rows, reset_infos, unshared)
        observations = self._observations(self.observation_space)
        return observations, self._block.rewards.copy(), self._block.dones.copy(), infos

    def close(self) -> None:
        """Close every env and end the workers. A second call does nothing."""
        if not self.closed:
            self.closed = True
            try:
                self._close_workers()
            finally:
                self._block.close()

    def get_images(self) -> Sequence[np.ndarray | None]:
        if self.render_mode != "rgb_array":
            message = f"The render mode is {self.render_mode}, but images need `rgb_array`."
            warnings.warn(message, stacklevel=2)
            return [None] * self.num_envs
        return self.env_method("render")

    def has_attr(self, attr_name: str) -> bool:
        return all(self._apply(block.has_attribute, None, attr_name))

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return self._apply(block.get_attribute, indices, attr_name)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self._apply(setattr, indices, attr_name, value)

    def env_method(
        self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any
    ) -> list[Any]:
        return self._apply(block.call_method, indices, method_name, args, kwargs)

    def env_is_wrapped(
        self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None
    ) -> list[bool]:
        return self._apply(block.has_wrapper, indices, block.class_name(wrapper_class))

    def __reduce__(self) -> Any:
        raise TypeError("A ParallelVecEnv cannot be copied or pickled, since it owns processes.")

    def _apply(self, function: Callable[..., Any], indices: VecEnvIndices, *args: Any) -> list[Any]:
        """Call `function(env, *args)` for each index, in the process that holds that env."""
        self._require_open()
        rows = [range(self.num_envs)[index] for index in self._get_indices(indices)]
        own = [row for row in rows if row in self._block.rows]
        shares = [[row for row in rows if row in worker.rows] for worker in self._workers]
        asked = [pair for pair in zip(self._workers, shares, strict=True) if pair[1]]
        for worker, share in asked:
            worker.ask("apply", function, share, *args)
        results: dict[int, Any] = dict.fromkeys(own, iter(self._block.apply(function, own, *args)))
        for worker, share in asked:
            results |= dict.fromkeys(share, iter(worker.answer()))
        return [next(results[row]) for row in rows]

    def _receive(self, rows: range, reset_infos: dict[int, Any], unshared: list[Any]) -> None:
        self._note_resets(reset_infos)
        for array, part in zip(self._block.unshared, unshared, strict=True):
            array[rows.start : rows.stop] = part

    def _note_resets(self, reset_infos: dict[int, Any]) -> None:
        for row, info in reset_infos.items():
            self.reset_infos[row] = info

    def _observations(self, space: gym.Space, path: KeyPath = ()) -> Any:
        """A copy of the observations, which the next step will write over."""
        if (array := self._block.parts.get(path)) is not None:
            return deepcopy(array) if array.dtype.hasobject else array.copy()
        parts = OrderedDict(
            (key, self._observations(child, (*path, key))) for key, child in children(space).items()
        )
        return tuple(parts.values()) if isinstance(space, gym.spaces.Tuple) else parts

    def _require_open(self) -> None:
        if self.closed:
            raise RuntimeError("This ParallelVecEnv has been closed.")


def _columns(observation_space: gym.Space, count: int) -> Columns:
    parts = {
        path: Column((count,), object)
        if space.shape is None  # as for text, sequences and graphs
        else Column((count, *space.shape), space.dtype)
        for path, space in leaves(observation_space)
    }
    return Column((count,), np.float32), Column((count,), bool), parts


def _copy(info: dict[str, Any]) -> dict[str, Any]:
    is_flat = type(info) is dict and IMMUTABLE.issuperset(map(type, info.values()))
    return info.copy() if is_flat else deepcopy(info)
