"""Environments as people write them, made fit for Stable-Baselines3's policies and buffers."""

import pg_plugins._torchrl  # noqa: F401
from pg_plugins.sb3.envs.adapting import as_vec_env, is_single

__all__ = ["as_vec_env", "is_single"]
