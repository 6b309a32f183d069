"""Everything in Python that a recording took for granted, in a form that is quick to check.

Only known code is replayed. So that is the attributes of the objects whose known methods ran, the
memory of the tensors that were read, and what the names in that code stand for. What islands use
is not here: they read it afresh.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from operator import attrgetter, call, is_
from types import ModuleType
from typing import Any

import numpy as np
import torch
from tensordict.nn.probabilistic import interaction_type
from torch import Tensor, nn
from torch._C._dynamo.guards import TensorGuards
from torchrl.modules import recurrent_mode

from pg_plugins.compiler.ir import storage
from pg_plugins.tracing.errors import Untraceable
from pg_plugins.tracing.islands import hook_tables
from pg_plugins.tracing.known import is_known_module, is_library, members_of
from pg_plugins.tracing.namespaces import Entries, QuietDicts
from pg_plugins.tracing.observer import Observer
from pg_plugins.tracing.patches import has_patch
from pg_plugins.tracing.survey import (
    Container,
    Slot,
    has_memory,
    library_names,
    names_in,
    reachable,
)

_FIXED_SIZES: Any = {"dynamic_dims_sizes": None, "dynamic_dims_strides": None}
_hooks_of = attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")
_TENSOR_TABLES = ("_parameters", "_buffers")
_IMMUTABLE_TYPE = 1 << 8  # in a class's flags: it is written in C, and cannot be patched
_MACHINERY = ("torch._", "torch.compiler", "torch.fx", "torch.overrides", "torch.utils._")
# Python looks these up without any code naming them.
_SPECIAL_METHODS = {name for kind in (Tensor, nn.Sequential) for name in dir(kind) if "__" in name}
# Under these, torch's operators do something other than what a replay does.
MODES: tuple[Callable[[], Any], ...] = (
    partial(torch.is_autocast_enabled, "cpu"),
    torch.is_anomaly_enabled,
    torch._C._len_torch_dispatch_stack,
    partial(torch._C._autograd._top_saved_tensors_default_hooks, False),
)


class Guard:
    """Takes in one recording after another, and `holds` while each would come out the same.

    Args:
        roots: The modules and tensors that the recorded functions use.
        gradients: Whether they differentiate, so that frozen layers matter.
        ignored: Attributes that known code sets before it reads them.
    """

    def __init__(self, roots: Iterable[Any], gradients: bool, ignored: Collection[str]) -> None:
        self._roots, self._gradients, self._ignored = roots, gradients, {*ignored}
        self._patched = [x for x in roots if isinstance(x, nn.Module) and has_patch(x)]
        self._names = {*_SPECIAL_METHODS}
        self._own_names: set[str] = set()  # those in the traced function, if it is not known code
        self._owners: set[int] = set()
        self._read: set[int] = set()
        self._islands: dict[int, Any] = {}
        self._namespaces: dict[int, dict[str, Any]] = {}  # of Python modules and classes

    def add(self, observer: Observer, read: Iterable[int], islands: Iterable[Any] = ()) -> None:
        """Guard one more recording too.

        Args:
            observer: What it saw of the recording.
            read: The storages that the recorded operators read.
            islands: The objects that were called as islands.
        """
        self._names.update(*map(names_in, observer.code), (x.co_name for x in observer.code))
        self._own_names.update(*map(names_in, observer.own_code))
        self._owners.update(observer.owners)
        self._read.update(read)
        self._islands |= {id(module): module for module in islands}
        self._namespaces |= {id(namespace): namespace for namespace in _namespaces(observer)}
        self._take()

    def require_unaffected(self, changed: Iterable[Slot]) -> None:
        """Raises `Untraceable` if what islands have `changed` makes a recording out of date."""
        names = {id(entries.namespace): entries.names for entries in self._entries}
        whole = set(map(id, self._containers))
        whole -= {id(table) for module in self._islands.values() for table in hook_tables(module)}
        if self._read - self._memory.keys() or any(
            id(container) in whole or key in names.get(id(container), ())
            for container, key in changed
        ):
            raise Untraceable("an island changes what library code uses")

    def holds(self) -> bool:
        try:
            return (
                self._quiet.hold()
                and list(map(call, self._probes)) == self._readings
                and (self._layouts.check(*self._tensors) or self._layouts_hold_in_inference())
                and list(map(_hooks_of, self._trained)) == self._hooks
                and list(map(type, self._modules)) == self._kinds
                and all(map(Entries.hold, self._busy))
                and self._sequences == self._copies
                and all(map(is_, map(call, self._getters), self._objects))
            )
        except RuntimeError, ValueError:  # comparing a replaced tensor or array with the old one
            return False

    def _layouts_hold_in_inference(self) -> bool:
        """Torch's check of sizes, strides, dtypes and `requires_grad` also fails in this mode."""
        with torch.inference_mode(False):
            return self._layouts.check(*self._tensors)

    def _take(self) -> None:
        self._entries: list[Entries] = []
        self._modules: list[nn.Module] = []
        self._tensors: list[Tensor] = []
        self._containers: list[Any] = []  # containers that must stay equal,
        self._getters: list[Callable[[], Any]] = []  # calls that must give the same object,
        self._probes: list[Callable[[], Any]] = [  # and ones that must give an equal one
            *(*MODES, torch._C._len_torch_function_stack, torch.get_default_dtype),
            *(mode for mode in (interaction_type, recurrent_mode) if mode.__name__ in self._names),
        ]
        # Held so that no new tensor can take the address of one that was replaced.
        self._memory: dict[int, Any] = {}
        hooks = [
            table for module in (None, *self._islands.values()) for table in hook_tables(module)
        ]
        for table in hooks:  # An island whose hook is removed need not stay one.
            self._container(table)
        for item in reachable(self._roots, self._used_attributes):
            if isinstance(item, Container):
                self._container(item)
            elif isinstance(item, np.ndarray):
                self._probes.append(item.tobytes)
            elif self._was_read(item):
                self._tensor(item)
        # Other code writes to these dicts at every call, and must not disturb the quiet ones.
        busy = {id(vars(x)) for x in (*self._islands.values(), *self._patched)}
        busy |= {id(x.namespace) for x in self._entries if self._ignored & x.namespace.keys()}
        self._busy = [x for x in self._entries if id(x.namespace) in busy]
        names = self._names - {"_validate_args"}  # which every recording turns off for a while
        quiet = [x for x in self._entries if id(x.namespace) not in busy]
        definitions = [Entries(namespace, names) for namespace in self._namespaces.values()]
        whole = [x for x in self._containers if isinstance(x, dict)]
        self._quiet = QuietDicts(quiet, definitions, whole)
        with torch.inference_mode(False):
            self._layouts = TensorGuards(*self._tensors, **_FIXED_SIZES)
        self._trained = [x for x in self._tensors if self._gradients and x.requires_grad]
        self._hooks = list(map(_hooks_of, self._trained))
        self._sequences = [x for x in self._containers if not isinstance(x, dict)]
        self._copies = [container.copy() for container in self._sequences]
        self._kinds = list(map(type, self._modules))
        self._objects = list(map(call, self._getters))
        self._readings = list(map(call, self._probes))

    def _used_attributes(self, item: Any) -> Iterator[Any]:
        """Guards the attributes that the replayed code may have read, and gives their values."""
        is_module = isinstance(item, nn.Module)
        # The traced function's own code may have read anything that it names.
        may_be_named = self._own_names and id(item) not in self._islands
        if is_module and not (id(item) in self._owners or may_be_named):
            yield from filter(self._is_used, item._modules.values())
            return
        self._modules += [item] * is_module
        named = (self._names.intersection(library_names(item))) | self._own_names
        tables = [item._buffers] if is_module and item._buffers else []
        if is_module:
            yield item._parameters
        for namespace in (vars(item), *tables):
            used = {name for name, value in namespace.items() if self._is_used(value)}
            names = (named | used | {"_modules"}) - self._ignored
            self._entries.append(Entries(namespace, names))
            self._watch_lone_numbers(namespace)
            for name, value in namespace.items():
                if name in names and name not in _TENSOR_TABLES:
                    yield value

    def _is_used(self, value: Any) -> bool:
        return self._was_read(value) or (isinstance(value, nn.Module) and id(value) in self._owners)

    def _was_read(self, item: Any) -> bool:
        return isinstance(item, Tensor) and has_memory(item) and storage(item) in self._read

    def _container(self, container: Any) -> None:
        self._containers.append(container)
        if not isinstance(container, set):
            self._watch_lone_numbers(container)

    def _watch_lone_numbers(self, container: Any) -> None:
        """A tensor of one element can compare equal to the one that replaces it."""
        is_dict = isinstance(container, dict)
        for key, item in container.items() if is_dict else enumerate(container):
            if self._was_read(item) and item.numel() == 1:
                self._getters.append(
                    partial(container.get if is_dict else container.__getitem__, key)
                )

    def _tensor(self, tensor: Tensor) -> None:
        self._memory[storage(tensor)] = tensor.untyped_storage()
        self._tensors.append(tensor)
        self._probes.append(tensor.data_ptr)
        for hooks in _hooks_of(tensor) if self._gradients else ():
            if hooks is not None:
                self._container(hooks)


def _namespaces(observer: Observer) -> Iterator[dict[str, Any]]:
    """Where the known code that ran looked up its functions and methods."""
    for code, namespace in observer.code.items():
        if _is_public(namespace.get("__name__")):
            names, reached = set(code.co_names), [namespace]
            for each in reached:  # such as `torch`, and then `torch.nn`
                found = (each[name] for name in names & each.keys())
                modules = [vars(x) for x in found if isinstance(x, ModuleType)]
                reached += [x for x in modules if not any(x is y for y in reached)]
            yield from (each for each in reached if _is_public(each.get("__name__")))
    kinds = {x if isinstance(x, type) else type(x) for x in observer.owners.values()}
    for base in {base for kind in (*kinds, Tensor) for base in kind.__mro__}:
        is_internal = is_known_module(base.__module__) and not _is_public(base.__module__)
        if not (is_internal or base.__flags__ & _IMMUTABLE_TYPE):
            yield members_of(base)


def _is_public(module_name: Any) -> bool:
    """Whether it is a library's module, and not part of the machinery behind torch's operators."""
    return is_library(module_name) and not module_name.startswith(_MACHINERY)
