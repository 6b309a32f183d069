"""Keeps the policy's context, masks and memory, from step to step of a rollout."""

from typing import TYPE_CHECKING, Any

import numpy as np
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.vec_env import VecEnv

from pg_plugins.sb3.policies.context import MEMORY, blank_memory, is_recurrent, takes_masks
from pg_plugins.sb3.policies.masks import masks_of, require_masks

if TYPE_CHECKING:
    from pg_plugins.sb3.collecting import Collecting


class Carrying:
    """Every context here is a list of arrays, in the order of `context_keys`."""

    def __init__(self, model: Collecting, policy: Any, env: VecEnv, use_masking: bool) -> None:
        self._model, self._env, self._reads_masks = model, env, use_masking
        self._history: list[list[np.ndarray]] = []
        self.remembers, self.masks = is_recurrent(policy), None
        if takes_masks(policy):
            self.masks = np.ones((env.num_envs, model._mask_format.width), dtype=bool)
        if use_masking:
            require_masks(env)
        if self.remembers and (not model._memory or len(model._memory[0]) != env.num_envs):
            model._memory = [blank_memory(policy, env.num_envs)[k].cpu().numpy() for k in MEMORY]

    def step(self) -> list[np.ndarray]:
        """The context in which to act now."""
        if self._reads_masks:
            self.masks = masks_of(self._env, self._model._mask_format)
        context = self.latest(self._model._last_episode_starts)
        self._history.append(context if self.masks is None else [*context, self.masks])
        return self._history[-1]

    def keep_memory(self, outputs: list[Any]) -> list[Any]:
        """Take the new memory off the end of the policy's values and log-probabilities."""
        if self.remembers:
            self._model._memory = outputs[2:]
        return outputs[:2]

    def latest(self, episode_starts: np.ndarray, rows: slice = slice(None)) -> list[np.ndarray]:
        """The context in which to value the observations that the latest step led to."""
        if not self.remembers:
            return []
        return [*(state[rows] for state in self._model._memory), episode_starts.astype(bool)]

    def for_buffer(self, buffer: RolloutBuffer) -> dict[str, Any]:
        """The latest step's context, as the `add` of sb3-contrib's buffers takes it."""
        arguments: dict[str, Any] = {}
        if hasattr(buffer, "mask_dims"):
            arguments["action_masks"] = self.masks
        if hasattr(buffer, "hidden_state_shape"):
            arguments["lstm_states"] = self._model._as_states(self._history[-1][: len(MEMORY)])
        return arguments

    def finish(self, buffer: RolloutBuffer) -> None:
        """Leave every step's context in the buffer, under sb3-contrib's names and in its layout."""
        columns = list(zip(*self._history, strict=True))
        if self.masks is not None:
            vars(buffer)["action_masks"] = np.array(columns[-1])
        for name, column in zip(MEMORY if self.remembers else (), columns, strict=False):
            vars(buffer)[name] = np.array(column).swapaxes(1, 2)
