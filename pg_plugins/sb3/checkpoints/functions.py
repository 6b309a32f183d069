"""Reads the functions that cloudpickle wrote out in full, without building them.

Up to version 2.6, Stable-Baselines3 saved even a constant learning rate as such a function. The
few that it and the RL Zoo made are recognised, and replaced by schedules that are data.
"""

from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.utils import ConstantSchedule, FloatSchedule, LinearSchedule

from pg_plugins.sb3.checkpoints.parsing import Name, Node, Untrusted

# The bytecode of `return c`, and of `return p * c` or `c * p`, from each version of Python. The
# number `c` is a literal or belongs to a closure.
_CONSTANT = {
    *("88005300", "64015300"),  # 3.6 to 3.10
    *("9501970089015300", "970064015300", "97007901"),  # 3.11 and 3.12
    *("3e01950054012400", "95006701"),  # 3.13
}
_PRODUCT = {
    *("7c00880014005300", "88007c0014005300", "7c00640114005300", "64017c0014005300"),
    *("950197007c0089017a0500005300", "9501970089017c007a0500005300"),
    *("97007c0064017a0500005300", "970064017c007a0500005300"),
    *("3e019500550054012d0500002400", "3e019500540155002d0500002400"),
    *("9500550053012d0500002400", "9500530155002d0500002400"),
}


class Function(NamedTuple):
    """What a pickle says about a function."""

    module: str
    name: str
    bytecode: bytes
    constants: list[Any]
    closure: dict[str, Any]


def read(value: Any) -> Function | None:
    """The function that `value` describes in the layout of any cloudpickle, if it is one."""
    if (maker := _maker(value)) == "_fill_function":  # Up to cloudpickle 1.4.
        code, state = value.args[0].args[0], value.args[1]
        module, cells = state.get("module"), getattr(state.get("closure_values"), "items", [])
    elif maker in ("_make_function", "FunctionType", "LambdaType"):
        code, module = value.args[0], value.args[1].get("__name__")
        closure = value.body.items[1].get("__closure__") if value.body else None
        cells = [cell.args[0] if cell.args else None for cell in getattr(closure, "items", [])]
    else:
        return None
    # The arguments of a code object differ between Pythons, but those of one type keep their order.
    bytecode = next(arg for arg in code.args if isinstance(arg, bytes))
    *_, name = (arg for arg in code.args if isinstance(arg, str))
    constants, *_, free, _ = (arg.items for arg in code.args if isinstance(arg, Node))
    return Function(module, name, bytecode, constants, dict(zip(free, cells, strict=False)))


def as_schedule(function: Function, build: Callable[[Any], Any]) -> Any:
    """The schedule that gives the same numbers. `build` makes the values of the closure."""
    closure = function.closure
    if function.module == "stable_baselines3.common.utils":
        if closure.keys() == {"value_schedule"}:
            return FloatSchedule(build(closure["value_schedule"]))
        if closure.keys() == {"val"}:
            return ConstantSchedule(float(build(closure["val"])))
        if closure.keys() == {"start", "end", "end_fraction"}:
            return LinearSchedule(**{name: float(build(item)) for name, item in closure.items()})
    code = function.bytecode.hex()
    if code in _CONSTANT | _PRODUCT:
        (number,) = map(build, closure.values()) if closure else function.constants[1:2]
        if isinstance(number, Real):
            line = partial(np.polyval, [float(number), 0.0])
            return line if code in _PRODUCT else ConstantSchedule(float(number))
    raise Untrusted(f"holds the code of the function {function.name}")


def _maker(value: Any) -> str | None:
    """The name of the helper of cloudpickle's, or of the built-in type, that `value` calls."""
    target = value.target if isinstance(value, Node) else None
    if isinstance(target, Node) and _maker(target) == "_builtin_type":
        return target.args[0]
    is_helper = isinstance(target, Name) and target.module.startswith("cloudpickle.")
    return target.qualname if isinstance(target, Name) and is_helper else None
