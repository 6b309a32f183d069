"""Copies a user's function so that calling the copy cannot touch the running program.

Python code is copied with all that it reaches: closures, globals, classes and their attributes.
Libraries that only compute are shared. Everything else, such as a clock, a file, a global random
generator or the model, is replaced by an object that refuses to be used. This guards against
accidents, and is never used on code from a file.
"""

import builtins
import io
import pickle
import sys
from collections.abc import Iterator
from enum import EnumType
from functools import _lru_cache_wrapper, cache
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, ModuleType
from typing import Any, NoReturn

import cloudpickle
from cloudpickle.cloudpickle import _dynamic_class_reduce, _extract_code_globals

_COMPUTING = (
    *("abc.", "argparse.", "bisect.", "builtins.", "cmath.", "collections.", "copyreg."),
    *("dataclasses.", "decimal.", "enum.", "fractions.", "functools.", "itertools.", "math."),
    *("operator.", "types.", "typing.", "_bisect.", "_collections.", "_functools.", "_operator."),
    *("cloudpickle.", "numpy.", "pandas.", "scipy._lib.", "scipy.interpolate.", "scipy.special."),
    *("torch.", "stable_baselines3.common.utils."),
)
# These hold the state of the run, as does an instance of any class derived from theirs.
_RUNNING = ("numpy.random.", "torch.nn.modules.", "gymnasium.", "stable_baselines3.", "pg_plugins.")
_WITH_EFFECTS = ("breakpoint", "eval", "exec", "globals", "input", "open")


class OutOfBounds(BaseException):
    """The copy used something that is not its own. A user's `except Exception` lets this by."""


class Sandbox:
    """Makes copies, and tells whether any has changed since."""

    def __init__(self) -> None:
        self._copies: list[tuple[Any, bytes]] = []
        self.shared: dict[int, Any] = {}
        self.builtins = vars(builtins) | dict.fromkeys(_WITH_EFFECTS, _Forbidden())
        self.builtins["print"] = lambda *args, **kwargs: None
        copy_once = cache(self.copy)
        self.builtins["__import__"] = lambda *args: copy_once(_imported(*args))

    def copy(self, value: Any) -> Any:
        copied = _CopyUnpickler(io.BytesIO(self._dump(value)), self).load()
        self._dump(copied)  # The first pickling leaves a cache on classes.
        self._copies.append((copied, self._dump(copied)))
        return copied

    def has_changed(self) -> bool:
        return any(self._dump(copied) != before for copied, before in self._copies)

    def _dump(self, value: Any) -> bytes:
        stream = io.BytesIO()
        _CopyPickler(stream, self).dump(value)
        return stream.getvalue()


class _Forbidden:
    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise OutOfBounds

    __getattr__ = __setattr__ = __call__ = __bool__ = __eq__ = _refuse


class _ModuleCopy:
    """Copies a module's attributes as they are asked for."""

    def __init__(self, module: ModuleType, sandbox: Sandbox) -> None:
        vars(self)["_source"] = module, sandbox

    def __getattr__(self, name: str) -> Any:
        module, sandbox = self._source
        return vars(self).setdefault(name, sandbox.copy(getattr(module, name)))

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise OutOfBounds


class _CopyPickler(cloudpickle.Pickler):
    def __init__(self, stream: io.BytesIO, sandbox: Sandbox) -> None:
        super().__init__(stream, protocol=4)  # Protocol 5 may share the memory of arrays.
        self._sandbox = sandbox

    def persistent_id(self, value: Any) -> tuple[str, int] | None:
        if treatment := "shared" if value is self._sandbox.builtins else _treatment(value):
            self._sandbox.shared[id(value)] = value
            return treatment, id(value)
        return None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, _lru_cache_wrapper):
            return _same, (value.__wrapped__,)
        if isinstance(value, type):
            # Under its own name and identifier, cloudpickle would give back the live class.
            make, (meta, name, bases, members, *_), *rest = _dynamic_class_reduce(value)
            return make, (meta, f"Copied{name}", bases, members, None, None), *rest
        if not isinstance(value, FunctionType):
            return NotImplemented
        scope = self.globals_ref.setdefault(
            id(value.__globals__), {"__builtins__": self._sandbox.builtins}
        )
        names = sorted(value.__globals__.keys() & _extract_code_globals(value.__code__))
        used = {name: value.__globals__[name] for name in names}
        state = used, value.__defaults__, value.__kwdefaults__, vars(value), value.__closure__
        return _blank_function, (value.__code__, scope), state, None, None, _fill_function


class _CopyUnpickler(pickle.Unpickler):
    def __init__(self, stream: io.BytesIO, sandbox: Sandbox) -> None:
        super().__init__(stream)
        self._sandbox = sandbox

    def persistent_load(self, reference: tuple[str, int]) -> Any:
        treatment, value = reference[0], self._sandbox.shared[reference[1]]
        if treatment == "module":
            return _ModuleCopy(value, self._sandbox)
        return value if treatment == "shared" else _Forbidden()


def _treatment(value: Any) -> str | None:
    """How the copy gets this value: "shared", "absent", as a "module", or else copied."""
    kind = type(value)
    if kind in (str, int, float, tuple, list, dict):
        return None
    if kind in (_Forbidden, _ModuleCopy, CodeType) or isinstance(kind, EnumType):
        return "shared"
    if issubclass(kind, ModuleType):
        return "absent" if _is_out_of_bounds(value.__name__) else "module"
    if issubclass(kind, type | FunctionType | BuiltinFunctionType):
        # A decorator may have given a function the module's name of the one that it wraps.
        module = value.__globals__.get("__name__") if kind is FunctionType else value.__module__
        if module is None and kind is BuiltinFunctionType:
            return None  # It is a method, and is copied with its object.
        # A library's closure, such as SB3's `get_schedule_fn` makes, may hold the live schedule.
        is_closure = kind is FunctionType and value.__closure__
        if module == __name__ or (_computes(module) and not is_closure) or kind is EnumType:
            return "shared"
        return "absent" if kind is BuiltinFunctionType or _is_out_of_bounds(module) else None
    foreign = any(_is_out_of_bounds(base.__module__) for base in kind.__mro__)
    return "absent" if foreign or issubclass(kind, Iterator) else None


def _computes(module: str | None) -> bool:
    name = f"{module}."
    return name.startswith(_COMPUTING) and not name.startswith(_RUNNING[:2])


def _is_out_of_bounds(module: str | None) -> bool:
    name = f"{module}."
    standard = name.partition(".")[0] in sys.stdlib_module_names and module != "__main__"
    return (standard or name.startswith(_RUNNING)) and not _computes(module)


def _imported(name: str, scope: Any, local: Any, names: Any, level: int) -> ModuleType:
    if level or name not in sys.modules:
        raise OutOfBounds
    return sys.modules[name if names else name.partition(".")[0]]


def _same(value: Any) -> Any:
    return value


def _blank_function(code: CodeType, scope: dict[str, Any]) -> FunctionType:
    return FunctionType(code, scope, closure=tuple(CellType() for _ in code.co_freevars))


def _fill_function(function: Any, state: tuple[Any, ...]) -> None:
    used, function.__defaults__, function.__kwdefaults__, attributes, cells = state
    function.__globals__.update(used)
    vars(function).update(attributes)
    for cell, source in zip(function.__closure__ or (), cells or (), strict=True):
        cell.cell_contents = source.cell_contents
