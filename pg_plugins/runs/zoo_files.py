"""The RL Baselines3 Zoo's hyperparameter files: which entry is meant, and its keys as ours."""

import re
import sys
from pathlib import Path
from typing import Any

from pg_plugins.runs.atari import is_atari
from pg_plugins.runs.python_data import parse_python
from pg_plugins.runs.yaml_data import unquoted

_FALLBACKS = ("atari", "default")
_SWITCHES = {"norm_obs": "normalize_observations", "norm_reward": "normalize_rewards"}
# VecNormalize's defaults, which are also what the model does.
_FIXED = {"clip_obs": 10, "clip_reward": 10, "epsilon": 1e-8, "training": True}


def is_zoo_file(data: dict[str, Any]) -> bool:
    """Whether it holds an entry for each env, in place of one run's settings."""
    return any(
        key in _FALLBACKS
        or re.search(r"-v\d+$", key)
        or (isinstance(entry, dict) and "n_timesteps" in entry)
        for key, entry in data.items()
    )


def zoo_entry(path: Path, entries: dict[str, Any], env: Any) -> tuple[str, Any]:
    """The env, and its own entry or else a fallback. A file for one env needs no `env`."""
    if env is None:
        if len(entries) > 1 or entries.keys() & _FALLBACKS:
            raise ValueError(f"{path} has settings for several envs: pass --env")
        return next(iter(entries.items()))
    env_id = str(env).rpartition(":")[2]
    if env_id in entries:
        return env, entries[env_id]
    key = "atari" if "atari" in entries and is_atari(env_id) else "default"
    versions = [name for name in entries if name.rpartition("-v")[0] == env_id.rpartition("-v")[0]]
    others = "".join(f" (it has one for {name})" for name in versions if name not in _FALLBACKS)
    if key not in entries:
        raise ValueError(f"{path} has no entry for {env_id}{others}, and no {key!r}")
    print(f"Using the entry {key!r} of {path}{others}", file=sys.stderr)
    return env, entries[key]


def translated(data: dict[str, Any]) -> dict[str, Any]:
    """Settings with ours in place of the Zoo's `n_timesteps`, `normalize` and Python text."""
    ours: dict[str, Any] = {}
    for key, value in data.items():
        if key == "normalize":
            new = _normalization(value)
        elif key.endswith("_kwargs") and isinstance(value, str):
            new = {key: parse_python(value, key)}
        else:
            new = {"steps" if key == "n_timesteps" else key: value}
        for name in (new.keys() - {key}) & data.keys():
            raise ValueError(f"{key} and {name} set the same thing: keep one")
        ours |= new
    return ours


def with_monitor_listed(data: dict[str, Any]) -> dict[str, Any]:
    """Settings in which a listed `VecMonitor` hands the Zoo's `monitor_kwargs` to the Monitor.

    An `env_wrapper` would take the place of a preset's, such as Atari's.
    """
    data = dict(data)
    if arguments := data.pop("monitor_kwargs", None):
        others = data.get("vec_env_wrapper") or []
        monitor = {"stable_baselines3.common.vec_env.VecMonitor": arguments}
        data["vec_env_wrapper"] = [monitor, *(others if isinstance(others, list) else [others])]
    return data


def _normalization(given: Any) -> dict[str, Any]:
    value = unquoted(given)
    value = parse_python(value, "normalize") if isinstance(value, str) else value
    if value in (True, False, None):
        return dict.fromkeys(_SWITCHES.values(), bool(value))
    if not isinstance(value, dict):
        raise ValueError(
            f"normalize must be true, false or like {{norm_obs: false}}, not {given!r}"
        )
    # The Zoo, too, replaces `gamma` with the algorithm's.
    for key in value.keys() - {*_SWITCHES, "gamma"}:
        if key not in _FIXED or unquoted(value[key]) != _FIXED[key]:
            raise ValueError(f"normalize can change only norm_obs and norm_reward, not {key!r}")
    return {ours: value.get(theirs, True) for theirs, ours in _SWITCHES.items()}
