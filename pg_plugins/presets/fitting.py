"""A preset under the user's own settings, which it gives way to and never changes."""

import math
from typing import Any

from gymnasium import spaces

from pg_plugins.presets.catalog import Task
from pg_plugins.runs.models import completed
from pg_plugins.runs.settings import Settings

# More envs shorten each one's share of a rollout, but an advantage needs some steps to add up.
_SHORTEST_SHARE = 16
# A setting of the user's -> the one of a preset's that would overrule it or clash with it.
_DISPLACES = {"k": "gae_lambda", "distribution": "use_sde", "variance": "use_sde"}


def fitted(preset: dict[str, Any], given: dict[str, Any], task: Task) -> dict[str, Any]:
    """What the preset adds to `given`."""
    if not preset:
        return {}
    data = preset | _rollout(preset, given, task)
    dropped = {"algo", "env", *(_DISPLACES[key] for key in given.keys() & _DISPLACES)}
    if not isinstance(task.actions, spaces.Box):
        dropped.add("use_sde")
    if not str(given.get("policy") or "Mlp").startswith(("Mlp", "MultiInput")):
        dropped.add("policy_kwargs")  # Its hidden layers would make an MLP of a linear policy.
    return {key: value for key, value in data.items() if key not in dropped}


def merged(preset: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """`given` wins. Its `..._kwargs` change single keys, and so does half a schedule."""
    data = preset | given
    for key, value in given.items():
        if key in preset and isinstance(value, dict):
            base = preset[key]
            if key.endswith("_kwargs"):
                data[key] = (base or {}) | value
            elif not value.keys() >= {"start", "end"}:
                data[key] = (base if isinstance(base, dict) else {"start": base}) | value
    return data


def _rollout(preset: dict[str, Any], given: dict[str, Any], task: Task) -> dict[str, int]:
    """Other `n_envs` keep the size of a rollout, and minibatches still divide it."""
    tuned = completed(Settings.from_data({"env": ""} | preset), task.observations)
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
