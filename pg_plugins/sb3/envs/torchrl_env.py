"""TorchRL's envs as a VecEnv."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn
from tensordict import TensorDictBase
from torch import Tensor
from torchrl import data
from torchrl.envs import EnvBase, GymLikeEnv, TransformedEnv
from torchrl.envs.libs.gym import terminal_obs_reader

from pg_plugins.functional.transfers import on_device, on_host
from pg_plugins.sb3.envs.batched import (
    BatchedVecEnv,
    DeviceStep,
    accelerator_of,
    copy_row,
    map_arrays,
)
from pg_plugins.sb3.envs.torchrl_resets import (
    has_nan,
    keep_observations_finite,
    self_resetting,
    with_stand_ins,
)

# What StepCounter, RewardSum and InitTracker add to the observation spec is not for the policy.
_BOOKKEEPING = {"step_count", "episode_reward", "is_init"}
_MASK = "action_mask"


class TorchRLVecEnv(BatchedVecEnv):
    """A single-agent ``EnvBase`` of any batch size. One-hot actions are given as indices.

    Several actions make a Dict. An ``"action_mask"`` entry is the env's ``action_masks()``.

    An env that resets itself loses each episode's final observation. The previous one is used.
    """

    def __init__(self, env: EnvBase) -> None:
        num_envs = env.batch_size.numel()
        rewards = [env.full_reward_spec[key].shape.numel() for key in env.reward_keys]
        if rewards != [num_envs]:
            raise ValueError(
                "A TorchRL env needs one scalar reward; this one has the rewards "
                f"{env.full_reward_spec}"
            )
        # The action is the innermost entry that holds all of its parts.
        self._action_key: tuple[str, ...] = ()
        self._action_spec = env.full_action_spec_unbatched
        while isinstance(self._action_spec, data.Composite) and len(self._action_spec) == 1:
            [(key, self._action_spec)] = self._action_spec.items()
            self._action_key += (key,)
        observed = env.observation_spec_unbatched
        self._has_masks = _MASK in observed
        hidden = _BOOKKEEPING | _info_keys(env)
        self._entries = _to_space(observed, hidden | {_MASK}) or _to_space(observed, hidden)
        self._lone = list(self._entries) == ["observation"]
        observation_space = self._entries["observation"] if self._lone else self._entries
        # Isaac Lab and mjlab can reset natively, which only `step_and_maybe_reset` allows for.
        self._resets_natively = vars(env).get("_torchrl_native_autoreset", False)
        self._resets_itself = self_resetting(env) | self._resets_natively
        keep_observations_finite(env)
        super().__init__(env, num_envs, observation_space, _to_action_space(self._action_spec))

    @torch.no_grad()
    def reset(self) -> VecEnvObs:
        if any(self._options):
            raise ValueError("A TorchRL env takes no reset options")
        if self._seeds[0] is not None:
            self.env.set_seed(self._seeds[0])
        self._state = self.env.reset()
        self.accelerator = accelerator_of(self._tensors(self._state))
        self._start_episodes()
        self._latest = self._observe(self._state)
        return map_arrays(np.copy, self._latest)

    @torch.no_grad()
    def step_wait(self) -> VecEnvStepReturn:
        after = self._step(self._actions)
        # Read before the reset, which may write into the same tensors.
        observations = self._observe(after)
        rewards = self._read(after[self.env.reward_key])
        dones, terminated = self._read(after["done"]), self._read(after["terminated"])
        infos = self._new_infos(terminated, dones)
        ended = dones.nonzero()[0].tolist()
        self._record(rewards, ended, infos)
        if ended:
            self._state = self.env.maybe_reset(self._state)
            for index in ended:
                final = copy_row(observations, index)
                is_lost = self._resets_itself[index] or has_nan(final)
                infos[index]["terminal_observation"] = (
                    copy_row(on_host(self._latest), index) if is_lost else final
                )
            observations = self._observe(self._state)
        self._latest = observations
        return map_arrays(np.copy, observations), rewards.astype(np.float32), dones, infos

    @torch.no_grad()
    def step_on_device(self, actions: Tensor) -> DeviceStep:
        upload = partial(on_device, device=actions.device)
        before, after = map_arrays(upload, self._latest), self._step(actions)
        # Copied before the reset, which may write into the same tensors.
        final = with_stand_ins(self._tensors(after), before, upload(self._resets_itself))
        keys = self.env.reward_key, "done", "terminated"
        reward, done, terminated = (after[key].reshape(-1).clone() for key in keys)
        if not self._resets_natively:
            self._state = self.env.maybe_reset(self._state)
        self._latest = map_arrays(torch.clone, self._tensors(self._state))
        return DeviceStep(self._latest, final, reward.float(), done, terminated, {})

    def action_masks(self) -> Any:
        masks = self._state[_MASK]
        masks = masks.to_dict() if isinstance(masks, TensorDictBase) else masks
        return map_arrays(lambda mask: self._read(mask, (-1,)), masks)

    def _owner(self, name: str) -> Any:
        return self if name == "action_masks" and self._has_masks else self.env

    def _step(self, actions: Any) -> TensorDictBase:
        """Step the env, and return the outcome as it is before any reset."""
        self._write_action(self._action_key, self._action_spec, actions)
        if self._resets_natively:
            outcome, self._state = self.env.step_and_maybe_reset(self._state)
        else:
            outcome = self.env.step(self._state)
            self._state = self.env.step_mdp(outcome)
        return outcome["next"]

    def _write_action(self, key: tuple[str, ...], spec: Any, actions: Any) -> None:
        """``actions`` has one for each env."""
        if isinstance(spec, data.Composite):
            for name, part in spec.items():
                self._write_action((*key, name), part, [action[name] for action in actions])
            return
        actions = actions if isinstance(actions, Tensor) else np.array(actions)
        action = torch.as_tensor(actions, device=spec.device)
        if isinstance(spec, data.OneHot):
            sizes = spec.nvec if isinstance(spec, data.MultiOneHot) else [spec.n]
            columns = action.reshape(-1, len(sizes)).long().unbind(-1)
            action = torch.cat(list(map(torch.nn.functional.one_hot, columns, sizes)), dim=-1)
        self._state.set(key, action.to(spec.dtype).reshape(self.env.batch_size + spec.shape))

    def _observe(self, state: TensorDictBase) -> Any:
        return self._entries_of(
            state, lambda x, space: self._read(x, space.shape).astype(space.dtype, copy=False)
        )

    def _tensors(self, state: TensorDictBase) -> Any:
        return self._entries_of(state, lambda x, space: x.reshape(self.num_envs, *space.shape))

    def _entries_of(self, state: TensorDictBase, read: Callable[[Tensor, Any], Any]) -> Any:
        """The observation in ``state``, with ``read`` applied to each tensor and its space."""

        def walk(entry: Any, space: Any) -> Any:
            if isinstance(space, spaces.Dict):
                return {key: walk(entry[key], child) for key, child in space.items()}
            return read(entry, space)

        observations = walk(state, self._entries)
        return observations["observation"] if self._lone else observations

    def _read(self, tensor: Tensor, shape: tuple[int, ...] = ()) -> np.ndarray:
        return tensor.numpy(force=True).reshape(self.num_envs, *shape).copy()


def _info_keys(env: EnvBase) -> set[str]:
    """The infos of a Gymnasium vector env, which TorchRL lists among the observations unasked."""
    base = env.base_env if isinstance(env, TransformedEnv) else env
    readers = base.info_dict_reader if isinstance(base, GymLikeEnv) else []
    return {key for r in readers if isinstance(r, terminal_obs_reader) for key in r.keys or ()}


def _to_space(spec: data.TensorSpec, hidden: set[str] = _BOOKKEEPING) -> Any:
    if isinstance(spec, data.Composite):
        return spaces.Dict(
            {
                key: _to_space(child)
                for key, child in spec.items()
                if key not in hidden and not isinstance(child, data.NonTensor | None)
            }
        )
    shape = tuple(spec.shape)
    if isinstance(spec, data.OneHot | data.Binary):
        return spaces.MultiBinary(shape if len(shape) > 1 else spec.shape.numel())
    if isinstance(spec, data.MultiCategorical):
        return spaces.MultiDiscrete(spec.nvec.expand(shape).numpy(force=True))
    if isinstance(spec, data.Categorical):
        single = spec.shape.numel() == 1
        return spaces.Discrete(spec.n) if single else spaces.MultiDiscrete(np.full(shape, spec.n))
    if isinstance(spec, data.Bounded | data.Unbounded):
        low, high = (
            end.expand(shape).numpy(force=True) for end in (spec.space.low, spec.space.high)
        )
        if isinstance(spec, data.Unbounded) and spec.dtype.is_floating_point:
            return spaces.Box(-np.inf, np.inf, shape, low.dtype.type)
        return spaces.Box(low, high, shape, low.dtype.type)
    raise ValueError(f"No Gymnasium space matches the TorchRL spec {spec}")


def _to_action_space(spec: data.TensorSpec) -> spaces.Space:
    if isinstance(spec, data.Composite):
        return spaces.Dict({key: _to_action_space(part) for key, part in spec.items()})
    return _to_space(spec.to_categorical_spec() if isinstance(spec, data.OneHot) else spec)
