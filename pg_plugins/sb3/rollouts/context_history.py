"""Keeps the action masks and the memory with which a policy took each step of a rollout."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.vec_env import VecEnv

from pg_plugins.sb3.policies.context import MEMORY, as_states
from pg_plugins.sb3.policies.masks import MaskFormat, masks_of, require_masks


class ContextHistory:
    """A context is a list of arrays: any memory and starts of episodes, and then any masks.

    Args:
        mask_format: None if the policy takes no masks.
        use_masking: Whether to ask the env for them. If not, every action is legal.
    """

    def __init__(self, env: VecEnv, mask_format: MaskFormat | None, use_masking: bool) -> None:
        self._env, self._format = env, mask_format if use_masking else None
        self._history: list[list[np.ndarray]] = []
        self.masks: Any = mask_format and np.ones((env.num_envs, mask_format.width), dtype=bool)
        if use_masking:
            require_masks(env)

    def step(self, memory: Sequence[np.ndarray], starts: np.ndarray) -> list[np.ndarray]:
        """The context in which to act now."""
        if self._format:
            self.masks = masks_of(self._env, self._format)
        context = critic_context(memory, starts)
        self._history.append(context if self.masks is None else [*context, self.masks])
        return self._history[-1]

    def for_buffer(self, buffer: RolloutBuffer) -> dict[str, Any]:
        """The latest step's context, as the `add` of sb3-contrib's buffers takes it."""
        arguments: dict[str, Any] = {}
        if hasattr(buffer, "mask_dims"):
            arguments["action_masks"] = self.masks
        if hasattr(buffer, "hidden_state_shape"):
            arguments["lstm_states"] = as_states(self._history[-1][: len(MEMORY)], buffer.device)
        return arguments

    def finish(self, buffer: RolloutBuffer) -> None:
        """Leave every step's context in the buffer, under sb3-contrib's names and in its layout."""
        columns, self._history = list(zip(*self._history, strict=True)), []
        if self.masks is not None:
            vars(buffer)["action_masks"] = np.array(columns.pop())
        for name, column in zip(MEMORY, columns, strict=False):
            vars(buffer)[name] = np.array(column).swapaxes(1, 2)


def critic_context(memory: Sequence[np.ndarray], starts: np.ndarray) -> list[np.ndarray]:
    """What a critic takes besides observations, which is nothing unless it has memory."""
    return [*memory, starts.astype(bool)] if memory else []
