"""Envs with a cheap step, and the ways of running several copies of one."""

from functools import partial
from typing import Any, Literal

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv, VecMonitor

# The last two are Gymnasium's vectorisation modes.
Vector = Literal["dummy", "subproc", "sync", "vector_entry_point"]


class Noise(gym.Env):
    """Cycles through a few random observations, in episodes of 200 steps."""

    def __init__(self, space: spaces.Box, actions: int = 6) -> None:
        self.observation_space, self.action_space = space, spaces.Discrete(actions)
        space.seed(0)
        self._observations, self._time = [space.sample() for _ in range(16)], 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self._time = 0
        return self._observations[0], {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        reward = float(action == self._time % 4)
        self._time += 1
        return self._observations[self._time % 16], reward, self._time >= 200, False, {}


class Masked(Noise):
    """About half of the 16 actions are legal at each step, and the rewarded one always is."""

    def __init__(self) -> None:
        super().__init__(spaces.Box(-1, 1, (16,)), actions=16)
        self._masks = np.random.default_rng(0).random((16, 16)) < 0.5
        self._masks[np.arange(16), np.arange(16) % 4] = True

    def action_masks(self) -> np.ndarray:
        return self._masks[self._time % 16]


def flat(size: int) -> gym.Env:
    return Noise(spaces.Box(-1, 1, (size,)))


def pixels() -> gym.Env:
    return Noise(spaces.Box(0, 255, (84, 84, 4), np.uint8))


def dict_cartpole() -> gym.Env:
    half = spaces.Box(-np.inf, np.inf, (2,))
    space = spaces.Dict(cart=half, pole=half)
    env = gym.make("CartPole-v1")
    return TransformObservation(env, lambda x: {"cart": x[:2], "pole": x[2:]}, space)


def cartpole_without_velocities() -> gym.Env:
    env, seen = gym.make("CartPole-v1"), np.array([1, 0, 1, 0], np.float32)
    return TransformObservation(env, partial(np.multiply, seen), env.observation_space)


class ThinVecEnv(VecEnv):
    """The least that SB3 needs to train on a Gymnasium vector env. It is good for timing only:
    the step that resets an env counts as a transition, and a truncation as a termination."""

    def __init__(self, env: gym.vector.VectorEnv) -> None:
        self._env = env
        super().__init__(env.num_envs, env.single_observation_space, env.single_action_space)

    def reset(self) -> Any:
        return self._env.reset(seed=self._seeds[0])[0]

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> Any:
        observations, rewards, terminated, truncated, _ = self._env.step(self._actions)
        return observations, rewards, terminated | truncated, [{} for _ in rewards]

    def close(self) -> None:
        self._env.close()

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        return [getattr(self._env, attr_name)] * self.num_envs

    def env_is_wrapped(self, wrapper_class: Any, indices: Any = None) -> list[bool]:
        return [False] * self.num_envs

    def _unsupported(self, *arguments: Any, **options: Any) -> Any:
        raise NotImplementedError("The copies of a natively vectorised env are not objects.")

    set_attr = env_method = _unsupported


def copies(env: Any, count: int, vector: Vector, for_peer: bool) -> Any:
    """No peer accepts a Gymnasium vector env, so a peer gets the closest `VecEnv`."""
    if vector == "vector_entry_point":
        native = gym.make_vec(env, count, vector)
        return VecMonitor(ThinVecEnv(native)) if for_peer else native
    if vector == "sync" and not for_peer:
        return gym.make_vec(env, count, vector)
    return make_vec_env(env, count, 0, vec_env_cls=SubprocVecEnv if vector == "subproc" else None)
