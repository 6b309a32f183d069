"""Everything in Python that a trace took for granted, in a form that is quick to check.

The walk starts at the modules that a function uses. Code from the libraries in `_TRUSTED` depends
only on its arguments and its module's attributes. For any other code, the globals, closure
variables and class attributes that it names are walked too.
"""

import dis
import enum
import sys
import types
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from operator import attrgetter, call, is_
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from pg_plugins.tracing.builder import storage
from pg_plugins.tracing.errors import Untraceable

MAX_OBJECTS = 20_000
MAX_ARRAY_BYTES = 2**20

_TRUSTED = {"torch", "numpy", "tensordict", "torchrl", "stable_baselines3", "sb3_contrib"}
_TRUSTED |= {"gymnasium", "pg_plugins", "einops", "builtins", "math", "operator", "_operator"}
_TRUSTED |= {"abc", "collections", "contextlib", "dataclasses", "functools", "itertools", "typing"}
_TRUSTED |= {"typing_extensions"}
_IMPURE_NAMES = {"print", "open", "input", "random", "globals", "eval", "exec"}
_IMMUTABLE = (
    type(None),
    bool,
    int,
    float,
    complex,
    str,
    bytes,
    range,
    slice,
    enum.Enum,
    np.generic,
)
_IMMUTABLE += (type(...), np.dtype, np.ufunc, torch.dtype, torch.device, torch.finfo)  # type: ignore[assignment]
_INERT_PACKAGES = ("gymnasium.spaces", "torch.optim", "typing", "tensordict._td")
_FORWARD_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_BACKWARD_HOOKS = ("_backward_hooks", "_backward_pre_hooks")
_MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"_parameters", "_buffers", "_modules"}
_gradient_flags = attrgetter("requires_grad", "_backward_hooks", "_post_accumulate_grad_hooks")


class Snapshot:
    """Raises `Untraceable` if `roots` hold something whose changes cannot be seen.

    Args:
        gradients: whether the function differentiates, so that frozen layers matter.
        ignored: attributes of plain objects that the function sets before it reads them.
        unused: what `roots` hold and the function never reaches.
    """

    def __init__(
        self,
        roots: Iterable[Any],
        gradients: bool,
        ignored: Collection[str],
        unused: Iterable[Any] = (),
    ) -> None:
        self._gradients, self._ignored = gradients, ignored
        self._hook_names = _FORWARD_HOOKS + (_BACKWARD_HOOKS if gradients else ())
        self._seen = {id(item): item for item in unused}
        self._empty: list[Any] = []  # containers that must stay empty,
        self._containers: list[Any] = []  # ones that must stay equal,
        self._getters: list[Callable[[], Any]] = []  # calls that must give the same object,
        self._probes: list[Callable[[], Any]] = []  # and ones that must give an equal one
        self._tensors: list[Tensor] = []
        self._modules: list[nn.Module] = []

        if torch.is_autocast_enabled("cpu") or torch.is_anomaly_enabled():
            raise Untraceable("autocast or anomaly detection is on")
        self._probes += [partial(torch.is_autocast_enabled, "cpu"), torch.is_anomaly_enabled]
        for name in self._hook_names:
            self._hooks(getattr(torch_module, f"_global{name}"), "every module")
        for root in roots:
            self._visit(root, foreign=False)

        self.storages = set(map(storage, self._tensors))
        # Held so that no new tensor can take the address of one that was replaced.
        self._memory = [tensor.untyped_storage() for tensor in self._tensors]
        self._kinds = list(map(type, self._modules))
        self._copies = [container.copy() for container in self._containers]
        self._objects = list(map(call, self._getters))
        self._readings = list(map(call, self._probes))
        self._seen.clear()

    def holds(self) -> bool:
        try:
            return (
                self._containers == self._copies
                and not any(self._empty)
                and list(map(type, self._modules)) == self._kinds
                and list(map(call, self._probes)) == self._readings
                and all(map(is_, map(call, self._getters), self._objects))
            )
        except (RuntimeError, ValueError):  # comparing a replaced tensor or array with the old one
            return False

    def gradients(self) -> list[Tensor | None]:
        return [tensor.grad for tensor in self._tensors if tensor.is_leaf]

    def _visit(self, item: Any, foreign: bool) -> None:
        """`foreign` says that code from outside the trusted libraries can reach `item`."""
        if isinstance(item, _IMMUTABLE) or id(item) in self._seen:
            return
        self._seen[id(item)] = item
        if len(self._seen) > MAX_OBJECTS:
            raise Untraceable("it can reach too much Python state to check")
        kind = type(item)
        if isinstance(item, Tensor):
            self._tensor(item)
        elif isinstance(item, nn.Module):
            self._module(item)
        elif isinstance(item, (dict, list, set, deque)):
            self._container(item)
            if foreign and isinstance(item, dict) and len(item) > 1:
                self._probes.append(partial(list, item))  # equal dicts can differ in order
            self._visit_all(item.values() if isinstance(item, dict) else item, foreign)
        elif isinstance(item, (tuple, frozenset)):
            self._visit_all(item, foreign)
        elif isinstance(item, type):
            self._class(item)
        elif isinstance(item, types.FunctionType):
            self._function(item)
        elif isinstance(item, types.MethodType):
            self._visit_all((item.__func__, item.__self__), foreign)
        elif isinstance(item, partial):
            self._visit_all((item.func, item.args, item.keywords), foreign)
        elif isinstance(item, (staticmethod, classmethod)):
            self._visit(item.__func__, foreign)
        elif isinstance(item, property):
            self._visit(item.fget, foreign)
        elif isinstance(item, np.ndarray) and item.nbytes <= MAX_ARRAY_BYTES:
            self._probes.append(item.tobytes)
        elif isinstance(item, types.ModuleType) and _trusted(item.__name__):
            pass
        elif isinstance(item, types.BuiltinFunctionType) and _trusted(item.__module__):
            self._visit(item.__self__ if item.__module__ is None else None, foreign)
        elif kind.__module__.startswith(_INERT_PACKAGES) or isinstance(item, torch.optim.Optimizer):
            pass
        elif _is_plain_object(item):
            self._object(item, foreign or not _trusted(kind.__module__))
        elif foreign:
            name = getattr(item, "__name__", kind.__name__)
            raise Untraceable(f"it can use `{name}`, whose state cannot be checked")

    def _visit_all(self, items: Iterable[Any], foreign: bool) -> None:
        for item in list(items):
            self._visit(item, foreign)

    def _container(self, container: Any) -> None:
        (self._containers if container else self._empty).append(container)
        # A tensor of one element can compare equal to the one that replaces it.
        for key, item in container.items() if isinstance(container, dict) else enumerate(container):
            if isinstance(item, Tensor) and item.numel() == 1 and not isinstance(container, set):
                read = container.get if isinstance(container, dict) else container.__getitem__
                self._getters.append(partial(read, key))

    def _tensor(self, tensor: Tensor) -> None:
        if nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided:
            raise Untraceable("it has a lazy or sparse tensor")
        self._tensors.append(tensor)
        layout = tensor.is_contiguous if tensor.is_contiguous() else tensor.stride
        self._probes += [tensor.data_ptr, tensor.numel, layout]
        if self._gradients:
            if tensor._backward_hooks or tensor._post_accumulate_grad_hooks:
                raise Untraceable("a parameter has a hook")
            self._probes.append(partial(_gradient_flags, tensor))
            self._empty += [hooks for hooks in _gradient_flags(tensor)[1:] if hooks is not None]

    def _hooks(self, hooks: dict[int, Any], owner: str) -> None:
        # TorchRL gives every loss a hook of its own, which only warns about target networks.
        if any(getattr(h, "__module__", "") != "torchrl.objectives.common" for h in hooks.values()):
            raise Untraceable(f"there is a hook on {owner}")
        self._container(hooks)

    def _module(self, module: nn.Module) -> None:
        kind, attributes = type(module), vars(module)
        if isinstance(module, torch.jit.ScriptModule) or "_orig_mod" in module._modules:
            raise Untraceable(f"a {kind.__name__} is compiled already")
        for name in self._hook_names:
            self._hooks(attributes[name], f"a {kind.__name__}")
        self._container(attributes)
        self._modules.append(module)
        self._visit(kind, foreign=False)
        values = [value for name, value in attributes.items() if name not in _MODULE_INTERNALS]
        self._visit_all(values, foreign=not _trusted(kind.__module__))

    def _object(self, item: Any, foreign: bool) -> None:
        attributes = vars(item)
        self._visit(type(item), foreign)
        if not _trusted(type(item).__module__):
            self._probes.append(lambda: len(attributes.keys() - self._ignored))
        self._names(attributes, attributes.keys() - self._ignored, foreign)

    def _names(self, namespace: Any, names: Iterable[str], foreign: bool = True) -> None:
        for name in names:
            self._getters.append(partial(namespace.get, name))
            self._visit(namespace.get(name), foreign)

    def _class(self, kind: type) -> None:
        for base in () if issubclass(kind, torch.optim.Optimizer) else kind.__mro__:
            members = vars(base)
            if _trusted(base.__module__):  # but users patch libraries
                patched = [name for name, member in members.items() if _is_foreign_code(member)]
                own = ["forward"] if "forward" in members and base is not nn.Module else []
                self._names(members, {*patched, *own})
                continue
            if issubclass(base, torch.autograd.Function):
                raise Untraceable(f"{base.__name__} has a backward pass of its own")
            self._probes.append(members.__len__)
            names = [name for name in members if not name.startswith(("__", "_abc_"))]
            names += [
                name for name in ("__call__", "__getattr__", "__getitem__") if name in members
            ]
            self._names(members, names)

    def _function(self, function: types.FunctionType) -> None:
        foreign = not _trusted(function.__globals__.get("__name__"))
        for cell in function.__closure__ or ():
            if foreign:
                self._getters.append(partial(getattr, cell, "cell_contents"))
            self._visit(cell.cell_contents if cell != types.CellType() else None, foreign)
        if not foreign:
            return
        names = set(_names_in(function.__code__))
        if impure := names & _IMPURE_NAMES:
            raise Untraceable(f"{function.__qualname__} uses `{min(impure)}`")
        if "IMPORT_NAME" in {step.opname for step in dis.get_instructions(function)}:
            raise Untraceable(f"{function.__qualname__} imports a module")
        for name in ("__defaults__", "__kwdefaults__", "__dict__"):
            self._getters.append(partial(getattr, function, name))
            self._visit(getattr(function, name), foreign)
        self._globals(function.__globals__, names, set())

    def _globals(self, namespace: dict[str, Any], names: set[str], entered: set[int]) -> None:
        """Walk what `names` can mean in a namespace, and in the user's modules inside it."""
        entered.add(id(namespace))
        for name in names & namespace.keys():
            value = namespace[name]
            if not isinstance(value, types.ModuleType) or _trusted(value.__name__):
                self._names(namespace, [name])
                continue
            self._getters.append(partial(namespace.get, name))
            if id(vars(value)) not in entered:
                self._globals(vars(value), names, entered)


def _trusted(module_name: str | None) -> bool:
    name = module_name or "builtins"
    return name.partition(".")[0] in _TRUSTED and not name.startswith("numpy.random")


def _is_foreign_code(item: Any) -> bool:
    """Whether a member of a library's class is a patch. Python's own decorators make none."""
    if not isinstance(item, types.FunctionType):
        return False
    home = item.__globals__.get("__name__")
    if home in sys.stdlib_module_names:
        return _is_foreign_code(getattr(item, "__wrapped__", None))
    return not _trusted(home)


def _is_plain_object(item: Any) -> bool:
    """Whether all of an object's state is in its `__dict__`: no slots, and no fields in C."""
    return hasattr(item, "__dict__") and type(item).__basicsize__ <= _Plain.__basicsize__


class _Plain:
    pass


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)
