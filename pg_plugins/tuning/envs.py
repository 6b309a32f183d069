"""The envs of a study, from a Gymnasium id or from the user's factory."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any

import gymnasium as gym
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from pg_plugins.runs.envs import EnvMaker
from pg_plugins.runs.episodes import scored
from pg_plugins.runs.settings import Settings
from pg_plugins.sb3.envs import as_vec_env, is_single

_MAX_EVALUATION_ENVS = 16
_RUNNING_STATISTICS = (
    "the env keeps running statistics, which the model would be saved without. "
    "Leave that wrapper out, and set normalize_observations or normalize_rewards"
)


class Envs:
    """Makes a study's envs. `eval_env`, an id or a factory, gets the wrappers but no env_kwargs."""

    def __init__(
        self,
        settings: Settings,
        factory: Callable[..., Any] | None = None,
        eval_env: str | Callable[[], Any] | None = None,
    ) -> None:
        self._training = EnvMaker(settings, factory=factory)
        if isinstance(eval_env, str):
            settings, factory = replace(settings, env=eval_env, env_kwargs={}), None
        elif eval_env is not None:
            settings, factory = replace(settings, env_kwargs={}), eval_env
        self._evaluation = EnvMaker(settings, training=False, factory=factory)
        self._has_eval_env = eval_env is not None

    def for_training(self, n_envs: int) -> Any:
        return _opened(self._training, n_envs, lambda env: env)

    def for_evaluation(self, episodes: int, idle: bool = True) -> Any:
        """Envs that each play an equal share of the episodes, and then `idle` until seeded."""
        count = max(n for n in range(1, _MAX_EVALUATION_ENVS + 1) if episodes % n == 0)
        share = episodes // count
        return _opened(self._evaluation, count, lambda e: _IdleWhenDone(e, share) if idle else e)

    def description(self) -> dict[str, str]:
        """Texts that identify `env` and any `eval_env`, and are the same on every machine."""
        texts = {"env": _description(self._training)}
        if self._has_eval_env:
            texts["eval_env"] = _description(replace(self._evaluation, training=True))
        return texts

    def reward_threshold(self) -> float | None:
        """The return that solves the evaluation env, if it was registered with one."""
        with closing(self._evaluation.env()) as env:
            spec = getattr(getattr(env, "unwrapped", env), "spec", None)
        threshold = getattr(spec, "reward_threshold", None)
        return None if threshold is None else float(threshold)


def _description(maker: EnvMaker) -> str:
    if maker.factory is None:
        return maker.settings.env
    with closing(maker.factory(**maker.settings.env_kwargs)) as env:
        if is_single(env):
            kwargs = getattr(env.spec, "kwargs", None) or {}
            plain = {k: v for k, v in kwargs.items() if isinstance(v, int | float | str)}
            return f"{_text(env)} {plain or ''}".strip()
        envs = as_vec_env(env)
        return f"{type(env).__name__} of {envs.num_envs} x {envs.observation_space}"


@contextmanager
def _opened(maker: EnvMaker, count: int, wrap: Callable[[gym.Env], gym.Env]) -> Iterator[VecEnv]:
    def outermost(env: gym.Env) -> gym.Env:
        if env.has_wrapper_attr("update_running_mean"):
            raise ValueError(_RUNNING_STATISTICS)
        return wrap(scored(env))

    with closing(maker.envs(count, outermost)) as envs:
        if unwrap_vec_normalize(envs) is not None:
            raise ValueError(_RUNNING_STATISTICS)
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
        self._info: dict[str, Any] = {}

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self._first, info = self.env.reset(seed=seed, options=options)
        # Only a scored episode counts, which the loss of a life is not.
        self._left = self._left - ("episode" in self._info) if seed is None else self._episodes
        self._info = {}
        return self._first, info

    def step(self, action: Any) -> Any:
        if not self._left:
            return self._first, 0.0, False, False, {}
        result = self.env.step(action)
        self._info = result[-1]
        return result
