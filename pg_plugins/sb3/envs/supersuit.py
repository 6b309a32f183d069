"""PettingZoo envs that SuperSuit has made into vector envs, with one env for each agent."""

from typing import Any

from gymnasium.vector import VectorEnv
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecMonitor

from pg_plugins.sb3.envs.seeds import fitting_seed


def is_from_supersuit(env: Any) -> bool:
    """Such an env is a `VectorEnv` in name only: its spaces and infos are those of a `VecEnv`."""
    return isinstance(env, VectorEnv) and type(env).__module__.startswith("supersuit.")


def from_supersuit(env: VectorEnv) -> VecEnv:
    """The env as a VecEnv, with episode statistics."""
    from supersuit.vector.sb3_vector_wrapper import SB3VecEnvWrapper

    return VecMonitor(SB3VecEnvWrapper(_Seedable(env)))


def make_seedable(env: Any) -> None:
    """SuperSuit's VecEnv passes `seed` on to an env that has no such method. This gives it one."""
    while isinstance(env, VecEnvWrapper):
        if is_from_supersuit(env.venv):
            env.venv = _Seedable(env.venv)  # type: ignore[assignment]
        env = env.venv


class _Seedable:
    """As in a VecEnv, a seed waits for the next reset."""

    _seeds: list[Any]

    def __init__(self, env: Any) -> None:
        self._env = env
        self._reset_seeds()

    @property
    def unwrapped(self) -> _Seedable:
        return self

    def seed(self, seed: int | None = None) -> list[Any]:
        self._reset_seeds()
        if seed is not None:
            self._seeds = [fitting_seed(seed, self.num_envs) + n for n in range(self.num_envs)]
        return self._seeds

    def reset(self) -> Any:
        seed = self._seeds[0]
        self._reset_seeds()
        return self._env.reset(seed=seed)

    def get_attr(self, name: str) -> Any:
        """SuperSuit's VecEnv expects one render mode, and a list of anything else."""
        value = getattr(self._env, name)
        return value if name == "render_mode" else [value] * self.num_envs

    def _reset_seeds(self) -> None:
        self._seeds = [None] * self.num_envs

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_env"), name)
