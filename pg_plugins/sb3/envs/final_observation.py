"""Keeps an episode's final observation from being overwritten by the reset that follows it."""

from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv

from pg_plugins._final_copies import copy_final_observations, copy_in_worker

_HOOK = "_copy_final_observations"


def protect_workers(venv: VecEnv) -> None:
    """Make the SubprocVecEnv under ``venv``, if there is one, report true terminal observations."""
    base = venv.unwrapped
    if type(base) is SubprocVecEnv and not (base.closed or base.waiting):
        base.set_attr(_HOOK, copy_in_worker)
        base.env_method(_HOOK)


def protect_same_step_resets(env: VectorEnv) -> None:
    """Make the Sync or Async env under ``env``, if there is one, report a true ``final_obs``."""
    base = env.unwrapped
    if isinstance(base, SyncVectorEnv):
        for single in base.envs:
            copy_final_observations(single)
    elif isinstance(base, AsyncVectorEnv):
        base.set_attr(_HOOK, copy_in_worker)
        base.call(_HOOK)
