"""The wrappers and callbacks that settings list, with their arguments."""

import inspect
import re
from annotationlib import Format
from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path
from typing import Any

import gymnasium as gym
from stable_baselines3.common import callbacks
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from pg_plugins.runs.named import FUNCTIONS, is_stock, named_class, named_function
from pg_plugins.runs.settings import Settings
from pg_plugins.runs.yaml_data import unquoted

_RESULTS: dict[str, type] = {
    "env_wrapper": gym.Env,
    "vec_env_wrapper": VecEnv,
    "callback": callbacks.BaseCallback,
}
# These are all the arguments with which Gymnasium's and SB3's wrappers and callbacks name files.
_PATHS = ("video_folder", "filename", "save_path", "log_path", "best_model_save_path")
_PREFIX = "name_prefix"
_RUNNING = (VecNormalize, gym.wrappers.NormalizeObservation, gym.wrappers.NormalizeReward)
_EVALUATING = (
    callbacks.EvalCallback,
    callbacks.StopTrainingOnRewardThreshold,
    callbacks.StopTrainingOnNoModelImprovement,
)


@dataclass(frozen=True)
class Listed:
    """One entry of `env_wrapper`, `vec_env_wrapper` or `callback`."""

    key: str
    name: str
    make: Any
    arguments: dict[str, Any]
    paths: tuple[str, ...]  # The arguments that say where in the run's folder it writes.

    def is_a(self, *kinds: type) -> bool:
        return isinstance(self.make, type) and issubclass(self.make, kinds)

    def placed(self, folder: Path | None) -> dict[str, Any]:
        """The arguments, with their paths in `folder`. With no folder, those are left out."""
        arguments = {k: v for k, v in self.arguments.items() if k not in self.paths}
        if folder is None:
            return arguments
        for key in self.paths:
            path = folder / self.arguments[key]
            if key == "video_folder":  # A resumed run numbers its videos from the start again.
                paths = chain([path], (Path(f"{path}-{number}") for number in count(2)))
                path = next(each for each in paths if not any(each.glob("*.mp4")))
            path = path.resolve()
            if folder.resolve() not in path.parents:  # A link leads out.
                raise _outside(self.name, key, self.arguments[key])
            path.parent.mkdir(parents=True, exist_ok=True)
            arguments[key] = str(path)
        return arguments

    def build(self, *inner: Any, folder: Path | None = None) -> Any:
        arguments = self.placed(folder)
        try:
            made = self.make(*inner, **arguments)
        except Exception as error:
            problem = f"{type(error).__name__}: {error}"
            raise ValueError(f"cannot make the {self.key} {self.name}: {problem}") from error
        if not isinstance(made, kind := _RESULTS[self.key]):
            wanted = f"{kind.__module__}.{kind.__name__}"
            raise ValueError(f"the {self.key} {self.name} must return a {wanted}, not {made!r:.80}")
        return made


def listed(settings: Settings, key: str) -> list[Listed]:
    """The entries under `key`, checked as far as they can be before they are built."""
    entries: list[dict[str, Any]] = [
        {e: {}} if isinstance(e, str) else e for e in getattr(settings, key)
    ]
    return [_checked(key, name, dict(given)) for entry in entries for name, given in entry.items()]


def _checked(key: str, name: str, arguments: dict[str, Any]) -> Listed:
    make = named_class(key, name)
    bases = [base for base in getattr(make, "__mro__", ()) if is_stock(base)]
    if set(bases) & set(_RUNNING):
        raise ValueError(
            f"{name} keeps running statistics, which the model would be saved without. Leave it "
            "out, and set normalize_observations or normalize_rewards"
        )
    if make in _EVALUATING:
        raise ValueError(
            f"{name} needs an env to evaluate on, which settings cannot give it. A run is "
            "evaluated anyway. For more, name a subclass of EvalCallback that makes its own env"
        )
    # A subclass of the user's passes these on to its stock base.
    stock = {p for base in bases for p in inspect.signature(base.__init__).parameters}
    given = [argument for argument in arguments if argument in stock]
    paths = tuple(a for a in given if a in _PATHS and arguments[a] is not None)
    for argument in given:
        value = arguments[argument]
        if argument in paths and not _is_inner_path(value):
            raise _outside(name, argument, value)
        if argument == _PREFIX and not (_is_inner_path(value) and Path(value).name == value):
            raise ValueError(f"{name}: {_PREFIX} must be a file's name alone, not {value!r}")
        if argument in FUNCTIONS and not (value is None or callable(value)):
            arguments[argument] = named_function(argument, str(value))
        if argument == "shape" and isinstance(value, list):  # YAML has no tuples.
            arguments[argument] = tuple(value)
    signature = inspect.signature(make, annotation_format=Format.STRING)
    for argument, parameter in signature.parameters.items():
        if argument in arguments and _takes_number(parameter):
            arguments[argument] = unquoted(arguments[argument])  # "false" would count as true.
    return Listed(key, name, make, arguments, paths)


def _takes_number(parameter: inspect.Parameter) -> bool:
    kinds = {type(parameter.default).__name__, *re.findall(r"\w+", str(parameter.annotation))}
    return "str" not in kinds and not kinds.isdisjoint(("bool", "int", "float"))


def _is_inner_path(value: Any) -> bool:
    if not isinstance(value, str):
        return False
    path = Path(value)
    return bool(path.parts) and not path.anchor and ".." not in path.parts


def _outside(name: str, argument: str, value: Any) -> ValueError:
    return ValueError(
        f"{name}: {argument} must be a relative path that stays inside the run's folder, such as "
        f"'extra', not {value!r}"
    )
