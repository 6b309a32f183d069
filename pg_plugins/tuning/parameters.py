"""One searched parameter: its Optuna distribution, and the setting that it stands for."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

from pg_plugins.runs.yaml_data import unquoted

UNKNOWN: Any = ...  # The default of a setting that has none. Pickling keeps its identity.
_RANGE_KEYS = {"low", "high", "log", "step"}


def setting_of(name: str) -> str:
    """`log2_n_steps` and `one_minus_gamma` search n_steps and gamma on a better scale."""
    return name.removeprefix("log2_").removeprefix("one_minus_")


@dataclass(frozen=True)
class Parameter:
    name: str
    distribution: Any
    default: Any  # Of the setting.

    def value(self, param: Any) -> Any:
        """The setting's value for Optuna's."""
        if self.name.startswith("log2_"):
            return 2**param
        if self.name.startswith("one_minus_"):
            return round(1 - param, 12)
        return json.loads(param) if str(param).startswith(("[", "{")) else param

    def nearest_to_default(self) -> Any:
        """Optuna's value for the default, moved into the range; UNKNOWN if there is none."""
        given, default = self.distribution, self.default
        if isinstance(given, CategoricalDistribution):
            return next((c for c in given.choices if self.value(c) == default), UNKNOWN)
        if type(default) not in (int, float):
            return UNKNOWN
        if self.name.startswith("log2_"):
            default = math.log2(default)
        elif self.name.startswith("one_minus_"):
            default = round(1 - default, 12)
        default = min(max(default, given.low), given.high)
        if given.step:
            default = given.low + round((default - given.low) / given.step) * given.step
        return default

    def extremes(self) -> list[Any]:
        given = self.distribution
        return [*given.choices] if hasattr(given, "choices") else [given.low, given.high]


def parameter(name: str, given: Any, default: Any) -> Parameter:
    try:
        distribution = _distribution(given, default)
        made = Parameter(name, distribution, default)
        for param in made.extremes():
            made.value(param)
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"space: {name}: {error}") from error
    return made


def flattened(space: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The (dotted name, value) pairs of nested `..._kwargs` mappings."""
    for key, value in space.items():
        if str(key).endswith("_kwargs") and isinstance(value, dict):
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _distribution(given: Any, default: Any) -> BaseDistribution:
    if isinstance(given, BaseDistribution):
        return given
    if isinstance(given, list | tuple):
        # Optuna stores only plain choices, so lists and mappings go as text.
        nested = list | tuple | dict
        return CategoricalDistribution(
            [json.dumps(c) if isinstance(c, nested) else _plain(c) for c in given]
        )
    if not isinstance(given, dict) or not {"low", "high"} <= given.keys() <= _RANGE_KEYS:
        raise ValueError(
            f"give a list of choices, or {{low: A, high: B}} with an optional log or step, not "
            f"{given!r:.80}. To fix a value, set it outside `space`"
        )
    numbers = {key: unquoted(value) for key, value in given.items()}
    log = numbers.pop("log", False)
    finite = all(type(n) in (int, float) and math.isfinite(n) for n in numbers.values())
    if not finite or log not in (True, False):
        raise ValueError(f"low, high and step must be numbers, and log true or false: {given!r}")
    if type(default) is int or (default is UNKNOWN and {*map(type, numbers.values())} == {int}):
        if any(number % 1 for number in numbers.values()):
            raise ValueError(f"its range must be of whole numbers, not {given!r}")
        return IntDistribution(log=log, **{key: int(n) for key, n in numbers.items()})
    return FloatDistribution(log=log, **numbers)


def _plain(choice: Any) -> Any:
    if not isinstance(choice, bool | int | float | str | None):
        raise ValueError(f"a choice must be plain data, such as a class's name, not {choice!r}")
    return unquoted(choice)
