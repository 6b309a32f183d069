"""Settings in the format of the RL Baselines3 Zoo's `--conf-file`."""

from typing import Any

from stable_baselines3.common.utils import LinearSchedule

from pg_plugins.runs.models import constructor_arguments
from pg_plugins.runs.settings import LIST_KEYS, Settings


def zoo_config(settings: Settings) -> dict[str, Any]:
    entry = {"policy": settings.policy, "n_envs": settings.n_envs, "n_timesteps": settings.steps}
    arguments = constructor_arguments(settings)
    normalize = {
        "norm_obs": arguments.pop("normalize_observations", False),
        "norm_reward": arguments.pop("normalize_rewards", False),
    }
    for name, value in arguments.items():
        if name == "policy_kwargs":
            value = _source(value)
        elif isinstance(value, LinearSchedule) and (value.end, value.end_fraction) == (0, 1):
            value = f"lin_{value.start}"
        elif callable(value):  # The zoo cannot say it, and will refuse it.
            value = settings.arguments[name]
        entry[name] = value
    extras = {"normalize": any(normalize.values()) and normalize, "env_kwargs": settings.env_kwargs}
    extras |= settings.only([*LIST_KEYS, "frame_stack"])
    return {settings.env: entry | {key: value for key, value in extras.items() if value}}


def _source(value: Any) -> str:
    """The zoo evaluates `policy_kwargs`, so all text goes through `repr`."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {_source(item)}" for key, item in value.items()) + "}"
    if not isinstance(value, type):
        return repr(value)
    if value.__module__.startswith("torch.nn"):
        return f"nn.{value.__name__}"
    return f"importlib.import_module({value.__module__!r}).{value.__name__}"
