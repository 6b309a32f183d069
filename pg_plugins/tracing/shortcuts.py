"""Replays the known parts that an island calls, such as a user's `nn.Sequential` or `nn.GRU`."""

from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch._C._functorch import peek_interpreter_stack
from torch.autograd import forward_ad

from pg_plugins.tracing.cutting import Cutter
from pg_plugins.tracing.errors import Deviation, Untraceable
from pg_plugins.tracing.islands import Island, foreign_parts, is_compiled
from pg_plugins.tracing.patches import CALL, Patch, Patches
from pg_plugins.tracing.run import Run
from pg_plugins.tracing.stage import Stage
from pg_plugins.tracing.trees import builder, flatten
from pg_plugins.tracing.watch import Plans, Watch

_MIN_OPERATORS = 12  # Entering a replay costs as much as torch takes for fewer.
# A module with no layers inside it is too quick to be worth a try, but for these.
_LARGE_LAYERS = nn.RNNBase, nn.RNNCellBase, nn.Conv2d


def add_shortcuts(island: Island, ignored: Collection[str]) -> None:
    parts = dict.fromkeys(_known_parts(island.owner, island.method))
    shortcuts = [_Shortcut(island, *part, ignored) for part in parts]
    island.shortcuts = Patches(shortcut.patch for shortcut in shortcuts)
    island.inner_plans = [shortcut.plans for shortcut in shortcuts]


def _known_parts(owner: Any, method: str) -> Iterator[tuple[nn.Module, str]]:
    if not isinstance(owner, nn.Module) or is_compiled(owner):
        return
    foreign = foreign_parts(owner)
    is_split = isinstance(owner, nn.Sequential) and any(map(foreign_parts, owner))
    is_split |= isinstance(owner, nn.TransformerEncoder)
    if method == CALL and "forward" not in foreign and not is_split and _is_worth_trying(owner):
        yield owner, "forward"
        return
    # A library's class names the methods that hold its work, which an override reaches by `super`.
    if names := getattr(type(owner), "replayed_methods", ()):
        yield from ((owner, x) for x in names if x not in foreign and method in (CALL, "forward"))
        return
    for child in owner.children():
        is_container = type(child).forward is nn.Module.forward
        if is_container or CALL in foreign_parts(child):
            yield from _known_parts(child, "" if is_container else CALL)
        elif _is_worth_trying(child):
            yield child, CALL


def _is_worth_trying(module: nn.Module) -> bool:
    return bool(module._modules) or isinstance(module, _LARGE_LAYERS)


class _TooSmall(Untraceable):
    """A replay would gain nothing."""


class _Shortcut:
    """A method of a module, as a function of real tensors that torch can differentiate."""

    def __init__(
        self, island: Island, owner: nn.Module, method: str, ignored: Collection[str]
    ) -> None:
        self._island = island
        self.patch = Patch(owner, method, self._call)
        self._watch = Watch([owner], True, ignored)
        self.plans = Plans(self._watch, self._end, lambda x: add_shortcuts(x, ignored))
        self._convolves = any(isinstance(module, nn.Conv2d) for module in owner.modules())

    def _call(self, args: Any, kwargs: Any) -> Any:
        original, tensors = self.patch.original(), list[Tensor]()
        shape = flatten((args, kwargs), tensors)
        if _is_transformed() or not all(map(_is_plain, tensors)):
            return original(*args, **kwargs)
        differentiates = torch.is_grad_enabled()
        layouts = [(x.shape, x.dtype, x.requires_grad) for x in tensors]
        # A plan holds what one backward pass needs, so each call in a visit has its own.
        key = shape, differentiates and self.patch.calls, *layouts

        def function(*given: Tensor) -> Any:
            args, kwargs = builder(shape)(iter(given))
            return original(*args, **kwargs)

        watch, plans = self._watch, self.plans
        if not watch.holds():
            watch.drop()
        run = Run(function, tensors, [x.numpy(force=True) for x in tensors])
        try:
            if (plan := plans.get(key)) is None:
                plan = plans.record(key, run, takes_arrays=False)
            elif plan.last.was_recomputed:
                raise Deviation("it is differentiated twice")
            else:
                plan.cross(run, watch.holds)
            watch.replays += 1
            return plan.last(run)[0]
        except Deviation as deviation:
            plans.note_deviation(key, deviation)
        except _TooSmall:
            self._island.shortcuts.remove(self.patch)
        except Untraceable:
            pass
        return run.again() if run.effects else original(*args, **kwargs)

    def _end(self, cutter: Cutter, result: Any) -> Stage:
        if cutter.operators < _MIN_OPERATORS and not self._convolves:
            raise _TooSmall
        return cutter.stage(result, is_last=True)[0]


def _is_plain(tensor: Tensor) -> bool:
    is_dense = tensor.layout is torch.strided and not tensor.is_nested
    return (
        type(tensor) is Tensor and is_dense and tensor.is_cpu and tensor.dtype is not torch.bfloat16
    )


def _is_transformed() -> bool:
    """Whether the island is inside `vmap`, `compile` or the like, which must see every operator."""
    return (
        torch.compiler.is_compiling()
        or torch.is_inference_mode_enabled()
        or peek_interpreter_stack() is not None
        or forward_ad._current_level >= 0
        or torch.jit.is_tracing()
    )
