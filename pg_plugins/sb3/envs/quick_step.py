"""A DummyVecEnv's step, without the deep copies that take longer than stepping a small env."""

import copy
from collections import OrderedDict
from copy import deepcopy
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, dummy_vec_env, util
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from pg_plugins._final_copies import copy_final_observations

IMMUTABLE = frozenset(
    {bool, int, float, str, type(None), np.bool_, np.int64, np.float32, np.float64}
)


def _original(owner: Any, name: str, home: ModuleType = dummy_vec_env) -> Any:
    """The function as `home` wrote it, or None if a patch has taken its place already.

    `functools.wraps` gives a patch the name of a function, but not its code or its globals.
    """
    function = getattr(owner, name)
    is_from_home = type(function) is FunctionType and function.__globals__ is vars(home)
    return function if is_from_home and function.__code__.co_name == name else None


# The quick step stands in for all of these.
_STEP_WAIT = _original(DummyVecEnv, "step_wait")
_SAVE_OBS = _original(DummyVecEnv, "_save_obs")
_OBS_FROM_BUF = _original(DummyVecEnv, "_obs_from_buf")
_DICT_TO_OBS = _original(dummy_vec_env, "dict_to_obs", util)
_DEEPCOPY = _original(dummy_vec_env, "deepcopy", copy)


def quicken_step(venv: VecEnv, quick: bool = True) -> None:
    """Give the DummyVecEnv under `venv`, if there is one, the quick step or else its own.

    With either step, a reset cannot write over the final observation of an episode.
    """
    base = venv.unwrapped
    if not isinstance(base, DummyVecEnv):
        return
    state = vars(base)
    if not quick:
        for name in ("step_wait", "__reduce_ex__"):
            if _is_ours(state.get(name)):
                del state[name]
    elif "step_wait" not in state and type(base).step_wait is _STEP_WAIT:
        _install(base)
    if not _is_ours(state.get("step_wait")):
        _protect_each(base)


def _protect_each(venv: DummyVecEnv) -> None:
    for env in venv.envs:
        copy_final_observations(env)


def _reduce(venv: Any, protocol: Any) -> tuple[Any, ...]:
    """Give a copy of the env its own quick step, which would otherwise step the original."""
    make, arguments, *rest = venv.__class__.__reduce_ex__(venv, protocol)
    if rest and isinstance(rest[0], dict):
        rest[0] = {name: x for name, x in rest[0].items() if not _is_ours(x)}
    return _rebuild, (make, arguments), *rest


def _is_ours(value: Any) -> bool:
    return type(value) is MethodType and value.__func__ in (_step_wait, _reduce)


def _rebuild(make: Any, arguments: Any) -> VecEnv:
    _install(venv := make(*arguments))
    return venv


def _install(venv: DummyVecEnv) -> None:
    state = vars(venv)
    state.update(step_wait=MethodType(_step_wait, venv), __reduce_ex__=MethodType(_reduce, venv))


def _step_wait(venv: Any) -> VecEnvStepReturn:
    kind, state, imported = type(venv), venv.__dict__, dummy_vec_env.__dict__
    # A patch may come at any time, on the class, on this very object or in SB3's module.
    if (
        kind.step_wait is not _STEP_WAIT
        or kind._save_obs is not _SAVE_OBS
        or kind._obs_from_buf is not _OBS_FROM_BUF
        or imported["dict_to_obs"] is not _DICT_TO_OBS
        or imported["deepcopy"] is not _DEEPCOPY
        or "_save_obs" in state
        or "_obs_from_buf" in state
        or getattr(venv.step_wait, "__func__", None) is not _step_wait
    ):
        _protect_each(venv)
        return kind.step_wait(venv)
    actions, rewards, dones, infos = venv.actions, venv.buf_rews, venv.buf_dones, []
    array = venv.buf_obs.get(None)
    for index, env in enumerate(venv.envs):
        observation, rewards[index], terminated, truncated, info = env.step(actions[index])
        venv.buf_infos[index], dones[index] = info, terminated or truncated
        info["TimeLimit.truncated"] = truncated and not terminated
        if terminated or truncated:
            info["terminal_observation"] = deepcopy(observation)  # The reset may write over it.
            observation, venv.reset_infos[index] = env.reset()
        if array is None:
            venv._save_obs(index, observation)
        else:
            array[index] = observation
        is_flat = type(info) is dict and (
            len(info) == 1 or IMMUTABLE.issuperset(map(type, info.values()))
        )
        infos.append(info.copy() if is_flat else deepcopy(info))
    return (
        _observations(venv) if array is None else array.copy(),
        rewards.copy(),
        dones.copy(),
        infos,
    )


def _observations(venv: DummyVecEnv) -> Any:
    if 0 in venv.keys:  # a Tuple's
        return venv._obs_from_buf()
    return OrderedDict([(key, array.copy()) for key, array in venv.buf_obs.items()])
