"""Tells whether an env is all library code, so that moving it to a worker changes no result."""

from functools import partial
from types import FunctionType, MethodType
from typing import Any

import gymnasium as gym
import numpy as np

# None of this code draws from a global generator or shares anything between envs.
_STOCK = (
    *("ale_py.", "gymnasium.", "pg_plugins._final_copies."),
    *("stable_baselines3.common.atari_wrappers.", "stable_baselines3.common.monitor."),
)
# JAX does not survive a fork, and windows and recordings belong to the calling process.
_TIED_TO_THE_PROCESS = ("gymnasium.envs.functional_jax_env.", "gymnasium.wrappers.rendering.")
_PYTHON = {"abc", "builtins", "typing"}


def is_stock_env(env: gym.Env) -> bool:
    """Whether `env` is only Gymnasium's and ALE's code, and SB3's Monitor and Atari wrappers.

    A subclass, a patch, a function given to a wrapper or an entry point of one's own makes it not.
    """
    layers: list[Any] = [env]
    while isinstance(layers[-1], gym.Wrapper):
        layers.append(layers[-1].env)
    base = layers[-1]
    # An env that renders may use OpenGL, which does not survive a fork.
    if not all(map(_is_stock_layer, layers)) or base.render_mode:
        return False
    if not isinstance(vars(base).get("_np_random"), np.random.Generator | None):
        return False
    entry_point = base.spec.entry_point if base.spec else type(base)
    if isinstance(entry_point, str):
        return _is_stock_module(entry_point.partition(":")[0])
    return _is_stock_code(entry_point)


def _is_stock_layer(layer: Any) -> bool:
    classes = [kind for kind in type(layer).__mro__ if kind.__module__ not in _PYTHON]
    if not all(map(_is_stock_code, classes)):
        return False
    members = [member for owner in (layer, *classes) for member in vars(owner).values()]
    return all(map(_is_stock_code, members))


def _is_stock_code(value: Any) -> bool:
    """Whether the value is stock code, or no code at all."""
    match value:
        case MethodType() | staticmethod() | classmethod():
            return _is_stock_code(value.__func__)
        case property():
            return _is_stock_code(value.fget) and _is_stock_code(value.fset)
        case partial():
            return all(map(_is_stock_code, (value.func, *value.args, *value.keywords.values())))
        case FunctionType():  # Its `__module__` may be borrowed from a function that it wraps.
            return _is_stock_module(value.__globals__.get("__name__", ""))
        case type():  # A NumPy type serves as a dtype.
            return issubclass(value, np.generic) or _is_stock_module(value.__module__)
    if not callable(value):
        return True
    return hasattr(value, "cache_info") and _is_stock_code(value.__wrapped__)  # an `lru_cache`


def _is_stock_module(name: str) -> bool:
    return f"{name}.".startswith(_STOCK) and not f"{name}.".startswith(_TIED_TO_THE_PROCESS)
