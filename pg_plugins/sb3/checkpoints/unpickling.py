"""Builds what a parsed pickle describes, from allowed parts only."""

import io
from collections.abc import Callable, Mapping
from enum import Enum, EnumType
from functools import partial
from typing import Any

import numpy as np
from tensordict.nn import TensorDictModule
from torchrl.data import TensorSpec

from pg_plugins.sb3.checkpoints import allowed, values
from pg_plugins.sb3.checkpoints.parsing import Name, Node, Parser, Untrusted
from pg_plugins.sb3.checkpoints.weights import load_storage

_CLASS_BY_VALUE = Name("cloudpickle.cloudpickle", "_make_skeleton_class")
_ENUM_BY_VALUE = Name("cloudpickle.cloudpickle", "_make_skeleton_enum")
_FUNCTION_BY_VALUE = Name("cloudpickle.cloudpickle", "_make_function")
_BUILTIN_TYPE = Name("cloudpickle.cloudpickle", "_builtin_type")
_TORCH_FUNCTIONS = Name("torch._C", "_VariableFunctionsClass")
_PARTIAL = Name("functools", "partial")
_SAMPLED: dict[Name, Any] = {
    Name("numpy", "interp"): np.interp,
    Name("numpy", "polyval"): np.polyval,
}
_CONTAINERS = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}


class Unpickler:
    """Reads the pickles of one file. Raises `Untrusted` for anything off the allow-list."""

    def __init__(self) -> None:
        self._parser = Parser()
        self._built: dict[Node, Any] = {}

    def value(self, pickled: bytes) -> Any:
        return self._build(self._parser.parse(io.BytesIO(pickled)))

    def with_functions(self, pickled: bytes, stand_in: Callable[[Untrusted], Any]) -> Any:
        """As `value`, but it or, in a dict, its values may be functions of the program's."""
        root = self._parser.parse(io.BytesIO(pickled))
        if not (isinstance(root, Node) and root.kind == "dict"):
            return self._function_or_value(root, stand_in)
        built = {}
        for key, item in zip(map(self._build, root.items[::2]), root.items[1::2], strict=True):
            is_class = str(key).endswith("_class")  # It would be called with the file's arguments.
            built[key] = self._build(item) if is_class else self._function_or_value(item, stand_in)
        return built

    def _function_or_value(self, value: Any, stand_in: Callable[[Untrusted], Any]) -> Any:
        target = value.target if isinstance(value, Node) else None
        named = isinstance(value, Name) or target == _FUNCTION_BY_VALUE
        try:
            if named and allowed.is_own_function(found := self._find(value)):
                return found
            return self._build(value)
        except Untrusted as error:
            if named or target == _PARTIAL:
                return stand_in(error)
            raise

    def _build(self, value: Any) -> Any:
        if not isinstance(value, Name | Node):
            return value
        if isinstance(value, Name) or value.target in (_CLASS_BY_VALUE, _FUNCTION_BY_VALUE):
            return allowed.referable(self._find(value))
        if value not in self._built:
            self._built[value] = self._build_node(value)
        return self._built[value]

    def _build_node(self, node: Node) -> Any:
        if node.kind == "new":
            return self._restore(node)
        items = [self._build(item) for item in node.items]
        if node.kind in _CONTAINERS:
            return _CONTAINERS[node.kind](items)
        built = {} if node.kind == "dict" else self._call(node)
        if isinstance(built, dict):
            built.update(zip(items[::2], items[1::2], strict=True))
        elif items:
            built.extend(items)
        return built

    def _find(self, value: Any) -> Any:
        """The program's class or function that `value` names, not yet checked."""
        if isinstance(value, Name):
            return allowed.find(value)
        if value.target == _CLASS_BY_VALUE:
            _, name, _, namespace, tracker_id, _ = value.args
            return allowed.find_by_value(Name(_get(namespace, "__module__"), name), tracker_id)
        if value.target == _ENUM_BY_VALUE:
            _, name, _, _, module, tracker_id, _ = value.args
            return allowed.find_by_value(Name(module, name), tracker_id)
        if value.target == _FUNCTION_BY_VALUE:
            code, namespace, *_, closure = value.args
            # The code's name, and from Python 3.11 on its qualified name.
            name = [arg for arg in code.args[11:13] if isinstance(arg, str)][-1]
            if closure or "<" in name:
                raise Untrusted(f"holds the code of the function {name}")
            return allowed.find(Name(_get(namespace, "__name__"), name))
        raise Untrusted("holds a computed class or function")

    def _restore(self, node: Node) -> Any:
        cls = self._find(node.target)
        if isinstance(cls, type) and issubclass(cls, tuple) and hasattr(cls, "_fields"):
            return tuple.__new__(cls, map(self._build, node.args))
        allowed.restorable(cls)
        if node.args or node.items:
            raise Untrusted(f"passes arguments to {cls.__name__}")
        instance = self._built[node] = cls.__new__(cls)
        state = self._build(node.state) or {}
        if isinstance(instance, TensorDictModule) and state.get("method") is not None:
            raise Untrusted("chooses the method that a TensorDictModule calls")
        getattr(instance, "__setstate__", vars(instance).update)(state)
        return instance

    def _call(self, node: Node) -> Any:
        target, args = node.target, node.args
        if isinstance(target, Node) and target.target != _ENUM_BY_VALUE:
            return self._spec_method(node)
        if str(target) in values.CALLS:
            built = [str(arg) if _is_argument(arg) else self._build(arg) for arg in args]
            return values.CALLS[str(target)](self._build(node.state), *built)
        if target == Name("torch.storage", "_load_from_bytes"):
            return load_storage(args[0], self._parser)
        if target == _PARTIAL:
            return self._partial(*node.state.items[:3])
        if target == Name("builtins", "getattr") and args[0] == _TORCH_FUNCTIONS:
            return allowed.referable(allowed.find(Name("torch", args[1])))
        if isinstance(enum := self._find(target), EnumType):
            members: Mapping[str, Enum] = enum.__members__
            return {member.value: member for member in members.values()}[self._build(args[0])]
        raise Untrusted(f"calls {target}")

    def _partial(self, function: Any, args: Node, keywords: Node) -> partial[Any]:
        """A sampled schedule, or an allowed class with some settings filled in."""
        built = _SAMPLED[function] if function in _SAMPLED else self._build(function)
        return partial(built, *self._build(args), **(self._build(keywords) or {}))

    def _spec_method(self, node: Node) -> Any:
        """TorchRL's specs keep one of their own methods as an attribute."""
        if node.target.target == _BUILTIN_TYPE and node.target.args == ["MethodType"]:
            function, owner = node.args[0], self._build(node.args[1])
            if isinstance(owner, TensorSpec) and str(function).endswith("._encode_eager"):
                return owner._encode_eager
        raise Untrusted("holds a method, or calls a class of its own")


def _get(mapping: Node, key: str) -> Any:
    return mapping.items[2 * mapping.items[::2].index(key) + 1]


def _is_argument(value: Any) -> bool:
    return isinstance(value, Name) and str(value) in values.ARGUMENTS
