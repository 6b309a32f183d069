"""A DummyVecEnv's step, without the deep copies that take longer than stepping a small env."""

from collections import OrderedDict
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

_IMMUTABLE = frozenset(
    {bool, int, float, str, type(None), np.bool_, np.int64, np.float32, np.float64}
)
_STOCK_STEP = DummyVecEnv.step_wait


def quicken_step(venv: VecEnv) -> bool:
    """Replace the step of the DummyVecEnv under `venv`, if it has the stock one, and say if so."""
    base = venv.unwrapped
    if type(base).step_wait is _STOCK_STEP and "step_wait" not in vars(base):
        vars(base).update(step_wait=partial(_step_wait, base), __reduce_ex__=partial(_reduce, base))
    return _is_ours(base.step_wait)


def _reduce(venv: Any, protocol: Any) -> tuple[Any, ...]:
    """A copy gets a quick step of its own. A shallow one would otherwise step the original."""
    make, arguments, *rest = venv.__class__.__reduce_ex__(venv, protocol)
    if rest and isinstance(rest[0], dict):
        rest[0] = {name: x for name, x in rest[0].items() if not _is_ours(x)}
    return _rebuild, (make, arguments), *rest


def _is_ours(value: Any) -> bool:
    return type(value) is partial and value.func in (_step_wait, _reduce)


def _rebuild(make: Any, arguments: Any) -> VecEnv:
    quicken_step(venv := make(*arguments))
    return venv


def _step_wait(venv: Any) -> VecEnvStepReturn:
    if (kind := type(venv)).step_wait is not _STOCK_STEP:  # patched since
        return kind.step_wait(venv)
    actions, rewards, dones, infos = venv.actions, venv.buf_rews, venv.buf_dones, []
    array = venv.buf_obs.get(None) if kind is DummyVecEnv else None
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
        is_flat = type(info) is dict and _IMMUTABLE.issuperset(map(type, info.values()))
        infos.append(info.copy() if is_flat else deepcopy(info))
    return (
        _observations(venv) if array is None else array.copy(),
        rewards.copy(),
        dones.copy(),
        infos,
    )


def _observations(venv: DummyVecEnv) -> Any:
    if type(venv) is not DummyVecEnv or 0 in venv.keys:  # a Tuple's
        return venv._obs_from_buf()
    return OrderedDict([(key, array.copy()) for key, array in venv.buf_obs.items()])
