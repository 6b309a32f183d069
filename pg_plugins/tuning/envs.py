"""The envs of a study, from a Gymnasium id or from the user's factory."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

import gymnasium as gym
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from pg_plugins.runs.envs import make_env, vectorized
from pg_plugins.runs.evaluation import with_time_limit
from pg_plugins.runs.settings import Settings
from pg_plugins.sb3.envs import as_vec_env, is_single

_MAX_EVALUATION_ENVS = 16


class Envs:
    """Makes a study's envs. It carries the env's spec to workers, where it may be unregistered."""

    def __init__(self, settings: Settings, factory: Callable[..., Any] | None) -> None:
        self._settings, self._factory = settings, factory
        self._spec = gym.registry.get(settings.env)

    def for_training(self, n_envs: int) -> Any:
        return self._opened(n_envs, lambda env: env)

    def for_evaluation(self, episodes: int) -> Any:
        """Envs that each play an equal share of the episodes, and then idle until seeded again."""
        count = max(n for n in range(1, _MAX_EVALUATION_ENVS + 1) if episodes % n == 0)
        share = episodes // count
        return self._opened(count, lambda env: _IdleWhenDone(with_time_limit(env), share))

    def description(self) -> str:
        """Text that identifies the env, and is the same on every machine."""
        if self._factory is None:
            return self._settings.env
        with closing(self._make()) as env:
            if is_single(env):
                kwargs = getattr(env.spec, "kwargs", None) or {}
                plain = {k: v for k, v in kwargs.items() if isinstance(v, int | float | str)}
                return f"{_text(env)} {plain or ''}".strip()
            envs = as_vec_env(env)
            return f"{type(env).__name__} of {envs.num_envs} x {envs.observation_space}"

    def _make(self) -> Any:
        if self._factory is not None:
            return self._factory(**self._settings.env_kwargs)
        if self._spec is not None:
            gym.registry[self._spec.id] = self._spec
        return make_env(self._settings)

    @contextmanager
    def _opened(self, count: int, wrap: Callable[[gym.Env], gym.Env]) -> Iterator[VecEnv]:
        first = self._make()
        if is_single(first):
            normalizes = first.has_wrapper_attr("update_running_mean")
            envs = vectorized([wrap(first), *(wrap(self._make()) for _ in range(count - 1))])
        else:
            envs = as_vec_env(first)
            normalizes = unwrap_vec_normalize(envs) is not None
        with closing(envs):
            if normalizes:
                raise ValueError(
                    "the env keeps running statistics, which the model would be saved without. "
                    "Leave that wrapper out, and set normalize_observations or normalize_rewards"
                )
            yield envs


def _text(env: gym.Env) -> str:
    try:
        return str(env)
    except AttributeError:  # Gymnasium takes it that every `spec` has an `id`.
        inner = _text(env.env) if isinstance(env, gym.Wrapper) else ""
        return f"<{type(env).__name__}{inner}>"


class _IdleWhenDone(gym.Wrapper):
    """Skips the steps after its episodes, which a VecEnv takes until the slowest env is done."""

    def __init__(self, env: gym.Env, episodes: int) -> None:
        super().__init__(env)
        self._episodes = self._left = episodes

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        if seed is not None:
            self._left = self._episodes
        self._first, info = self.env.reset(seed=seed, options=options)
        return self._first, info

    def step(self, action: Any) -> Any:
        if not self._left:
            return self._first, 0.0, False, False, {}
        _, _, terminated, truncated, _ = result = self.env.step(action)
        self._left -= bool(terminated or truncated)
        return result
