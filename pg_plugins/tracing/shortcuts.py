"""Shortcuts: replays of the library modules that an island calls, such as a user's `nn.GRU`."""

from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from pg_plugins._torch import current_transform, forward_ad_level
from pg_plugins.tracing.cache import PlanCache, Watched
from pg_plugins.tracing.call_state import CallState
from pg_plugins.tracing.cutting import Options
from pg_plugins.tracing.errors import Deviation, TooSmall, Untraceable
from pg_plugins.tracing.islands import Island, foreign_parts, is_compiled
from pg_plugins.tracing.patches import CALL, Patch, Patches
from pg_plugins.tracing.trees import builder, flatten

_MIN_OPERATORS = 12  # Torch runs fewer in the time that it takes to enter a replay.
# Other modules with no layers inside them are too quick to be worth a try.
_LARGE_LAYERS = nn.RNNBase, nn.RNNCellBase, nn.Conv2d


def shortcuts_in(island: Island, ignored: Collection[str]) -> Patches:
    """A block in which the island's calls of large library modules are replayed."""
    shortcuts, parts = Patches(), dict.fromkeys(_library_parts(island.owner, island.method))
    shortcuts.extend(_Shortcut(*part, ignored, shortcuts) for part in parts)
    return shortcuts


def _library_parts(owner: Any, method: str) -> Iterator[tuple[nn.Module, str]]:
    if not isinstance(owner, nn.Module) or is_compiled(owner):
        return
    foreign = foreign_parts(owner)
    is_split = isinstance(owner, nn.Sequential) and any(map(foreign_parts, owner))
    is_split |= isinstance(owner, nn.TransformerEncoder)
    if method == CALL and "forward" not in foreign and not is_split and _is_worth_trying(owner):
        yield owner, "forward"
    elif names := getattr(type(owner), "replayed_methods", ()):
        # A library's class lists the methods that do its work, which an override still calls.
        yield from ((owner, x) for x in names if x not in foreign and method in (CALL, "forward"))
    else:
        for child in owner.children():
            is_container = type(child).forward is nn.Module.forward
            if is_container or CALL in foreign_parts(child):
                yield from _library_parts(child, "" if is_container else CALL)
            elif _is_worth_trying(child):
                yield child, CALL


def _is_worth_trying(module: nn.Module) -> bool:
    return bool([*module.children()]) or isinstance(module, _LARGE_LAYERS)


class _Shortcut(Patch):
    """Replays a module's method. It leaves its `group` if that proves too small to gain."""

    __slots__ = ("_group", "_watched", "plans")

    def __init__(
        self, owner: nn.Module, method: str, ignored: Collection[str], group: Patches
    ) -> None:
        super().__init__(owner, method, self._replay)
        options = Options(lambda island: shortcuts_in(island, ignored), takes_arrays=False)
        if not any(isinstance(module, nn.Conv2d) for module in owner.modules()):
            options.min_operators = _MIN_OPERATORS
        self._group, self._watched = group, Watched([owner], True, ignored)
        self.plans = PlanCache(self._watched, options)

    def _replay(self, args: Any, kwargs: Any) -> Any:
        original, tensors = self.original(), list[Tensor]()
        shape = flatten((args, kwargs), tensors)
        if _is_transformed() or not all(map(_is_plain, tensors)):
            return original(*args, **kwargs)
        layouts = [(x.shape, x.dtype, x.requires_grad) for x in tensors]
        # A plan holds what one backward pass needs, so each of the island's calls has its own.
        key = shape, torch.is_grad_enabled() and self.calls, *layouts

        def function(*given: Tensor) -> Any:
            args, kwargs = builder(shape)(iter(given))
            return original(*args, **kwargs)

        self._watched.check()
        arrays = [x.numpy(force=True) for x in tensors]
        state = CallState(function, tensors, tensors.copy(), arrays, [], [])
        try:
            if (plan := self.plans.get(key)) and plan.last.was_recomputed:
                raise Deviation("it is differentiated twice")
            return self.plans.call(key, plan, state)[0]
        except Deviation as deviation:
            self.plans.note_deviation(key, str(deviation))
        except TooSmall:
            self.off()
            self._group[:] = [other for other in self._group if other is not self]
        except Untraceable:
            pass
        return state.call_eagerly() if state.effects else original(*args, **kwargs)


def _is_plain(x: Tensor) -> bool:
    is_dense = x.layout is torch.strided and not x.is_nested
    return type(x) is Tensor and is_dense and x.is_cpu and x.dtype is not torch.bfloat16


def _is_transformed() -> bool:
    """Whether the island is inside `vmap`, `compile` or the like, which must see every operator."""
    return (
        torch.compiler.is_compiling()
        or torch.is_inference_mode_enabled()
        or current_transform() is not None
        or forward_ad_level() >= 0
        or torch.jit.is_tracing()
    )
