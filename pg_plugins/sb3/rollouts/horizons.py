"""When a rollout ends, and which of its steps count."""

from contextlib import suppress

import numpy as np
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.vec_env import VecEnv


class FixedSteps:
    """A number of steps of every env. Those that an env spends on a reset do not count."""

    varies = False  # whether rollouts differ in length

    def __init__(self, env: VecEnv, n_steps: int) -> None:
        self._env, self._n_steps = env.unwrapped, n_steps
        self._resets = getattr(self._env, "reset_steps", None) is not None
        self.masks = self._resets  # whether some steps may not count

    def wants(self, n_steps: int) -> bool:
        """Whether to go on after `n_steps`."""
        return n_steps < self._n_steps

    def transitions(self) -> np.ndarray:
        """The envs for which the latest step was a real one."""
        if self._resets:
            return ~self._env.reset_steps  # type: ignore[attr-defined]
        return np.ones(self._env.num_envs, dtype=bool)

    def counted(self, transitions: np.ndarray, dones: np.ndarray) -> np.ndarray:
        """Those of the latest transitions that belong to the rollout."""
        return transitions

    def finish(self, buffer: RolloutBuffer) -> None:
        """Fit the buffer to the steps taken."""


class WholeEpisodes(FixedSteps):
    """A number of episodes, shared out among the envs beforehand so that no length is favoured.

    An env that has played its share idles on: a VecEnv cannot step some envs alone.
    """

    varies = True

    def __init__(self, env: VecEnv, buffer: RolloutBuffer, n_episodes: int, limit: int) -> None:
        super().__init__(env, limit)
        self.masks, self._buffer = True, buffer
        share, spare = divmod(n_episodes, env.num_envs)
        self._left = share + (np.arange(env.num_envs) < spare)
        self._playing = self._left > 0
        self._started = np.zeros(env.num_envs, dtype=np.int64)  # when each episode began
        self._deadline, self._steps, self._unfinished = limit, 0, True

    def wants(self, n_steps: int) -> bool:
        self._steps = n_steps
        if not self._unfinished:
            return False
        if n_steps >= self._deadline:
            raise ValueError(
                f"An episode has not ended after max_episode_steps={self._n_steps:,} steps, and "
                "whole episodes are needed. Give the env a time limit, or raise max_episode_steps."
            )
        if n_steps == self._buffer.buffer_size:
            _resize(self._buffer, 2 * n_steps)
        return True

    def counted(self, transitions: np.ndarray, dones: np.ndarray) -> np.ndarray:
        counted = transitions & self._playing
        if True in dones.tolist():
            self._left -= dones & counted
            self._playing = self._left > 0
            self._started[dones] = self._steps + 1 + self._resets
            self._unfinished = bool(self._playing.any())
            if self._unfinished:
                self._deadline = int(self._started[self._playing].min()) + self._n_steps
        return counted

    def finish(self, buffer: RolloutBuffer) -> None:
        _resize(buffer, buffer.pos)


def _resize(buffer: RolloutBuffer, size: int) -> None:
    steps = (buffer.buffer_size, buffer.n_envs)
    for owner in (x for x in (vars(buffer), buffer.observations) if isinstance(x, dict)):
        for name in owner:
            if isinstance(owner[name], np.ndarray) and owner[name].shape[:2] == steps:
                owner[name] = owner[name][:size] if size <= steps[0] else _moved(owner, name, size)
    buffer.buffer_size, buffer.full = size, buffer.pos == size


def _moved(owner: dict[str, np.ndarray], name: str, size: int) -> np.ndarray:
    """A longer copy. The old array is freed from its end meanwhile, so no step is held twice."""
    end, *shape = owner[name].shape
    longer = np.zeros((size, *shape), owner[name].dtype)  # takes no memory until it is written
    for start in reversed(range(0, end, end // 8 + 1)):
        longer[start:end], end = owner[name][start:end], start
        with suppress(ValueError):  # Other code holds the array, which then stays whole.
            owner[name].resize((end, *shape))
    return longer
