"""Makes the copies that a DummyVecEnv takes at each step cheaper than stepping a small env."""

from collections import OrderedDict
from copy import deepcopy
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

_IMMUTABLE = {bool, int, float, str, type(None), np.bool_, np.int64, np.float32, np.float64}


class _Observations(OrderedDict[Any, np.ndarray]):
    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        copied = OrderedDict(self)
        for key, array in self.items():
            copied[key] = array.__deepcopy__(memo)
        return copied


class _Infos(list[dict[str, Any]]):
    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return [
            info.copy()
            if type(info) is dict and _IMMUTABLE.issuperset(map(type, info.values()))
            else deepcopy(info, memo)
            for info in self
        ]


def quicken_copies(venv: VecEnv) -> None:
    """Give the DummyVecEnv under `venv`, if any, buffers whose `deepcopy` is quick and the same."""
    base = venv.unwrapped
    if type(base) is DummyVecEnv and type(base.buf_infos) is list:
        base.buf_obs, base.buf_infos = _Observations(base.buf_obs), _Infos(base.buf_infos)
