"""From settings to a model."""

import inspect
import re
from annotationlib import Format
from dataclasses import replace
from pathlib import Path
from typing import Any

from gymnasium import spaces
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecEnv

from pg_plugins.runs.named import CLASSES, is_stock, named_class, schedule
from pg_plugins.runs.settings import ALGORITHMS, RUN_KEYS, Settings, spelling_hints
from pg_plugins.runs.wrappers import listed
from pg_plugins.runs.yaml_data import unquoted

_PYTHON_ADVICE = r"Give `load` a replacement .* trust=True"
_NOT_IMPORTED = r"needs (\S+)\.([^\s.]+), which this program has not defined or imported"


def algorithm_class(settings: Settings) -> Any:
    return named_class("algo", settings.algo)


def family(algorithm: type) -> str | None:
    """The name of the algorithm of ours that a class is, or extends."""
    names = (base.__name__.lower() for base in algorithm.__mro__ if _is_ours(base))
    return next((name for name in names if name in ALGORITHMS), None)


def completed(settings: Settings, observation_space: spaces.Space) -> Settings:
    """The settings with the policy and the algorithm's defaults written out."""
    # The user's constructor may pass other values to its parent than the parent's defaults.
    defaults = default_arguments(algorithm_class(settings), inherited=False)
    plain = {k: v for k, v in defaults.items() if isinstance(v, bool | int | float | str | None)}
    return replace(
        settings,
        policy=_policy_for(settings, observation_space),
        arguments=plain | settings.arguments,
    )


def build_model(settings: Settings, env: VecEnv, **more: Any) -> OnPolicyAlgorithm:
    """A new model. Any problem with the settings raises ValueError."""
    algorithm = algorithm_class(settings)
    arguments = constructor_arguments(settings) | more
    policy: Any = _policy_for(settings, env.observation_space)
    if "." in policy:
        policy = named_class("policy", policy)
    try:
        return algorithm(policy, env, seed=settings.seed, **arguments)
    except Exception as error:
        unknown = arguments.keys() - default_arguments(algorithm)
        hints = spelling_hints(unknown, str(error), "run", RUN_KEYS)
        raise ValueError(f"cannot build {algorithm.__name__}: {error}{hints}") from error


def load_model(
    path: Path, settings: Settings, env: VecEnv | None, trust: bool = False, **more: Any
) -> OnPolicyAlgorithm:
    device = settings.arguments.get("device", "auto")
    try:
        return algorithm_class(settings).load(path, env, device, trust=trust, **more)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"Cannot load {path}: {error}") from error
    except ValueError as error:
        if not (missing := re.search(_NOT_IMPORTED, str(error))):
            raise ValueError(re.sub(_PYTHON_ADVICE, "Pass --trust", str(error))) from error
        module, name = missing.groups()
        source = "with the script that defines it" if module == "__main__" else module
        raise ValueError(
            f"Cannot load {path}: it needs {module}.{name}. If you trust that code, add "
            f"--import {source}"
        ) from error


def make_callbacks(settings: Settings, folder: Path | None = None) -> list[BaseCallback]:
    """New callbacks for `learn`. A stock one that writes files needs the run's `folder`."""
    callbacks = listed(settings, "callback")
    return [entry.build(folder=folder) for entry in callbacks if folder or not entry.paths]


def constructor_arguments(settings: Settings) -> dict[str, Any]:
    """The algorithm's keyword arguments, with classes and schedules in place of their names."""
    algorithm = algorithm_class(settings)
    defaults = default_arguments(algorithm)
    arguments: dict[str, Any] = {}
    for name, value in settings.arguments.items():
        if name.startswith("_"):
            raise ValueError(f"unknown setting {name!r}")
        if name in algorithm._schedules and (value is not None or defaults.get(name) is not None):
            arguments[name] = schedule(name, value)
        elif name == "policy_kwargs" and value is not None:
            arguments[name] = _policy_kwargs(value)
        else:
            arguments[name] = _argument(name, value, defaults.get(name))
    return arguments


def default_arguments(cls: Any, inherited: bool = True) -> dict[str, Any]:
    """The constructor's optional arguments, with the keyword-only ones that its bases take.

    A constructor of the user's that has `**kwargs` is taken to offer its parent's, if `inherited`.
    """
    defaults: dict[str, Any] = {}
    left_out, takes_all = (*RUN_KEYS, "distributed", *getattr(cls, "_unused_settings", ())), True
    for base in (base for base in cls.__mro__ if "__init__" in vars(base)):
        parameters = inspect.signature(base.__init__, annotation_format=Format.STRING).parameters
        for name, parameter in parameters.items():
            offered = takes_all or parameter.kind is parameter.KEYWORD_ONLY
            hidden = name in left_out or name.startswith("_")
            if offered and not hidden and parameter.default is not parameter.empty:
                defaults.setdefault(name, parameter.default)
        if is_stock(base):
            takes_all = False
        elif not (inherited and any(p.kind is p.VAR_KEYWORD for p in parameters.values())):
            break
    return defaults


def _is_ours(cls: type) -> bool:
    return cls.__module__.startswith("pg_plugins.algorithms")


def _argument(name: str, value: Any, default: Any) -> Any:
    """Convert `value` to its default's type. Otherwise the text "false" would count as true."""
    if name in CLASSES and value is not None:
        return named_class(name, value)
    typed = unquoted(value)
    if type(default) is bool:
        if typed not in (True, False):
            raise ValueError(f"{name} must be true or false, not {value!r}")
        return bool(typed)
    if type(default) in (int, float):
        if type(typed) not in (int, float):
            raise ValueError(f"{name} must be a number, such as {default}, not {value!r}")
        return int(typed) if type(default) is int and typed % 1 == 0 else typed
    return value


def _policy_kwargs(given: dict[str, Any]) -> dict[str, Any]:
    if given.get("net_arch") is not None:
        _check_net_arch(given["net_arch"])
    defaults = default_arguments(RecurrentActorCriticPolicy)  # It takes all that the others do.
    return {name: _argument(name, value, defaults.get(name)) for name, value in given.items()}


def _check_net_arch(net_arch: Any) -> None:
    """SB3 ignores a misspelt `pi` or `vf`, and builds no hidden layers in its place."""
    networks = net_arch if isinstance(net_arch, dict) else {"pi": net_arch}
    for name, widths in networks.items():
        valid = isinstance(widths, list) and all(type(n) is int and n > 0 for n in widths)
        if name not in ("pi", "vf") or not valid:
            raise ValueError(
                f"net_arch must be like [64, 64] or {{pi: [64], vf: [64]}}, not {net_arch!r}"
            )


def _policy_for(settings: Settings, observation_space: spaces.Space) -> str:
    """The policy that the settings name, or else the first that fits the observations."""
    if isinstance(observation_space, spaces.Dict | spaces.Tuple):
        kind = "MultiInput"
    else:
        kind = "Cnn" if is_image_space(observation_space) else "Mlp"
    names = algorithm_class(settings).policy_aliases
    return settings.policy or next(name for name in names if name.startswith(kind))
