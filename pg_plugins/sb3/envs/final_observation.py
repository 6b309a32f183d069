"""Keeps an episode's final observation from being overwritten by the reset that follows it.

The protocol of a worker process can call a method of its env, but cannot pass the env to a
function. So a worker is first sent `add_method` and calls it, and is then asked for that method.
"""

from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv

from pg_plugins._final_copies import METHOD, add_method, copy_final_observations

_SETUP = "_add_copying_method"


def protect_workers(venv: VecEnv) -> None:
    """Make the SubprocVecEnv under ``venv``, if there is one, report true terminal observations."""
    base = venv.unwrapped
    if type(base) is SubprocVecEnv and not (base.closed or base.waiting):
        base.set_attr(_SETUP, add_method)
        base.env_method(_SETUP)
        base.env_method(METHOD)


def protect_same_step_resets(env: VectorEnv) -> None:
    """Make the Sync or Async env under ``env``, if there is one, report a true ``final_obs``."""
    base = env.unwrapped
    if isinstance(base, SyncVectorEnv):
        for single in base.envs:
            copy_final_observations(single)
    elif isinstance(base, AsyncVectorEnv):
        base.set_attr(_SETUP, add_method)
        base.call(_SETUP)
        base.call(METHOD)
