"""The part of an algorithm that accepts any supported env, and speaks to it in its own spaces."""

from collections.abc import Callable
from typing import Any, TypeGuard

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from stable_baselines3.common.base_class import BaseAlgorithm, maybe_make_env
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.utils import check_for_correct_spaces
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv
from torchrl.envs import EnvBase

from pg_plugins.sb3.envs.codec import SpaceCodec, sb3_takes_actions, sb3_takes_observations
from pg_plugins.sb3.envs.final_observation import protect_workers
from pg_plugins.sb3.envs.gymnasium_vector import from_vector_env
from pg_plugins.sb3.envs.plain import PlainVecEnv
from pg_plugins.sb3.envs.quick_step import quicken_step
from pg_plugins.sb3.envs.structure import is_nested
from pg_plugins.sb3.envs.torchrl_env import TorchRLVecEnv


def is_single(env: Any) -> TypeGuard[gym.Env]:
    """Whether this is one Gymnasium env. EnvPool's batches are of that class too."""
    return isinstance(env, gym.Env) and not isinstance(env, VectorEnv | VecEnv)


def as_vec_env(env: gym.Env | VectorEnv | EnvBase | VecEnv) -> VecEnv:
    """Return any supported env as a VecEnv in its own spaces, with episode statistics."""
    if isinstance(env, VecEnv):
        return env
    if isinstance(env, VectorEnv):
        return from_vector_env(env)
    if isinstance(env, EnvBase):
        return TorchRLVecEnv(env)
    return side_by_side([env if is_wrapped(env, Monitor) else Monitor(env)])


def side_by_side(envs: list[gym.Env]) -> VecEnv:
    """Return one VecEnv that steps the envs in this process."""

    def maker(env: gym.Env) -> Callable[[], gym.Env]:
        return lambda: env

    makers = list(map(maker, envs))
    if is_nested(envs[0].observation_space):  # which a DummyVecEnv refuses
        return from_vector_env(SyncVectorEnv(makers, autoreset_mode=AutoresetMode.DISABLED))
    return DummyVecEnv(makers)


class EnvAdapting(BaseAlgorithm):
    """Takes Gymnasium vector envs, TorchRL envs, and the spaces that SB3 refuses or gets wrong.

    ``env``, ``get_env()`` and ``predict`` speak the env's own spaces. ``observation_space``,
    ``action_space``, the policy, the buffer and ``_last_obs`` are in plain ones. The two meet in
    ``_plain_env``, through which a collector steps the env.
    """

    # The env's own observation and action spaces, where they are not the plain ones.
    _env_spaces: tuple[spaces.Space, spaces.Space] | None = None
    _codec: SpaceCodec | None = None
    _plain_view: PlainVecEnv | None = None

    def __init__(self, policy: Any, env: Any, *args: Any, **kwargs: Any) -> None:
        env = maybe_make_env(env, kwargs.get("verbose", 0))
        is_tuple = isinstance(env, gym.Env | VectorEnv | VecEnv) and isinstance(
            env.observation_space, spaces.Tuple
        )
        # A Tuple becomes a Dict, whose parts MultiInputPolicy flattens and joins for its MLP.
        for name, kind in self.policy_aliases.items():
            if is_tuple and name.startswith("Mlp") and policy in (name, kind):
                policy = name.replace("Mlp", "MultiInput")
        super().__init__(policy, env, *args, **kwargs)

    @staticmethod
    def _wrap_env(env: Any, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        """Return ``env`` in plain spaces, which SB3 then checks and builds the policy for."""
        if isinstance(env, VectorEnv | EnvBase):
            env = as_vec_env(env)
        if isinstance(env, gym.Env | VecEnv) and not (
            sb3_takes_observations(env.observation_space) and sb3_takes_actions(env.action_space)
        ):
            env = PlainVecEnv(as_vec_env(env))
        if not isinstance(env, PlainVecEnv):
            env = BaseAlgorithm._wrap_env(env, verbose, monitor_wrapper)
        protect_workers(env)
        return env

    def _setup_model(self) -> None:
        # A new model shares its spaces with the view; `load` has put the file's in their place.
        if isinstance(self.env, PlainVecEnv) and self.action_space is self.env.action_space:
            self._env_spaces = (self.env.venv.observation_space, self.env.venv.action_space)
        if self._env_spaces is not None:
            self._codec = SpaceCodec(*self._env_spaces)
            self._check_squashing(self._env_spaces[1])
        if self.env is not None:
            self.env = self._own_env(self.env)
        self._choose_step(self.env)
        super()._setup_model()  # type: ignore[safe-super]

    def set_env(self, env: Any, force_reset: bool = True) -> None:
        wrapped = self._wrap_env(env, self.verbose)
        own = self._own_env(wrapped)
        super().set_env(wrapped, force_reset)
        self.env = own
        self._choose_step(own)

    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        *,
        action_masks: Any = None,
    ) -> tuple[Any, tuple[np.ndarray, ...] | None]:
        """Return the env's own action for one of its observations, or for a batch of them.

        A recurrent policy also returns the `state` to pass to the next call. A model with
        `use_masking` takes no action that `action_masks` forbids.
        """
        if (codec := self._codec) is not None:
            observation = codec.encode(observation, vars(self.policy).get("actor_keys"))
        action, state = super().predict(  # type: ignore[call-arg]
            observation, state, episode_start, deterministic, action_masks=action_masks
        )
        return action if codec is None else codec.decode(action), state

    def collect_rollouts(self, env: VecEnv, *args: Any, **kwargs: Any) -> bool:
        self._choose_step(env)
        return super().collect_rollouts(self._plain_env(env), *args, **kwargs)  # type: ignore[misc]

    def _choose_step(self, env: VecEnv | None) -> None:
        """Called at each use, since `trace` may change and another model may share the env."""
        if env is not None:
            quicken_step(env, getattr(self, "trace", False))

    def _plain_env(self, env: VecEnv) -> VecEnv:
        """Return ``env`` in the policy's spaces: itself, unless it needs translating."""
        if self._codec is None or isinstance(env, PlainVecEnv):
            return env
        if self._plain_view is None or self._plain_view.venv is not env:
            self._plain_view = PlainVecEnv(env)
        return self._plain_view

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        self._choose_step(self.env)  # A subclass may have a `collect_rollouts` of its own.
        resets = reset_num_timesteps or self._last_obs is None
        result = super()._setup_learn(
            total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
        )
        if resets and self._codec is not None:
            self._last_obs = self._codec.encode(self._last_obs)
        return result

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_codec", "_plain_view"]

    def _own_features(self) -> list[str]:
        """Name what would make stock SB3 predict something else from this model."""
        features: list[str] = getattr(super(), "_own_features", list)()
        if self._env_spaces is not None:
            observations, actions = self._env_spaces
            if not sb3_takes_observations(observations):
                features = [*features, "translated observations"]
            if not sb3_takes_actions(actions) and not isinstance(actions, spaces.Box):
                features = [*features, "translated actions"]
        return features

    def _own_env(self, env: VecEnv) -> VecEnv:
        """Return the env under a plain view, having checked that its spaces are this model's."""
        own = env.venv if isinstance(env, PlainVecEnv) else env
        if own is not env or self._env_spaces is not None:
            expected = self._env_spaces or (self.observation_space, self.action_space)
            check_for_correct_spaces(own, *expected)
        return own

    def _check_squashing(self, actions: spaces.Space) -> None:
        unbounded = isinstance(actions, spaces.Box) and not actions.is_bounded()
        if unbounded and self.policy_kwargs.get("squash_output"):
            raise ValueError(f"squash_output needs bounded actions, but the env has {actions}")
