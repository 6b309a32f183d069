"""Combines a preset with the user's settings. The user's always win."""

import math
from typing import Any

from gymnasium import spaces

from pg_plugins.presets.catalog import EnvSummary
from pg_plugins.runs.models import completed
from pg_plugins.runs.settings import Settings

# More envs mean fewer steps for each. Below this many, advantages would get too short-sighted.
_SHORTEST_SHARE = 16
# If the user gives the first setting, the preset's second is dropped, since the two conflict.
_DISPLACES = {"k": "gae_lambda", "distribution": "use_sde", "variance": "use_sde"}


def fitted(preset: dict[str, Any], given: dict[str, Any], summary: EnvSummary) -> dict[str, Any]:
    """The preset's settings, adjusted to `given` and without those that conflict with it."""
    if not preset:
        return {}
    data = preset | _rollout(preset, given, summary)
    dropped = {"algo", "env", *(_DISPLACES[key] for key in given.keys() & _DISPLACES)}
    if not isinstance(summary.actions, spaces.Box):
        dropped.add("use_sde")
    if not str(given.get("policy") or "Mlp").startswith(("Mlp", "MultiInput")):
        # Its hidden layers would make an MLP of a linear policy. Atari's has only the optimiser.
        dropped |= set() if "env_wrapper" in preset else {"policy_kwargs"}
    return {key: value for key, value in data.items() if key not in dropped}


def merged(preset: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """`given` over the preset. Its `..._kwargs` and partial schedules are merged key by key."""
    data = preset | given
    for key, value in given.items():
        if key in preset and isinstance(value, dict):
            base = preset[key]
            if key.endswith("_kwargs"):
                data[key] = (base or {}) | value
            elif not value.keys() >= {"start", "end"}:
                data[key] = (base if isinstance(base, dict) else {"start": base}) | value
    return data


def _rollout(preset: dict[str, Any], given: dict[str, Any], summary: EnvSummary) -> dict[str, int]:
    """Adjust `n_steps` to keep the rollout's size, and `batch_size` so that it divides it."""
    tuned = completed(Settings.from_data({"env": ""} | preset), summary.observations)
    n_steps, n_envs = tuned.arguments.get("n_steps"), given.get("n_envs", tuned.n_envs)
    if n_steps is None or (n_envs == tuned.n_envs and "n_steps" not in given):
        return {}
    share = max(round(n_steps * tuned.n_envs / n_envs), min(n_steps, _SHORTEST_SHARE))
    changes = {"n_steps": given.get("n_steps", share)}
    size = tuned.arguments.get("batch_size")
    if size and type(changes["n_steps"]) is int:  # The constructor reports a bad `n_steps`.
        rows = changes["n_steps"] * n_envs
        divisors = (n for n in range(max(size // 4, 2), 4 * size + 1) if rows % n == 0)
        changes["batch_size"] = min(divisors, key=lambda n: abs(math.log(n / size)), default=size)
    return changes
