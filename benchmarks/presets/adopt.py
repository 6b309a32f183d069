"""From a study's winner to a preset file."""

import inspect
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from stable_baselines3.common.policies import ActorCriticPolicy

from pg_plugins.presets.catalog import file_of
from pg_plugins.runs.envs import make_env
from pg_plugins.runs.files import write_file
from pg_plugins.runs.folder import BEST_SETTINGS
from pg_plugins.runs.models import completed
from pg_plugins.runs.named import by_name
from pg_plugins.runs.settings import Settings, read_settings

_POLICY_DEFAULTS = by_name(
    {name: p.default for name, p in inspect.signature(ActorCriticPolicy).parameters.items()}
) | {"net_arch": [64, 64]}


def adopt(studies: list[Path], steps: int | None) -> None:
    """Make each finished study's winner the preset of its algorithm and env."""
    for study in studies:
        if not (study / BEST_SETTINGS).exists():
            print(f"{study}: skipped, as it is not a finished study")
            continue
        best = read_settings(study / BEST_SETTINGS)
        if best.env_kwargs:
            raise ValueError(f"{study} has env_kwargs, but a preset is for the env as registered")
        file = file_of(best.algo, best.env)
        write_file(file, trimmed(replace(best, steps=steps or best.steps)))
        print(f"{study}: wrote {file}")


def trimmed(settings: Settings) -> dict[str, Any]:
    """The settings without the seed, and without what the defaults would give anyway."""
    with closing(make_env(settings)) as env:
        defaults = completed(Settings(settings.algo, settings.env), env.observation_space).to_data()
    data = replace(settings, seed=None, policy=settings.policy or defaults["policy"]).to_data()
    data["policy_kwargs"] = _changed(data.get("policy_kwargs") or {}, _POLICY_DEFAULTS) or None
    return settings.only(["algo", "env", "steps"]) | _changed(data, defaults)


def _changed(data: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in data.items() if value != defaults.get(key)}
