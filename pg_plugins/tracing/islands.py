"""Which calls are islands: opaque steps of a program, in which the foreign code really runs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from types import FrameType, FunctionType
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as torch_module

from pg_plugins.tracing.known import foreign_methods
from pg_plugins.tracing.observer import owner_of
from pg_plugins.tracing.patches import CALL, unpatched

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
Key = tuple[int, str]


@dataclass(eq=False)
class Island:
    """A method of an object, and why it must really run.

    Attributes:
        shortcuts: Stand-ins for the known parts that it may call, which replay them.
        inner_plans: Each shortcut's plans.
    """

    owner: Any
    method: str
    reason: str
    shortcuts: Any = field(default=None, repr=False)
    inner_plans: Sequence[Any] = ()

    @property
    def key(self) -> Key:
        return id(self.owner), self.method


class Islands:
    """The islands among some objects. Most show in their classes and hooks; the rest are met."""

    def __init__(self) -> None:
        self.found: dict[Key, Island] = {}
        self._met: dict[Key, Island] = {}
        self._refused: set[Key] = set()  # calls that cannot be cut out
        self._objects: dict[int, Any] = {}

    def find(self, objects: dict[int, Any]) -> None:
        """Look at the objects as they are now."""
        self._objects = objects
        found = {key: island for key, island in self._met.items() if key[0] in objects}
        for item in reversed(objects.values()):  # children first
            parts = foreign_parts(item)
            # Entering an island costs more than a small layer does.
            layers = item if isinstance(item, nn.Sequential) else ()
            inner = [found[key].reason for x in layers if (key := (id(x), CALL)) in found]
            if len(inner) > 1:
                parts.setdefault(CALL, ", ".join(dict.fromkeys(inner)))
            found |= {(id(item), name): Island(item, name, why) for name, why in parts.items()}
        self.found = {key: x for key, x in found.items() if key not in self._refused}

    def refuse(self, island: Island) -> None:
        self._refused.add(island.key)

    def add_around(self, frame: FrameType | None, reason: str) -> bool:
        """Make an island of the nearest call of a module around `frame`, if there is one."""
        while frame := frame and frame.f_back:
            owner, name = owner_of(frame), frame.f_code.co_name
            if id(owner) not in self._objects or not isinstance(owner, nn.Module):
                continue
            if name == "_wrapped_call_impl":
                name = CALL
            elif name.startswith("__") or name in ("forward", "_call_impl"):
                continue
            key = id(owner), name
            is_method = isinstance(getattr(type(owner), name, None), FunctionType)
            if is_method and key not in self._refused and key not in self.found:
                self._met[key] = Island(owner, name, reason)
                return True
        return False

    def name(self, island: Island) -> str:
        """Such as ``policy_net.0 (a hook on Linear)``."""
        place = self._place(island.owner).lstrip(".")
        # A policy is the "module" of whatever wraps it, which says nothing.
        return island.reason if place in ("", "module") else f"{place} ({island.reason})"

    def _place(self, module: Any) -> str:
        for parent in self._objects.values():
            for name, child in vars(parent).get("_modules", {}).items():
                if child is module:
                    return f"{self._place(parent)}.{name}" if name.isdigit() else name
        return ""


def hook_tables(item: Any) -> list[dict[int, Any]]:
    """The dicts that hold a module's hooks, or for None those on every module."""
    if item is None:
        return [getattr(torch_module, f"_global{name}") for name in _HOOKS]
    return [vars(item).get(name, {}) for name in _HOOKS]


def foreign_parts(item: Any) -> dict[str, str]:
    """The methods that hold foreign code, each with a reason."""
    kind = type(item).__name__
    parts = {name: f"{kind}.{name}" for name in foreign_methods(item) if name[:2] != "__"}
    if not isinstance(item, nn.Module):
        return parts
    hooks = [hook for x in (item, None) for table in hook_tables(x) for hook in table.values()]
    # TorchRL gives every loss a hook of its own, which only warns about target networks.
    if any(getattr(hook, "__module__", "") != "torchrl.objectives.common" for hook in hooks):
        parts[CALL] = f"a hook on {kind}"
    elif "forward" in parts:
        parts[CALL] = parts["forward"]
    elif is_compiled(item):
        parts[CALL] = f"{kind} is compiled"
    elif isinstance(item, nn.TransformerEncoder) and item.use_nested_tensor:
        parts[CALL] = "TransformerEncoder drops its padding only when it is not recorded"
    return parts


def is_compiled(module: nn.Module) -> bool:
    is_wrapped = "_orig_mod" in module._modules or bool(unpatched(module, "_compiled_call_impl"))
    return is_wrapped or isinstance(module, torch.jit.ScriptModule)
