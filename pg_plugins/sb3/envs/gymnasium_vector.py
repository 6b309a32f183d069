"""Gymnasium's vector envs as a VecEnv."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.vector.utils import concatenate, create_empty_array
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn
from torch import Tensor

from pg_plugins.functional.transfers import on_host
from pg_plugins.sb3.envs.autoreset import autoreset_mode
from pg_plugins.sb3.envs.batched import (
    BatchedVecEnv,
    DeviceStep,
    accelerator_of,
    copy_row,
    map_arrays,
)
from pg_plugins.sb3.envs.final_observation import protect_same_step_resets
from pg_plugins.sb3.envs.reset_steps import hide_from_wrappers
from pg_plugins.sb3.envs.seeds import fitting_seed
from pg_plugins.sb3.envs.structure import is_composite

_STATISTICS = {"episode", "_episode", "is_success", "_is_success"}  # What SB3 logs of an info.


class GymnasiumVecEnv(BatchedVecEnv):
    """A ``VectorEnv`` in any autoreset mode.

    A finished env is reset within the same step wherever that is safe. Otherwise it spends the
    next step on its reset: ``reset_steps`` then marks the envs for which the latest step was no
    transition, and SB3's wrappers are kept from counting it.
    """

    def __init__(self, env: VectorEnv) -> None:
        self.render_mode = env.render_mode
        super().__init__(env, env.num_envs, env.single_observation_space, env.single_action_space)
        self._mode, self._mode_is_sure = autoreset_mode(env)
        if self._mode is AutoresetMode.NEXT_STEP and not _can_reset_early(env):
            self.reset_steps = self.awaiting_reset = np.zeros(self.num_envs, dtype=bool)
        self.steps_on_device = self._mode is not AutoresetMode.DISABLED
        # Prefer an inner Monitor's episode statistics: `done` may only mean a lost life.
        self._monitored = self.has_attr("get_episode_rewards")
        if self._mode is AutoresetMode.SAME_STEP:
            protect_same_step_resets(env)

    def seed(self, seed: int | None = None) -> Sequence[int | None]:
        first: Any = super().seed(seed)[0]  # SB3 draws one if none is given.
        return super().seed(fitting_seed(first, self.num_envs))

    def reset(self) -> VecEnvObs:
        if any(options != self._options[0] for options in self._options):
            raise ValueError("A Gymnasium vector env takes the same reset options for all its envs")
        observations, info = self.env.reset(seed=self._seeds[0], options=self._options[0] or None)
        self.accelerator = accelerator_of(observations)
        observations, info = self._as_arrays((observations, info))
        self.reset_infos = _spread(info, [{} for _ in range(self.num_envs)])
        if self.awaiting_reset is not None:
            self.awaiting_reset = np.zeros(self.num_envs, dtype=bool)
        self._start_episodes()
        return map_arrays(np.array, observations)

    def step_wait(self) -> VecEnvStepReturn:
        actions: Any = self._actions
        if is_composite(space := self.action_space):  # Turn a list of actions into one batch.
            empty: Any = create_empty_array(space, self.num_envs)
            actions = concatenate(space, actions, empty)
        else:  # Some wrappers write into the actions, which the rollout has yet to store.
            actions = np.array(actions)
        if self.accelerator:
            actions = map_arrays(partial(torch.as_tensor, device=self.accelerator), actions)
        observations, rewards, terminated, truncated, info = self._as_arrays(self.env.step(actions))
        # Copied, because the env's next step or reset may write into the same arrays.
        observations = map_arrays(np.array, observations)
        terminated, truncated = np.asarray(terminated, bool), np.asarray(truncated, bool)
        dones, rewards = terminated | truncated, np.array(rewards)
        infos = _spread(info, self._new_infos(terminated, truncated))
        ended = dones.nonzero()[0].tolist()
        if ended and not self._mode_is_sure and "final_obs" in infos[ended[0]]:
            self._mode = AutoresetMode.SAME_STEP
        rewards = self._note_resets(rewards, dones, ended)
        if ended:
            self._end_episodes(observations, ended, infos)
            if self._mode is not AutoresetMode.SAME_STEP and self.reset_steps is None:
                self._reset_some(observations, dones)
        if not self._monitored:
            self._record(rewards, ended, infos)
        return observations, rewards.astype(np.float32), dones, infos

    def step_on_device(self, actions: Tensor) -> DeviceStep:
        observations, rewards, terminated, truncated, info = self.env.step(actions)
        as_tensor = partial(torch.as_tensor, device=self.accelerator)
        rewards = as_tensor(rewards, dtype=torch.float32)
        terminated, truncated = (as_tensor(x, dtype=torch.bool) for x in (terminated, truncated))
        final, noted = observations, {}
        if "final_obs" in info and not self._mode_is_sure:
            self._mode = AutoresetMode.SAME_STEP
        if "final_obs" in info and self._mode is AutoresetMode.SAME_STEP:
            final, noted = _as_batch(info["final_obs"], observations), {"final_obs": None}
            info = info | info.get("final_info", {})
        noted |= on_host({key: info[key] for key in _STATISTICS if key in info})
        return DeviceStep(observations, final, rewards, terminated | truncated, terminated, noted)

    def count_step(
        self, rewards: np.ndarray, dones: np.ndarray, info: dict[str, Any]
    ) -> list[dict[str, Any]]:
        ended = np.flatnonzero(dones).tolist()
        if ended and self._mode is AutoresetMode.SAME_STEP:
            self._require_final(info)
        infos = super().count_step(self._note_resets(rewards, dones, ended), dones, info)
        infos = [{} for _ in ended] if self._monitored else infos
        if ended and (own := {key: info[key] for key in _STATISTICS & info.keys()}):
            every = _spread(own, [{} for _ in range(self.num_envs)])
            return [ours | every[index] for index, ours in zip(ended, infos, strict=True)]
        return infos

    def get_images(self) -> Sequence[np.ndarray | None]:
        return self.env.render()

    def _as_arrays(self, results: Any) -> Any:
        return on_host(results) if self.accelerator else results

    def _note_resets(self, rewards: np.ndarray, dones: np.ndarray, ended: list[int]) -> np.ndarray:
        """Mark the envs that spent this step on their reset. Returns the rewards without theirs."""
        if self.awaiting_reset is not None and self._mode is AutoresetMode.NEXT_STEP:
            self.reset_steps, self.awaiting_reset = self.awaiting_reset, dones.copy()
            if ended or np.count_nonzero(self.reset_steps):
                rewards = np.where(self.reset_steps, 0, rewards)
                self._starts += self.reset_steps
                hide_from_wrappers(self, self.awaiting_reset, self.reset_steps)
        return rewards

    def _require_final(self, info: dict[str, Any]) -> None:
        if "final_obs" not in info:
            raise ValueError(
                f"{self._name} is said to reset in the same step, but has no 'final_obs'. "
                "If it resets at another time, set its `autoreset_mode` attribute"
            )

    def _end_episodes(
        self, observations: Any, ended: list[int], infos: list[dict[str, Any]]
    ) -> None:
        for index in ended:
            info = infos[index]
            if self._mode is AutoresetMode.SAME_STEP:
                self._require_final(info)
                info["terminal_observation"] = deepcopy(info.pop("final_obs"))
                info.update(info.pop("final_info", {}))
            else:
                info["terminal_observation"] = copy_row(observations, index)
            if self._mode is AutoresetMode.DISABLED and not self._monitored:
                # The vector RecordEpisodeStatistics restarts every count at a partial reset.
                info.pop("episode", None)

    def _reset_some(self, observations: Any, mask: np.ndarray) -> None:
        first, info = self._as_arrays(self.env.reset(options={"reset_mask": mask.copy()}))
        map_arrays(
            lambda old, new: np.copyto(old.T, np.asarray(new).T, where=mask), observations, first
        )
        for index in np.flatnonzero(mask):
            self.reset_infos[index] = {}
        _spread(info, self.reset_infos)

    def _owner(self, name: str) -> Any:
        return next((env for env in _layers(self.env) if hasattr(env, name)), self.env.unwrapped)


class SubEnvsVecEnv(GymnasiumVecEnv):
    """A Sync or Async vector env, whose attributes and methods are those of its single envs."""

    def has_attr(self, attr_name: str) -> bool:
        return all(self.env.unwrapped.call("has_wrapper_attr", attr_name))

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        # Asked first, because an error in an Async worker ends that worker.
        if not self.has_attr(attr_name):
            raise AttributeError(f"The envs of {self._name} have no attribute {attr_name!r}")
        values = self.env.unwrapped.call("get_wrapper_attr", attr_name)
        return [values[index] for index in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        values = [value] * self.num_envs if indices is None else self.get_attr(attr_name)
        for index in self._get_indices(indices):
            values[index] = value
        self.env.unwrapped.set_attr(attr_name, values)

    def env_method(
        self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any
    ) -> list[Any]:
        base = self.env.unwrapped
        if isinstance(base, SyncVectorEnv):
            return [method(*args, **kwargs) for method in self.get_attr(method_name, indices)]
        self._require_all(indices)
        if not self.has_attr(method_name):
            raise AttributeError(f"The envs of {self._name} have no method {method_name!r}")
        return list(base.call(method_name, *args, **kwargs))


def from_vector_env(env: VectorEnv) -> GymnasiumVecEnv:
    """Return the VecEnv that fits ``env``."""
    has_sub_envs = isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv)
    return SubEnvsVecEnv(env) if has_sub_envs else GymnasiumVecEnv(env)


def _as_batch(finals: Any, observations: Any) -> Any:
    """A batch of final observations. Gymnasium's own envs list them, with None where none is."""
    if not isinstance(finals, list | np.ndarray):
        return finals
    batch = map_arrays(torch.clone, observations)
    for index, final in enumerate(finals):
        if final is not None:
            map_arrays(
                lambda rows, row, at=index: rows[at].copy_(torch.as_tensor(row)), batch, final
            )
    return batch


def _layers(env: VectorEnv) -> Iterator[VectorEnv]:
    yield env
    if isinstance(env, VectorWrapper):
        yield from _layers(env.env)


def _can_reset_early(env: VectorEnv) -> bool:
    """Whether ``reset_mask`` can stand in for a next-step env's own reset, with no side effect."""
    *wrappers, base = _layers(env)
    # Gymnasium's other wrappers refuse a partial reset, or lose their per-env state to it.
    stateless = "gymnasium.wrappers.vector.vectorize_"
    if not all(type(wrapper).__module__.startswith(stateless) for wrapper in wrappers):
        return False
    # Without shared memory an Async worker would reset once more at the next step.
    return type(base) is SyncVectorEnv or (type(base) is AsyncVectorEnv and base.shared_memory)


def _spread(info: Any, infos: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Split a vector env's info into ``infos``. Its ``_key`` marks the envs that have ``key``."""
    if isinstance(info, list):
        return [mine | theirs for mine, theirs in zip(infos, info, strict=True)]
    for key, values in info.items():
        if isinstance(key, str) and key.startswith("_") and key[1:] in info:
            continue
        if isinstance(values, dict):
            values = _spread(values, [{} for _ in infos])
        elif not isinstance(values, list) and getattr(values, "shape", ())[:1] != (len(infos),):
            values = [values] * len(infos)
        elif isinstance(values, np.ndarray) and values.ndim > 1:
            values = values.copy()  # Its rows are views, which the env may write over.
        mask = info.get(f"_{key}")
        for index in range(len(infos)) if mask is None else np.flatnonzero(mask).tolist():
            infos[index][key] = values[index]
    return infos
