"""Builds what a parsed pickle describes, from allowed parts only."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import EnumType, Flag
from functools import partial
from types import MemberDescriptorType, MethodType
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
from tensordict.nn import TensorDictModule
from torchrl.data import TensorSpec

from pg_plugins.sb3.checkpoints import allowed, functions, values
from pg_plugins.sb3.checkpoints.old_releases import GYM_SPACES
from pg_plugins.sb3.checkpoints.parsing import Name, Node, Parser, Untrusted
from pg_plugins.sb3.checkpoints.weights import load_storage

_CLASS_BY_VALUE = Name("cloudpickle.cloudpickle", "_make_skeleton_class")
_ENUM_BY_VALUE = Name("cloudpickle.cloudpickle", "_make_skeleton_enum")
_FILLED_CLASS = Name("cloudpickle.cloudpickle", "_rehydrate_skeleton_class")  # Up to version 1.4.
_BUILTIN_TYPE = Name("cloudpickle.cloudpickle", "_builtin_type")
_GETATTR = Name("builtins", "getattr")
_TORCH_FUNCTIONS = Name("torch._C", "_VariableFunctionsClass")
_PARTIAL = Name("functools", "partial")
_SAMPLED: dict[Name, Any] = {
    Name("numpy", "interp"): np.interp,
    Name("numpy", "polyval"): np.polyval,
}
_CONTAINERS = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}


class Unpickler:
    """Reads the pickles of one file. Raises `Untrusted` for anything off the allow-list."""

    def __init__(self, file_size: int = 0) -> None:
        self.parser = Parser(file_size)
        self._built: dict[Node, Any] = {}
        self._in_schedule = False
        self._left_out: list[Exception] | None = None

    @contextmanager
    def leaving_out(self, lenient: bool) -> Iterator[list[Exception]]:
        """If `lenient`, an item of a container that cannot be built is None. Gives the reasons."""
        errors: list[Exception] = []
        self._left_out = errors if lenient else None
        try:
            yield errors
        finally:
            self._left_out = None

    def value(self, pickled: bytes) -> Any:
        return self.build(self.parser.parse(io.BytesIO(pickled)))

    def schedule(self, pickled: bytes) -> Any:
        """As `value`, with methods of the program's objects and the functions of old releases."""
        self._in_schedule = True
        try:
            return self.value(pickled)
        finally:
            self._in_schedule = False

    def with_functions(self, pickled: bytes, stand_in: Callable[[Untrusted], Any]) -> Any:
        """As `value`, but it or, in a dict, its values may be functions of the program's."""
        root = self.parser.parse(io.BytesIO(pickled))
        if not (isinstance(root, Node) and root.kind == "dict"):
            return self._function_or_value(root, stand_in)
        built = {}
        for key, item in zip(map(self.build, root.items[::2]), root.items[1::2], strict=True):
            is_class = str(key).endswith("_class")  # It would be called with the file's arguments.
            build = self.build if is_class else partial(self._function_or_value, stand_in=stand_in)
            built[key] = self._item(item, build)
        return built

    def _function_or_value(self, value: Any, stand_in: Callable[[Untrusted], Any]) -> Any:
        target = value.target if isinstance(value, Node) else None
        named = isinstance(value, Name) or functions.read(value)
        try:
            if named and allowed.is_own_function(found := self._find(value)):
                return found
            return self.build(value)
        except Untrusted as error:
            if named or target == _PARTIAL:
                return stand_in(error)
            raise

    def build(self, value: Any) -> Any:
        if not isinstance(value, Name | Node):
            return value
        if isinstance(value, Name) and str(value) in values.CONSTANTS:
            return values.CONSTANTS[str(value)]
        if function := functions.read(value):
            if self._in_schedule:
                return functions.as_schedule(function, self._build_unmeasured)
            return allowed.referable(self._find(value))
        if isinstance(value, Name) or value.target in (_CLASS_BY_VALUE, _FILLED_CLASS):
            return allowed.referable(self._find(value))
        if value not in self._built:
            try:
                self._built[value] = self._build_node(value)
            except Exception:
                self._built.pop(value, None)  # It may be half restored.
                raise
        return self._built[value]

    def _build_unmeasured(self, value: Any) -> Any:
        """The parser passes over a function's closure, so its limits are checked here."""
        return self.build(self.parser.measured(value))

    def _item(self, value: Any, build: Callable[[Any], Any]) -> Any:
        try:
            return build(value)
        except Exception as error:
            if self._left_out is None:
                raise
            self._left_out.append(error)
            return None

    def _build_node(self, node: Node) -> Any:
        if node.kind in _CONTAINERS:
            return _CONTAINERS[node.kind](self._item(item, self.build) for item in node.items)
        make = self._restore if node.kind == "new" else self._call
        built: Any = {} if node.kind == "dict" else make(node)
        items = [self._item(item, self.build) for item in node.items]
        if items and isinstance(built, dict):
            for key, item in zip(items[::2], items[1::2], strict=True):
                built[key] = item
        elif items:
            built.extend(items)
        return built

    def _find(self, value: Any) -> Any:
        """The program's class or function that `value` names, not yet checked."""
        if isinstance(value, Name):
            return allowed.find(value)
        if value.target == _FILLED_CLASS:
            (_, name, *_), members = value.args[0].args, value.args[1]
            return allowed.find_by_value(Name(members.get("__module__"), name), "")
        if value.target == _CLASS_BY_VALUE:
            _, name, _, namespace, tracker_id, _ = value.args
            module = namespace.get("__module__") or "__main__"  # Cloudpickle 1 did not say here.
            return allowed.find_by_value(Name(module, name), tracker_id)
        if value.target == _ENUM_BY_VALUE:
            _, name, _, _, module, tracker_id, _ = value.args
            return allowed.find_by_value(Name(module, name), tracker_id)
        if function := functions.read(value):
            if function.closure or "<" in function.name:
                raise Untrusted(f"holds the code of the function {function.name}")
            return allowed.find(Name(function.module, function.name))
        raise Untrusted("holds a computed class or function")

    def _restore(self, node: Node) -> Any:
        if space := GYM_SPACES.get(str(node.target)):
            return space(lambda name: values.written_out(self.build(node.state.get(name))))
        if node.target == Name("uuid", "UUID"):
            return UUID(int=node.state.get("int"))
        cls = self._find(node.target)
        if isinstance(cls, type) and issubclass(cls, tuple) and hasattr(cls, "_fields"):
            return tuple.__new__(cls, map(self.build, node.args))
        allowed.restorable(cls)
        if node.args or (node.items and not issubclass(cls, dict | list)):
            raise Untrusted(f"passes arguments to {cls.__name__}")
        base: Any = next(base for base in (dict, list, object) if issubclass(cls, base))
        instance = self._built[node] = base.__new__(cls)
        state = values.written_out(self.build(node.state) or {})
        if isinstance(instance, TensorDictModule) and state.get("method") is not None:
            raise Untrusted("chooses the method that a TensorDictModule calls")
        if hasattr(cls, "__setstate__"):
            instance.__setstate__(state)
        else:
            _set_state(instance, state)
        return instance

    def _call(self, node: Node) -> Any:
        target, args = node.target, node.args
        if isinstance(target, Node) and target.target == _BUILTIN_TYPE:
            target = Name("types", target.args[0])
        if isinstance(target, Node) and target.target != _ENUM_BY_VALUE:
            return self._computed_call(target, args)
        if str(target).startswith("itertools.") and not self._in_schedule:
            raise Untrusted("holds an iterator without an end")
        if str(target) in values.CALLS:
            built = [str(arg) if _is_argument(arg) else self.build(arg) for arg in args]
            return values.CALLS[str(target)](self.build(node.state), *built)
        if target == Name("torch.storage", "_load_from_bytes"):
            return load_storage(args[0], self.parser)
        if target == Name("types", "MethodType"):
            return self._method(args[0], self.build(args[1]))
        if target == _PARTIAL:
            return self._partial(*node.state.items[:3])
        if target == _GETATTR and args[0] == _TORCH_FUNCTIONS:
            return allowed.referable(allowed.find(Name("torch", args[1])))
        if target == _GETATTR and isinstance(enum := self._find(args[0]), EnumType):
            return enum.__members__[args[1]]
        if isinstance(enum := self._find(target), EnumType):
            return _member(enum, self.build(args[0]))
        raise Untrusted(f"calls {target}")

    def _partial(self, function: Any, args: Node, keywords: Node) -> partial[Any]:
        """A sampled schedule, or an allowed class with some settings filled in."""
        built = _SAMPLED[function] if function in _SAMPLED else self.build(function)
        return partial(built, *values.written_out(self.build(args)), **(self.build(keywords) or {}))

    def _computed_call(self, target: Node, args: Any) -> Any:
        """A call of something that the pickle first gets from another call."""
        if target.target == _GETATTR and target.args == [Name("zoneinfo", "ZoneInfo"), "_unpickle"]:
            return ZoneInfo(args[0])
        if target.target == Name("builtins", "type") and target.args == [None]:
            return None
        raise Untrusted("calls a class or a method of its own")

    def _method(self, function: Any, owner: Any) -> Any:
        written = functions.read(function)
        name = (written.name if written else str(function)).rpartition(".")[2]
        # TorchRL's specs keep one of their own methods as an attribute.
        if isinstance(owner, TensorSpec) and name == "_encode_eager":
            return owner._encode_eager
        method: Any = getattr(type(owner), name, None)
        if self._in_schedule and allowed.is_own_function(method):
            return MethodType(method, owner)
        raise Untrusted(f"holds the method {name}")


def _set_state(instance: Any, state: Any) -> None:
    """As pickle does it, but past the class's own `__setattr__`."""
    attributes, slots = state if isinstance(state, tuple) else (state, {})
    if attributes:
        vars(instance).update(attributes)
    for name, value in slots.items():
        if not isinstance(getattr(type(instance), name, None), MemberDescriptorType):
            raise Untrusted(f"sets {name}, which is no slot of {type(instance).__name__}")
        object.__setattr__(instance, name, value)


def _member(enum: Any, value: Any) -> Any:
    if issubclass(enum, Flag):  # Flags combine.
        return enum(int(value))
    (member,) = (member for member in enum if member.value == value)
    return member


def _is_argument(value: Any) -> bool:
    return isinstance(value, Name) and str(value) in values.ARGUMENTS
