"""Which of the running program's classes and functions a file may name, and for what.

Restoring an instance runs no constructor. Naming a class is riskier, because `load` may call it
with arguments from the file. So fewer classes may be named than may have instances restored.
"""

import sys
import sysconfig
from abc import ABC
from dataclasses import is_dataclass
from importlib import import_module
from pathlib import Path
from types import FunctionType
from typing import Any, Generic

import numpy as np
import torch
from cloudpickle.cloudpickle import _DYNAMIC_CLASS_TRACKER_BY_ID
from gymnasium.spaces import Space
from stable_baselines3.common.buffers import BaseBuffer
from stable_baselines3.common.distributions import Distribution
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from tensordict.nn.utils import expln
from torch import nn
from torchrl.data.tensor_specs import Box, TensorSpec
from torchrl.envs import EnvBase, Transform
from torchrl.modules.tensordict_module.common import _forward_hook_safe_action
from torchrl.objectives import LossModule
from torchrl.objectives.value import ValueEstimatorBase

from pg_plugins.sb3.checkpoints.parsing import Name, Untrusted

# Parts of a model: their constructors take sizes and settings.
_PARTS = (
    BasePolicy,
    BaseFeaturesExtractor,
    BaseBuffer,
    LossModule,
    ValueEstimatorBase,
    Distribution,
    torch.distributions.Distribution,
    torch.optim.Optimizer,
)
_RESTORED = (nn.Module, Space, TensorSpec, Box)
_RECORDS = {
    Name("argparse", "Namespace"),
    *(Name("collections", name) for name in ("ChainMap", "UserDict", "UserList")),
    Name("stable_baselines3.common.utils", "FloatSchedule"),
    Name("stable_baselines3.common.utils", "ConstantSchedule"),
    Name("stable_baselines3.common.utils", "LinearSchedule"),
    Name("stable_baselines3.common.running_mean_std", "RunningMeanStd"),
    Name("rl_zoo3.utils", "SimpleLinearSchedule"),
    Name("pg_plugins.sb3.checkpoints.schedules", "Unavailable"),
}
# The only modules imported because a file names them. The rest of torch, TensorDict and TorchRL
# is out of bounds: it has modules that compile code, download models and start processes.
_SAFE_MODULES = (
    *(f"pg_plugins.{m}." for m in ("algorithms", "estimators", "objectives", "optim", "sb3")),
    *("stable_baselines3.common.", "sb3_contrib.common.", "gymnasium.spaces."),
    *("torch.nn.modules.", "torch.optim.", "torch.distributions."),
    *(f"tensordict.nn.{m}." for m in ("common", "distributions", "probabilistic", "sequence")),
    *("tensordict.nn.utils.", "torchrl.data.tensor_specs.", "torchrl.modules.distributions."),
    *(f"torchrl.modules.models.{m}." for m in ("exploration", "models", "utils")),
    *(
        f"torchrl.modules.tensordict_module.{m}."
        for m in ("actors", "common", "exploration", "probabilistic", "rnn", "sequence")
    ),
    *(f"torchrl.objectives.{m}." for m in ("a2c", "ppo", "reinforce", "value")),
)
_LAYERS = ("torch.nn.modules.", "torchrl.modules.models.", "pg_plugins.")
_ACTIVATIONS = ("elu", "gelu", "leaky_relu", "mish", "relu", "sigmoid", "silu", "softplus", "tanh")
_FUNCTIONS = [
    *(getattr(nn.functional, name) for name in _ACTIVATIONS),
    *(torch.exp, torch.relu, torch.sigmoid, torch.tanh),
    # TorchRL's actors hold these: a mapping to positive scales, and the hook of `safe=True`.
    *(expln, _forward_hook_safe_action),
    *(np.dtype(code).type for code in "?bBhHiIlLqQefd"),
    *(bool, dict, float, int, list, set, str, tuple),
]
_PLAIN_BASES = (object, ABC, Generic, dict, list)


def find(name: Name) -> Any:
    """What the running program has under this name."""
    if name.module not in sys.modules and _in_safe_module(name.module):
        import_module(name.module)
    found: Any = sys.modules.get(name.module)
    for part in name.qualname.split("."):
        # Not getattr: a module's __getattr__ may import.
        found = getattr(found, "__dict__", {}).get(part)
    if found is None:
        raise _not_found(name)
    return found


def find_by_value(name: Name, tracker_id: str) -> Any:
    """The program's own version of a class that cloudpickle wrote out in full."""
    if tracker_id in _DYNAMIC_CLASS_TRACKER_BY_ID:  # This very process saved it.
        return _DYNAMIC_CLASS_TRACKER_BY_ID[tracker_id]
    if name.qualname in getattr(sys.modules.get(name.module), "__dict__", {}):
        return find(name)
    namesakes = [cls for cls in _all_classes() if cls.__name__ == name.qualname]
    matches = [cls for cls in namesakes if cls.__module__ == name.module]
    if not matches and name.module == "__main__":  # The script that saved is now imported.
        matches = list(filter(_is_programs_own, namesakes))
    if not matches:
        raise _not_found(name)
    if len(matches) > 1:
        raise Untrusted(f"needs {name}, and this program has {len(matches)} classes of that name")
    return matches[0]


def referable(found: Any) -> Any:
    """Return `found` if it is safe for the model to call later, or else raise `Untrusted`."""
    if isinstance(found, torch.dtype) or any(found is function for function in _FUNCTIONS):
        return found
    if _is_vetted(found):
        plain_layer = found.__module__.startswith(_LAYERS)
        if issubclass(found, _PARTS) or (
            issubclass(found, nn.Module) and (plain_layer or _is_programs_own(found))
        ):
            return found
    raise Untrusted(f"refers to {_describe(found)}")


def restorable(found: Any) -> Any:
    """Return `found` if a file may set the attributes of an instance, or else raise."""
    if _is_vetted(found) and (
        issubclass(found, _RESTORED)
        or _is_record(found)
        or (_is_programs_own(found) and (is_dataclass(found) or _is_plain(found)))
    ):
        return found
    raise Untrusted(f"holds an instance of {_describe(found)}")


def is_own_function(found: Any) -> bool:
    """Whether `found` is a function of the program's, and not of a library's."""
    return isinstance(found, FunctionType) and _is_programs_own(found)


def _is_record(cls: type) -> bool:
    return (cls.__module__, cls.__qualname__) in _RECORDS


def _is_plain(cls: type) -> bool:
    """Whether the class and its bases are the user's, and restoring an instance runs no code.

    One that can be called may be a schedule, which is allowed to restore its own state.
    """
    own = [base for base in cls.__mro__ if base not in _PLAIN_BASES and not _is_record(base)]
    methods = {name for base in own for name in vars(base)}
    hooks = {"__del__"} if "__call__" in methods else {"__del__", "__setstate__"}
    return all(map(_is_programs_own, own)) and not hooks & methods


def _not_found(name: Name) -> Untrusted:
    return Untrusted(f"needs {name}, which this program has not defined or imported")


def _is_vetted(found: Any) -> bool:
    if not isinstance(found, type) or issubclass(found, EnvBase | Transform):
        return False
    package = found.__module__.partition(".")[0]
    return package not in ("torch", "tensordict", "torchrl") or _in_safe_module(found.__module__)


def _in_safe_module(module: str) -> bool:
    return f"{module}.".startswith(_SAFE_MODULES)


def _is_programs_own(found: Any) -> bool:
    if found.__module__ == "__main__":
        return True
    if found.__module__.partition(".")[0] == "pg_plugins":  # Even when run from a checkout.
        return False
    file = getattr(sys.modules.get(found.__module__), "__file__", None)
    if file is None or {"site-packages", "dist-packages"} & set(Path(file).parts):
        return False
    return not Path(file).is_relative_to(sysconfig.get_path("stdlib"))


def _all_classes() -> list[type]:
    found: dict[int, type] = {}
    waiting: list[type] = [object]
    while waiting:
        if id(cls := waiting.pop()) not in found:
            found[id(cls)] = cls
            waiting += type.__subclasses__(cls)
    return list(found.values())


def _describe(found: Any) -> str:
    named = found if hasattr(found, "__qualname__") else type(found)
    return f"{getattr(named, '__module__', None)}.{named.__qualname__}"
