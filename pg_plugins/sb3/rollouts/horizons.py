"""When a rollout ends, and which of its steps count."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import count, takewhile
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.vec_env import VecEnv


class FixedSteps:
    """A number of steps of every env. Those that an env spends on a reset do not count."""

    varies = False  # whether rollouts differ in length

    def __init__(self, env: VecEnv, n_steps: int) -> None:
        self._env, self.n_steps = env.unwrapped, n_steps
        self._resets = getattr(self._env, "reset_steps", None) is not None
        self.counts_all = not self._resets
        self._masks: list[np.ndarray] = []  # for each step, the envs in which it counts
        self._moved = np.ones(env.num_envs, dtype=bool)  # the envs whose latest step was no reset

    def __iter__(self) -> Iterator[int]:
        """The number of each step, for as long as the rollout goes on."""
        return iter(range(self.n_steps))

    def count(self, dones: np.ndarray, infos: Sequence[Any] = ()) -> tuple[int, Sequence[Any]]:
        """Note a step. Returns how many envs moved, and its infos, empty where it is masked."""
        if self.counts_all:
            return len(dones), infos
        if self._resets:
            self._moved = ~self._env.reset_steps  # type: ignore[attr-defined]
        self._masks.append(mask := self._counted(dones))
        infos = [info if counts else {} for info, counts in zip(infos, mask, strict=False)]
        return int(np.count_nonzero(self._moved)), infos

    def starts(self, dones: np.ndarray) -> np.ndarray:
        """The envs whose next step continues no episode."""
        return dones | ~self._moved if self._resets else dones.copy()

    def finish(self, buffer: RolloutBuffer) -> np.ndarray | None:
        """Returns which steps count, unless all do. The others are left with no reward."""
        if self.counts_all:
            return None
        mask = np.stack(self._masks)
        buffer.rewards[~mask] = 0
        return mask

    def _counted(self, dones: np.ndarray) -> np.ndarray:
        """The envs whose latest step belongs to the rollout."""
        return self._moved


class WholeEpisodes(FixedSteps):
    """A number of episodes, shared out among the envs beforehand so that no length is favoured.

    An env that has played its share idles on: a VecEnv cannot step some envs alone.
    """

    varies = True

    def __init__(self, env: VecEnv, buffer: RolloutBuffer, n_episodes: int, limit: int) -> None:
        super().__init__(env, limit)
        self.counts_all, self._buffer = False, buffer
        share, spare = divmod(n_episodes, env.num_envs)
        self._left = share + (np.arange(env.num_envs) < spare)
        self._playing = self._left > 0
        self._started = np.zeros(env.num_envs, dtype=np.int64)  # when each episode began
        self._deadline, self._steps, self._unfinished = limit, 0, True

    def __iter__(self) -> Iterator[int]:
        return takewhile(self.wants, count())

    def wants(self, n_steps: int) -> bool:
        """Whether to go on after `n_steps`."""
        self._steps = n_steps
        if not self._unfinished:
            return False
        if n_steps >= self._deadline:
            raise ValueError(
                f"An episode has not ended after max_episode_steps={self.n_steps:,} steps, and "
                "whole episodes are needed. Give the env a time limit, or raise max_episode_steps."
            )
        if n_steps == self._buffer.buffer_size:
            _resize(self._buffer, 2 * n_steps)
        return True

    def _counted(self, dones: np.ndarray) -> np.ndarray:
        counted = self._moved & self._playing
        if True in dones.tolist():
            self._left -= dones & counted
            self._playing = self._left > 0
            self._started[dones] = self._steps + 1 + self._resets
            self._unfinished = bool(self._playing.any())
            if self._unfinished:
                self._deadline = int(self._started[self._playing].min()) + self.n_steps
        return counted

    def finish(self, buffer: RolloutBuffer) -> np.ndarray | None:
        _resize(buffer, buffer.pos)
        return super().finish(buffer)


def _resize(buffer: RolloutBuffer, size: int) -> None:
    steps = (buffer.buffer_size, buffer.n_envs)
    for owner in (x for x in (vars(buffer), buffer.observations) if isinstance(x, dict)):
        for name in owner:
            if isinstance(owner[name], np.ndarray) and owner[name].shape[:2] == steps:
                owner[name] = owner[name][:size] if size <= steps[0] else _longer(owner, name, size)
    buffer.buffer_size, buffer.full = size, buffer.pos == size


def _longer(owner: dict[str, np.ndarray], name: str, size: int) -> np.ndarray:
    """A longer copy. The old array is freed from its end meanwhile, so no step is held twice."""
    end, *shape = owner[name].shape
    longer = np.zeros((size, *shape), owner[name].dtype)  # takes no memory until it is written
    for start in reversed(range(0, end, end // 8 + 1)):
        longer[start:end], end = owner[name][start:end], start
        with suppress(ValueError):  # Other code holds the array, which then stays whole.
            owner[name].resize((end, *shape))
    return longer
