"""Writes steps into the buffer, and refuses numbers that are not finite."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import RolloutBuffer

from pg_plugins.functional.errors import NotFinite, is_finite
from pg_plugins.sb3.envs.batched import map_arrays

Step = tuple[Any, np.ndarray, np.ndarray, np.ndarray]  # observation, actions, rewards, starts


def write_step(
    buffer: RolloutBuffer,
    observation: Any,
    actions: np.ndarray,
    rewards: np.ndarray,
    starts: np.ndarray,
    evaluation: Sequence[Any],
) -> None:
    """A quicker `buffer.add`. `evaluation` is the values and log-probabilities, if known yet."""
    at, stored = buffer.pos, buffer.observations
    if type(observation) is np.ndarray and observation.ndim > 1:
        stored[at] = observation
    else:
        write_observation(buffer, observation)
    buffer.actions[at] = actions if actions.ndim == 2 else actions.reshape(len(rewards), -1)
    buffer.rewards[at], buffer.episode_starts[at] = rewards, starts
    if evaluation:
        values, log_probs = evaluation
        if type(values) is not np.ndarray:
            values, log_probs = values.numpy(force=True), log_probs.numpy(force=True)
        buffer.values[at], buffer.log_probs[at] = values.ravel(), log_probs
    buffer.pos, buffer.full = at + 1, at + 1 == buffer.buffer_size


def write_steps(buffer: RolloutBuffer, steps: list[Step]) -> None:
    """Move a whole rollout's steps into the buffer."""
    observations, *others = zip(*steps, strict=True)
    steps.clear()

    def write(rows: np.ndarray, *arrays: np.ndarray) -> None:
        rows[...] = np.concatenate(arrays).reshape(rows.shape)

    map_arrays(write, buffer.observations, *observations)
    stored = buffer.actions, buffer.rewards, buffer.episode_starts
    for rows, arrays in zip(stored, others, strict=True):
        write(rows, *arrays)
    buffer.full = True


def write_observation(buffer: RolloutBuffer, observation: Any) -> None:
    stored: Any = buffer.observations
    if isinstance(stored, dict):
        for key, rows in stored.items():
            rows[buffer.pos] = observation[key].reshape(rows.shape[1:])
    else:
        stored[buffer.pos] = observation.reshape(stored.shape[1:])


def finite_copy(observation: Any, actions: Any, timestep: int, name: str = "observation") -> Any:
    """A copy, since an env may write the next observation over this one, which `actions` led to."""
    if isinstance(observation, dict):
        parts = observation.items()
        return {key: finite_copy(x, actions, timestep, f"{name} {key!r}") for key, x in parts}
    if is_finite(observation):
        return observation.copy()
    if actions is not None and not is_finite(actions):
        name, observation = "action that the policy chose", actions
    raise not_finite(name, np.argwhere(~np.isfinite(observation))[0, 0].item(), timestep)


def require_finite(buffer: RolloutBuffer, first_timestep: int) -> None:
    numbers = {"value": buffer.values, "reward": buffer.rewards, "log_prob": buffer.log_probs}
    for name, array in numbers.items():
        if not is_finite(array):
            step, env = np.argwhere(~np.isfinite(array))[0].tolist()
            raise not_finite(name, env, first_timestep + (step + 1) * buffer.n_envs)


def not_finite(quantity: str, env: int, timestep: int) -> NotFinite:
    return NotFinite(
        f"The {quantity} is NaN or infinite in env {env} at step {timestep}. "
        "The weights are those of the last update."
    )
