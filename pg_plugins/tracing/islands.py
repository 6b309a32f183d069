"""Finds the islands: the calls that hold foreign code, and so cannot be replayed."""

from dataclasses import dataclass, field
from types import FrameType, FunctionType
from typing import Any

import torch
from torch import nn

from pg_plugins import _torch
from pg_plugins.tracing.known import foreign_methods
from pg_plugins.tracing.observer import owner_of
from pg_plugins.tracing.patches import CALL, Patch, Patches

Key = tuple[int, str]


@dataclass(eq=False)
class Island:
    """A method of an object, and why it must really run."""

    owner: Any
    method: str
    reason: str
    shortcuts: Patches = field(default_factory=Patches)  # Replay the library modules it calls.

    @property
    def key(self) -> Key:
        return id(self.owner), self.method


class IslandFinder:
    """Most islands show in objects' classes and hooks. The rest are met during a recording."""

    def __init__(self) -> None:
        self.refused: set[Key] = set()  # Calls that could not be cut out of the code around them.
        self._met: dict[Key, Island] = {}

    def find(self, objects: dict[int, Any]) -> list[Island]:
        """The islands among these objects, as they are now. The other methods refer to them."""
        found = {key: island for key, island in self._met.items() if key[0] in objects}
        for item in reversed(objects.values()):  # Children come before their parents.
            parts = foreign_parts(item)
            # Entering an island costs more than a small layer, so neighbours become one island.
            layers = item if isinstance(item, nn.Sequential) else ()
            inner = [found[key].reason for x in layers if (key := (id(x), CALL)) in found]
            if len(inner) > 1:
                parts.setdefault(CALL, ", ".join(dict.fromkeys(inner)))
            found |= {(id(item), name): Island(item, name, why) for name, why in parts.items()}
        self._objects, self._found = objects, found
        return [island for key, island in found.items() if key not in self.refused]

    def add_around(self, frame: FrameType | None, reason: str) -> bool:
        """Makes an island of the nearest call of a module around `frame`, if there is one."""
        while frame := frame and frame.f_back:
            owner, name = owner_of(frame), frame.f_code.co_name
            if id(owner) not in self._objects or not isinstance(owner, nn.Module):
                continue
            if name == _torch.MODULE_CALL_CODE.co_name:
                name = CALL
            elif name.startswith("__") or name in ("forward", _torch.PLAIN_CALL):
                continue
            key = id(owner), name
            is_method = isinstance(getattr(type(owner), name, None), FunctionType)
            if is_method and key not in self.refused and key not in self._found:
                self._met[key] = Island(owner, name, reason)
                return True
        return False

    def describe(self, island: Island) -> str:
        """Says where the island is and why, as in ``policy_net.0 (a hook on Linear)``."""
        place = self._place(island.owner).lstrip(".")
        # Whatever wraps a policy calls it "module", and that name tells the user nothing.
        return island.reason if place in ("", "module") else f"{place} ({island.reason})"

    def _place(self, module: Any) -> str:
        for parent in self._objects.values():
            for name, child in vars(parent).get(_torch.CHILDREN, {}).items():
                if child is module:
                    return f"{self._place(parent)}.{name}" if name.isdigit() else name
        return ""


def hook_tables(module: Any) -> list[dict[int, Any]]:
    return [vars(module).get(name, {}) for name in _torch.MODULE_HOOKS]


def foreign_parts(item: Any) -> dict[str, str]:
    """The object's methods that must really run, each with the reason."""
    kind = type(item).__name__
    parts = {name: f"{kind}.{name}" for name in foreign_methods(item) if name[:2] != "__"}
    if not isinstance(item, nn.Module):
        return parts
    hooks = [x for table in hook_tables(item) + _torch.GLOBAL_MODULE_HOOKS for x in table.values()]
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
    call = vars(module).get(_torch.COMPILED_CALL)
    while isinstance(call, Patch):
        call = call.hidden
    is_wrapper = _torch.COMPILED_CHILD in getattr(module, _torch.CHILDREN)
    return callable(call) or is_wrapper or isinstance(module, torch.jit.ScriptModule)
