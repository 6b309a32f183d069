"""Builds what a parsed pickle describes, from allowed parts only."""

import io
from enum import EnumType
from functools import partial
from typing import Any

import numpy as np
import torch
from tensordict.nn import TensorDictModule
from torchrl.data import TensorSpec

from pg_plugins.sb3.checkpoints import allowed, values
from pg_plugins.sb3.checkpoints.parsing import Name, Node, Parser, Untrusted
from pg_plugins.sb3.checkpoints.weights import load_storage

_CLASS_BY_VALUE = Name("cloudpickle.cloudpickle", "_make_skeleton_class")
_FUNCTION_BY_VALUE = Name("cloudpickle.cloudpickle", "_make_function")
_BUILTIN_TYPE = Name("cloudpickle.cloudpickle", "_builtin_type")
_CONTAINERS = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}


class Unpickler:
    """Reads the pickles of one file. Raises `Untrusted` for anything off the allow-list."""

    def __init__(self) -> None:
        self._parser = Parser()
        self._built: dict[Node, Any] = {}

    def value(self, pickled: bytes) -> Any:
        return self._build(self._parser.parse(io.BytesIO(pickled)))

    def function(self, pickled: bytes) -> Any:
        """The program's function of the same name as the pickled one."""
        root = self._parser.parse(io.BytesIO(pickled))
        return allowed.own_function(self._find(root))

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
        if value.target == _FUNCTION_BY_VALUE:
            code, namespace, name, _, closure = value.args
            if closure or any(isinstance(arg, str) and "<locals>" in arg for arg in code.args):
                raise Untrusted(f"holds the code of the local function {name}")
            return allowed.find(Name(_get(namespace, "__name__"), name))
        raise Untrusted("holds a computed class or function")

    def _restore(self, node: Node) -> Any:
        cls = allowed.restorable(self._find(node.target))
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
        if isinstance(target, Node):
            return self._spec_method(node)
        if str(target) in values.CALLS:
            built = [str(arg) if _is_argument(arg) else self._build(arg) for arg in args]
            return values.CALLS[str(target)](self._build(node.state), *built)
        if target == Name("torch.storage", "_load_from_bytes"):
            return load_storage(args[0], self._parser)
        if target == Name("functools", "partial"):
            return self._partial(*node.state.items[:3])
        if target == Name("builtins", "getattr") and _is_torch_function(args[0]):
            return allowed.referable(allowed.find(Name("torch", args[1])))
        if isinstance(enum := allowed.find(target), EnumType):
            return {member.value: member for member in enum}[self._build(args[0])]
        raise Untrusted(f"calls {target}")

    def _partial(self, function: Any, args: Node, keywords: Node) -> partial[Any]:
        """A sampled schedule, or an allowed class with some settings filled in."""
        built = np.interp if function == Name("numpy", "interp") else self._build(function)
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


def _is_torch_function(owner: Any) -> bool:
    return owner == Name(torch._C._VariableFunctionsClass.__module__, "_VariableFunctionsClass")
