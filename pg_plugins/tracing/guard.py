"""Checks quickly that everything a recording took for granted is still true.

That is the attributes of the objects whose library methods ran, the memory of the tensors that
were read, and what the names in that code stand for. Islands need no guard, since they really run.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Set
from functools import partial
from itertools import count
from operator import call, is_
from types import ModuleType
from typing import Any

import numpy as np
import torch
from tensordict.nn.probabilistic import interaction_type
from torch import Tensor, nn
from torchrl.modules import recurrent_mode

from pg_plugins import _torch
from pg_plugins._torch import BUFFERS, CHILDREN, PARAMETERS, dict_version, gradient_hooks_of
from pg_plugins.compiler.ir import storage
from pg_plugins.tracing import known
from pg_plugins.tracing.errors import Untraceable
from pg_plugins.tracing.islands import hook_tables
from pg_plugins.tracing.observer import Observer
from pg_plugins.tracing.patches import Patch
from pg_plugins.tracing.snapshot import Container, Slot, is_dense, reachable

_IMMUTABLE_TYPE = 1 << 8  # A class with this flag is written in C, and cannot be patched.
_MACHINERY = ("torch._", "torch.compiler", "torch.fx", "torch.overrides", "torch.utils._")
# Python looks these up without any code naming them.
_SPECIAL_METHODS = {name for kind in (Tensor, nn.Sequential) for name in dir(kind) if "__" in name}
# Each tells whether torch is in a mode in which its operators do other than what a replay does.
SPECIAL_MODES: tuple[Callable[[], Any], ...] = (
    partial(torch.is_autocast_enabled, "cpu"),
    torch.is_anomaly_enabled,
    _torch.count_dispatch_modes,
    _torch.saved_tensor_hooks,
)
_TICKS = count()
_CLOCKS: tuple[dict[None, int], ...] = ({}, {})


class Guard:
    """Takes in recordings over the modules in `roots`, and `holds` while all are still valid.

    Frozen layers and gradient hooks matter only with `gradients`. `ignored` attributes never do.
    """

    def __init__(self, roots: Iterable[Any], gradients: bool, ignored: Collection[str]) -> None:
        self._roots, self._gradients, self._ignored = roots, gradients, {*ignored}
        modules = (vars(x) for x in roots if isinstance(x, nn.Module))
        self._patched = [x for x in modules if any(isinstance(y, Patch) for y in x.values())]
        self._names = {*_SPECIAL_METHODS}  # The names in the library code that ran.
        self._own_names: set[str] = set()  # Those in the traced function, if it is no library's.
        self._owners: set[int] = set()
        self._read: set[int] = set()
        self._islands: dict[int, Any] = {}
        self._namespaces: dict[int, dict[str, Any]] = {}  # Those of Python modules and classes.

    def add(self, observer: Observer, read: Set[int], islands: Any, changed: list[Slot]) -> None:
        """Guards one more recording, which `read` some storages and called some objects as islands.

        Raises `Untraceable` if what those islands have `changed` makes a recording out of date.
        """
        self._names.update(*({x.co_name, *known.names_in(x)} for x in observer.code))
        self._own_names.update(*map(known.names_in, observer.own_code))
        self._owners.update(observer.owners)
        self._read.update(read)
        self._islands |= {id(module): module for module in islands}
        self._namespaces |= {id(namespace): namespace for namespace in _namespaces(observer)}
        self._collect()
        self._remember()
        names = {id(check.namespace): check.names for check in self._attributes}
        whole = set(map(id, self._containers))
        whole -= {id(table) for module in self._islands.values() for table in hook_tables(module)}
        affected = (id(x) in whole or key in names.get(id(x), ()) for x, key in changed)
        if self._read - self._memory.keys() or any(affected):
            raise Untraceable("an island changes what library code uses")

    def _collect(self) -> None:
        """Finds what must be checked."""
        self._attributes: list[_NameCheck] = []
        self._used_modules: list[nn.Module] = []
        self._tensors: list[Tensor] = []
        self._containers: list[Any] = []  # These must stay equal.
        self._getters: list[Callable[[], Any]] = []  # These must give the very same object.
        self._probes: list[Callable[[], Any]] = [  # These must give an equal one.
            *(*SPECIAL_MODES, _torch.count_function_modes, torch.get_default_dtype),
            *(mode for mode in (interaction_type, recurrent_mode) if mode.__name__ in self._names),
        ]
        self._memory: dict[int, Any] = {}  # Held, so that no new tensor gets one's address.
        # An island whose hook is removed may not need to be one any more.
        island_hooks = [table for x in self._islands.values() for table in hook_tables(x)]
        self._containers += _torch.GLOBAL_MODULE_HOOKS + island_hooks
        for item in reachable(self._roots, self._used_attributes):
            if isinstance(item, Container):
                self._containers.append(item)
                self._watch_lone_numbers(item)
            elif isinstance(item, np.ndarray):
                self._probes.append(item.tobytes)
            elif self._was_read(item):
                self._memory[storage(item)] = item.untyped_storage()
                self._tensors.append(item)
                self._probes.append(item.data_ptr)
                hooks = gradient_hooks_of(item) if self._gradients else ()
                self._containers += [table for table in hooks if table is not None]

    def _remember(self) -> None:
        """Notes the present state of what must be checked."""
        # A busy dict changes at every call. It is kept out of the count that `_dict_changes` gives.
        busy = set(map(id, [*map(vars, self._islands.values()), *self._patched]))
        busy |= {id(x.namespace) for x in self._attributes if self._ignored & x.namespace.keys()}
        self._busy = [x for x in self._attributes if id(x.namespace) in busy]
        self._quiet = [x for x in self._attributes if id(x.namespace) not in busy]
        self._quiet_dicts = [x.namespace for x in self._quiet]
        self._quiet_copies = [x.copy() for x in self._quiet_dicts]
        tables = [x for x in self._containers if isinstance(x, dict)]
        self._tables, self._empty_tables = [x for x in tables if x], [x for x in tables if not x]
        self._table_copies = [x.copy() for x in self._tables]
        for each in (*self._quiet_dicts, *tables):
            dict_version(each)  # From now on, its changes are counted.
        names = self._names - {_torch.VALIDATE_ARGS}  # Every recording changes that for a while.
        self._definitions = [_NameCheck(x, names) for x in self._namespaces.values()]
        self._versions = list(map(dict_version, self._namespaces.values()))
        self._seen = _dict_changes()

        with torch.inference_mode(False):
            self._layouts = _torch.LayoutCheck(*self._tensors)
        self._trained = [x for x in self._tensors if self._gradients and x.requires_grad]
        self._hooks = list(map(gradient_hooks_of, self._trained))
        self._sequences = [x for x in self._containers if not isinstance(x, dict)]
        self._sequence_copies = [x.copy() for x in self._sequences]
        self._kinds = list(map(type, self._used_modules))
        self._objects = list(map(call, self._getters))
        self._readings = list(map(call, self._probes))

    def _used_attributes(self, item: Any) -> Iterator[Any]:
        """Guards the attributes that the replayed code may have read, and gives their values."""
        namespaces = [own := vars(item)]
        if isinstance(item, nn.Module):
            # The traced function's own code may have read anything that it names.
            may_be_named = self._own_names and id(item) not in self._islands
            if not (id(item) in self._owners or may_be_named):
                yield from filter(self._is_used, own[CHILDREN].values())
                return
            self._used_modules.append(item)
            namespaces += [own[BUFFERS]] if own[BUFFERS] else []
            yield own[PARAMETERS]
        named = (self._names & known.library_names(type(item).__mro__)) | self._own_names
        for namespace in namespaces:
            used = {name for name, value in namespace.items() if self._is_used(value)}
            names = (named | used | {CHILDREN}) - self._ignored
            self._attributes.append(_NameCheck(namespace, names))
            self._watch_lone_numbers(namespace)
            yield from (x for name, x in namespace.items() if name in names and name != BUFFERS)

    def _is_used(self, value: Any) -> bool:
        return self._was_read(value) or (isinstance(value, nn.Module) and id(value) in self._owners)

    def _was_read(self, item: Any) -> bool:
        return is_dense(item) and storage(item) in self._read

    def _watch_lone_numbers(self, container: Any) -> None:
        """A tensor of one element can equal the one that replaces it, so check its identity."""
        is_dict = isinstance(container, dict)
        for key, item in container.items() if is_dict else enumerate(container):
            if self._was_read(item) and item.numel() == 1 and not isinstance(container, set):
                get = container.get if is_dict else container.__getitem__
                self._getters.append(partial(get, key))

    def holds(self) -> bool:
        try:
            return (
                (_dict_changes() == self._seen or self._quiet_dicts_hold())
                and list(map(call, self._probes)) == self._readings
                and (self._layouts.check(*self._tensors) or self._layouts_hold_in_inference())
                and (not self._trained or [*map(gradient_hooks_of, self._trained)] == self._hooks)
                and list(map(type, self._used_modules)) == self._kinds
                and all(map(_NameCheck.holds, self._busy))
                and self._sequences == self._sequence_copies
                and all(map(is_, map(call, self._getters), self._objects))
            )
        except RuntimeError, ValueError:  # A replaced tensor or array cannot be compared.
            return False

    def _quiet_dicts_hold(self) -> bool:
        """Checks the dicts that seldom change, each in the quickest way that may clear it."""
        now = _dict_changes()
        try:
            are_equal = self._quiet_dicts == self._quiet_copies
        except Exception:  # A user's new value, such as an array, may refuse to be compared.
            are_equal = False
        if not are_equal:
            if not all(map(_NameCheck.holds, self._quiet)):
                return False
            self._quiet_copies = [x.copy() for x in self._quiet_dicts]
        if (versions := list(map(dict_version, self._namespaces.values()))) != self._versions:
            compared = zip(self._definitions, versions, self._versions, strict=True)
            if not all(check.holds() for check, new, old in compared if new != old):
                return False
        if any(self._empty_tables) or self._tables != self._table_copies:
            return False
        self._versions, self._seen = versions, now
        return True

    def _layouts_hold_in_inference(self) -> bool:
        """Torch's check of tensors' layouts always fails in inference mode, so leave that mode."""
        with torch.inference_mode(False):
            return self._layouts.check(*self._tensors)


class _NameCheck:
    """Checks that each of some `names` in a dict keeps its value, or stays absent."""

    def __init__(self, namespace: dict[str, Any], names: Set[str]) -> None:
        self.namespace, self.names = namespace, names
        self._present = [name for name in namespace if name in names]
        self._values = [namespace[name] for name in self._present]
        self._absent = frozenset(names).difference(self._present)

    def holds(self) -> bool:
        values = list(map(self.namespace.get, self._present))
        return values == self._values and self._absent.isdisjoint(self.namespace)


def _dict_changes() -> int:
    """A number that moves whenever any dict changes that has ever been given to `dict_version`.

    Torch numbers the changes to all those dicts in one series. This reads that series by changing
    a dict of its own, and subtracts its own changes. It alternates between two dicts, so that if
    torch ever numbered each dict apart, the result would move and the full check would run.
    """
    tick = next(_TICKS)
    clock = _CLOCKS[tick & 1]
    clock[None] = tick
    return dict_version(clock) - tick


def _namespaces(observer: Observer) -> Iterator[dict[str, Any]]:
    """The dicts in which the library code that ran looked up its functions and methods."""
    for code, namespace in observer.code.items():
        if _is_public(namespace.get("__name__")):
            names, reached = set(code.co_names), [namespace]
            for each in reached:  # This goes from the code's globals to `torch`, then `torch.nn`.
                found = (each[name] for name in names & each.keys())
                modules = [vars(x) for x in found if isinstance(x, ModuleType)]
                reached += [x for x in modules if not any(x is y for y in reached)]
            yield from (each for each in reached if _is_public(each.get("__name__")))
    kinds = {x if isinstance(x, type) else type(x) for x in observer.owners.values()}
    for base in {base for kind in (*kinds, Tensor) for base in kind.__mro__}:
        is_internal = known.is_known_module(base.__module__) and not _is_public(base.__module__)
        if not (is_internal or base.__flags__ & _IMMUTABLE_TYPE):
            yield known.members_of(base)


def _is_public(module_name: Any) -> bool:
    """Whether it is a library's module, and not part of the machinery behind torch's operators."""
    return known.is_library(module_name) and not module_name.startswith(_MACHINERY)
