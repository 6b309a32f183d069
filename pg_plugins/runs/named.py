"""The classes and schedules that settings give by name."""

import math
import re
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import gymnasium as gym
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecEnvWrapper
from torch import nn, optim
from torchrl.objectives import LossModule
from torchrl.objectives.value import ValueEstimatorBase

from pg_plugins import algorithms
from pg_plugins.runs.own_code import OwnCode, is_within
from pg_plugins.runs.settings import ALGORITHMS, LIST_KEYS
from pg_plugins.runs.yaml_data import unquoted
from pg_plugins.sb3.base import Algorithm

# Argument -> the base of the classes that it takes, and the modules that have the stock ones.
CLASSES: dict[str, tuple[type, list[str]]] = {
    "activation_fn": (nn.Module, ["torch.nn.modules.activation"]),
    "optimizer_class": (
        optim.Optimizer,
        ["torch.optim", "stable_baselines3.common.sb2_compat.rmsprop_tf_like"],
    ),
    "features_extractor_class": (BaseFeaturesExtractor, ["stable_baselines3.common.torch_layers"]),
    "rollout_buffer_class": (RolloutBuffer, ["stable_baselines3.common.buffers"]),
    "loss_class": (LossModule, ["pg_plugins.objectives"]),
    "advantage_class": (ValueEstimatorBase, ["pg_plugins.estimators"]),
}
_BASES: dict[str, type] = {key: base for key, (base, _) in CLASSES.items()} | {
    "algo": Algorithm,
    "policy": BasePolicy,
    "env_wrapper": gym.Wrapper,
    "vec_env_wrapper": VecEnvWrapper,
    "callback": BaseCallback,
}
_WRAPPER_KEYS = ("env_wrapper", "vec_env_wrapper")  # These also take functions.
_WRAPPER_MODULES = (
    "gymnasium.wrappers",
    "sb3_contrib.common.wrappers.time_feature",
    *(f"stable_baselines3.common.{name}" for name in ("atari_wrappers", "monitor", "vec_env")),
)
_LIBRARIES = ("gymnasium", "pg_plugins", "sb3_contrib", "stable_baselines3", "torch", "torchrl")
# The arguments of stock wrappers that take a function.
FUNCTIONS = ("func", "episode_trigger", "step_trigger", "record_video_trigger")
_SHORT_FORMS = ("nn", "optim", "th")


def named_class(argument: str, name: Any) -> Any:
    """The class that `name` stands for: a stock one, or the user's `module.Name`.

    ReLU, relu, nn.ReLU and torch.nn.ReLU are the same. A wrapper of the user's may be a function.
    """
    if isinstance(name, type):
        return name
    choices = _choices(argument)
    try:
        found = _stock(argument, str(name), choices) or OwnCode.current().find(str(name))
    except LookupError as error:
        others = f", or choose from {', '.join(sorted(choices))}" if choices else ""
        raise ValueError(f"unknown {argument} {name!r}: {error}{others}") from None
    base, may_be_function = _BASES[argument], argument in _WRAPPER_KEYS
    if not (
        issubclass(found, base) if isinstance(found, type) else may_be_function and callable(found)
    ):
        kind = f"a subclass of {base.__module__}.{base.__name__}"
        raise ValueError(
            f"{argument} must be {kind}{' or a function' * may_be_function}, and {name} is not"
        )
    return found


def named_function(argument: str, name: str) -> Callable[..., Any]:
    """The user's function `module.name`."""
    try:
        found = OwnCode.current().find(name)
    except LookupError as error:
        raise ValueError(f"unknown {argument} {name!r}: {error}") from None
    if isinstance(found, type) or not callable(found):
        raise ValueError(f"{argument} must be a function, and {name} is not")
    return found


def is_stock(cls: type) -> bool:
    return is_within(cls.__module__, _LIBRARIES)


def by_name(arguments: dict[str, Any]) -> dict[str, Any]:
    """Settings given in Python as plain data. The active `OwnCode` keeps what is the user's."""
    return {key: _named(str(key).rpartition(".")[2], value) for key, value in arguments.items()}


def _named(key: str, value: Any) -> Any:
    if key in ("policy_kwargs", "space") and isinstance(value, dict):
        return by_name(value)
    if key not in (*_BASES, *Algorithm._schedules, *FUNCTIONS, "target_kl", "metric"):
        return value
    if isinstance(value, list | tuple):  # Wrappers, or the choices of a search.
        return [_named(key, item) for item in value]
    if isinstance(value, dict) and key in LIST_KEYS:
        return {_named(key, name): _with_functions_named(given) for name, given in value.items()}
    if isinstance(value, partial) and key in LIST_KEYS and not value.args:
        return _named(key, {value.func: value.keywords})
    if isinstance(value, LinearSchedule):
        return {name: getattr(value, name) for name in ("start", "end", "end_fraction")}
    if not callable(value):
        return value
    stock = Algorithm.policy_aliases if key == "policy" else _choices(key)
    name = next((name for name, cls in stock.items() if cls is value), None)
    return name or OwnCode.current().add(value)


def _with_functions_named(arguments: Any) -> Any:
    if not isinstance(arguments, dict):
        return arguments
    return {key: _named(key, x) if key in FUNCTIONS else x for key, x in arguments.items()}


def _stock(argument: str, name: str, choices: dict[str, type]) -> type | None:
    module, _, last = name.rpartition(".")
    if name in OwnCode.current().objects:
        return None
    if not module or is_within(module, (*_LIBRARIES, *_SHORT_FORMS)):
        for key, value in choices.items():
            if key.lower() == last.replace("_", "").lower():
                return value
    packages = (*_WRAPPER_MODULES, "sb3_contrib.common.wrappers")
    if argument not in _WRAPPER_KEYS or not is_within(module, packages):
        return None
    try:
        found = getattr(import_module(module), last)
    except (ImportError, AttributeError) as error:
        raise LookupError(error) from None
    # Any base will do, since importing the Zoo puts a subclass in the place of `TimeLimit`.
    homes = (base.__module__ for base in getattr(found, "__mro__", ()))
    return found if any(is_within(home, _WRAPPER_MODULES) for home in homes) else None


def _choices(argument: str) -> dict[str, type]:
    if argument == "algo":
        return {key: getattr(algorithms, name) for key, name in ALGORITHMS.items()}
    base, modules = CLASSES.get(argument, (object, []))
    return {
        key: value
        for module in modules
        for key, value in vars(import_module(module)).items()
        if isinstance(value, type) and issubclass(value, base)
        if value.__module__.startswith(module)
    }


def schedule(argument: str, value: Any) -> float | Callable[[float], float]:
    """A number, `{start: A, end: B}` with an optional `end_fraction`, `lin_A` for A to 0, or the
    user's function of the progress remaining."""
    if _is_number(constant := unquoted(value)):
        return constant
    given = value if isinstance(value, dict) else {}
    if isinstance(value, str) and value.startswith("lin_"):
        given = {"start": value.removeprefix("lin_"), "end": 0}
    elif isinstance(value, str) and re.fullmatch(r"\S+\.[A-Za-z_<]\S*", value):
        return named_function(argument, value)
    line = {"end_fraction": 1} | {key: unquoted(number) for key, number in given.items()}
    if (
        line.keys() != {"start", "end", "end_fraction"}
        or not all(_is_number(number) and number >= 0 for number in line.values())
        or not 0 < line["end_fraction"] <= 1
    ):
        raise ValueError(
            f"{argument} must be a number, lin_START, or {{start: A, end: B}} with A, B >= 0 and "
            f"an optional end_fraction in (0, 1], not {value!r}"
        )
    return LinearSchedule(**line)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and -math.inf < value < math.inf
