"""The classes and schedules that settings give by name."""

import math
from importlib import import_module
from typing import Any

from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.utils import LinearSchedule
from torch import nn, optim
from torchrl.objectives import LossModule
from torchrl.objectives.value import ValueEstimatorBase

from pg_plugins.runs.yaml_data import unquoted

# Argument -> the base of the classes that it takes, and the only modules in which they are sought.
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


def named_class(argument: str, name: Any) -> type:
    """The class that `name` stands for. ReLU, relu, nn.ReLU and torch.nn.ReLU are the same."""
    if isinstance(name, type):
        return name
    choices = _choices(argument)
    wanted = str(name).rpartition(".")[2].replace("_", "").lower()
    for key, value in choices.items():
        if key.lower() == wanted:
            return value
    raise ValueError(f"unknown {argument} {name!r}: choose from {', '.join(sorted(choices))}")


def by_name(arguments: dict[str, Any]) -> dict[str, Any]:
    """Arguments given in Python, with names in place of the classes that have one."""

    def named(key: str, value: Any) -> Any:
        if key == "policy_kwargs" and isinstance(value, dict):
            return by_name(value)
        choices = _choices(key) if key in CLASSES else {}
        return next((name for name, cls in choices.items() if cls is value), value)

    return {key: named(key, value) for key, value in arguments.items()}


def _choices(argument: str) -> dict[str, type]:
    base, modules = CLASSES[argument]
    return {
        key: value
        for module in modules
        for key, value in vars(import_module(module)).items()
        if isinstance(value, type) and issubclass(value, base)
        if value.__module__.startswith(module)
    }


def schedule(argument: str, value: Any) -> float | LinearSchedule:
    """A number, `{start: A, end: B}` with an optional `end_fraction`, or `lin_A` for A to 0."""
    if _is_number(constant := unquoted(value)):
        return constant
    given = value if isinstance(value, dict) else {}
    if isinstance(value, str) and value.startswith("lin_"):
        given = {"start": value.removeprefix("lin_"), "end": 0}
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
