"""Traces a torch optimiser's own step, so that all of it is one call of machine code."""

import inspect
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, optim
from torch.autograd.graph import increment_version

from pg_plugins import _torch
from pg_plugins.optim.gradient import FlatGradient, Used, split_like
from pg_plugins.tracing import Traced
from pg_plugins.tracing.known import is_known
from pg_plugins.tracing.snapshot import is_dense

# These move each weight by the learning rate times something that does not depend on that rate.
_LINEAR_IN_RATE = (optim.Adam, optim.AdamW, optim.RMSprop, optim.SGD)
# With these settings, they read no tensor's value in Python.
_TRACEABLE = {"lr": 1.0, "differentiable": True, "foreach": False, "fused": False}
# Weights below this size are stepped together, since each separate step takes long to record.
_LARGE = 2**12


class TracedOptimizer:
    """Steps `optimizer` with a flat gradient, on the CPU.

    The trace steps copies of the weights at a rate of 1, and adds the real rate times their change
    to the weights. So a schedule needs no new trace. The optimiser itself takes the first step,
    which creates its state.

    Attributes:
        refusal: Why the latest step was left to the optimiser, if not for an `obstacle`.
    """

    def __init__(self, optimizer: optim.Optimizer, gradient: FlatGradient) -> None:
        self._optimizer, self._gradient = optimizer, gradient
        self._watched: list[Any] = []
        self._traced = Traced(tuple, [self._watched], device=gradient.vector.device)
        self._rates = np.zeros(0)
        self._ready: tuple[Used, Traced, list[Tensor]] | None = None  # with the weights it moves
        self._squares = math.nan
        self.refusal: str | None = None

    def obstacle(self) -> str | None:
        """Why only the optimiser's own `step` will do."""
        optimizer = self._optimizer
        if type(optimizer) not in _LINEAR_IN_RATE or not is_known(type(optimizer).step):
            return f"{type(optimizer).__name__} has a step of its own"
        if any(_torch.step_hooks_of(optimizer)) or any(_torch.GLOBAL_STEP_HOOKS):
            return "the optimiser has a hook"
        # A scheduler's wrapper only notes that there has been a step, as `step` here does too.
        own = vars(optimizer).get("step")
        if own is not None and not hasattr(own, _torch.SCHEDULER_MARK):
            return "the optimiser's step is wrapped"
        if not self._gradient.vector.is_cpu:
            return f"it runs on {self._gradient.vector.device.type}"
        weights = [x for group in optimizer.param_groups for x in group["params"] if is_dense(x)]
        addresses = [x.data_ptr() for x in weights if x.numel()]
        # Torch steps such a weight twice, the second time from where the first step left it.
        return "it has a weight twice" if len(set(addresses)) < len(addresses) else None

    def check(self) -> bool:
        """Whether the optimiser and its weights are as the last step left them."""
        self._squares = math.nan  # Other code may have moved the weights since that step.
        groups, state = self._optimizer.param_groups, self._optimizer.state
        settings = [{**group, "lr": None, "params": [*group["params"]]} for group in groups]
        entries = [x for entry in state.values() for x in entry.values()]
        self._watched[:] = self._gradient.vector, self.obstacle(), *settings, *entries
        if not (holds := self._traced.check()):
            self._ready = None
        return holds

    def step(self, used: Used) -> bool:
        """Step the weights that are `used`. Returns False if the optimiser must do that itself."""
        self._squares, rates = math.nan, [float(x["lr"]) for x in self._optimizer.param_groups]
        self.refusal = None
        if max(rates) > 1:  # That would magnify the rounding of the step on the copies.
            self.refusal = "its learning rate is above 1"
            return False
        if not (self._ready and self._ready[0] == used) and not self._prepare(used, rates):
            return False
        _, traced, weights = self._ready  # type: ignore[misc]
        self._rates[:] = rates
        (self._squares,) = traced.unchecked(self._rates)
        setattr(self._optimizer, _torch.HAS_STEPPED, True)
        increment_version(weights)  # Torch cannot see what machine code writes.
        return True

    def stayed_finite(self) -> bool:
        """Whether the latest step was traced, and left weights whose squares are finite."""
        return math.isfinite(self._squares)

    def _prepare(self, used: Used, rates: list[float]) -> bool:
        pairs = list(self._pairs(used))
        if any(weight.dtype != self._gradient.vector.dtype for _, weight, _ in pairs):
            self.refusal = "its weights have several dtypes"
            return False
        if self.obstacle() or not pairs or not all(self._has_state(*pair[:2]) for pair in pairs):
            return False
        self.check()
        traced, self._rates = self._traced.alongside(self._step, used), np.array(rates)
        if traced.has_no_islands(self._rates):
            self._ready = used, traced, [weight for _, weight, _ in pairs]
            return True
        self.refusal = traced.status.removeprefix("eager: ")
        return False

    def _pairs(self, used: Used) -> Any:
        """For each weight that moves: the number of its group, itself, and its gradient."""
        given = zip(self._gradient.parameters, self._gradient.views, used, strict=True)
        gradients = {weight: view for weight, view, is_used in given if is_used}
        for n, group in enumerate(self._optimizer.param_groups):
            yield from ((n, x, gradients[x]) for x in group["params"] if x in gradients)

    def _has_state(self, group: int, weight: Tensor) -> bool:
        state, momentum = self._optimizer.state.get(weight, {}), "momentum_buffer"
        if self._optimizer.param_groups[group].get("momentum") and state.get(momentum) is None:
            return False
        is_plain = all(isinstance(x, Tensor) for x in state.values())
        return is_plain and bool(state or type(self._optimizer) is optim.SGD)

    def _step(self, used: Used, rates: Tensor) -> tuple[Tensor]:
        """Returns the sum of the squares of the new weights."""
        pairs, bundles = list(self._pairs(used)), defaultdict[Any, list[Any]](list)
        states = [self._optimizer.state.get(weight, {}) for _, weight, _ in pairs]
        counts = [state["step"] for state in states if "step" in state]
        are_level = not counts or (torch.stack(counts) == counts[0]).all().item()
        for (group, weight, gradient), state in zip(pairs, states, strict=True):
            joins = are_level and weight.numel() < _LARGE
            bundles[group, tuple(state) if joins else id(weight)].append((weight, gradient, state))
        squares = [self._step_as_one(n, rates[n], bundle) for (n, _), bundle in bundles.items()]
        return (sum(squares[1:], squares[0]),)

    def _step_as_one(self, group: int, rate: Tensor, bundle: list[Any]) -> Tensor:
        """Steps weights that have taken equally many steps, as if they lay end to end."""
        optimizer, (weights, gradients, states) = self._optimizer, zip(*bundle, strict=True)
        held = {name: [state[name] for state in states] for name in states[0]}
        before = _joined(weights)
        stepped = _copy(before)
        stepped.grad = _joined(gradients)
        counts = held.pop("step", [])
        copies = {name: _copy(_joined(tensors)) for name, tensors in held.items()}
        if counts:  # In float32, Adam's correction for its first steps would have four digits.
            copies["step"] = _copy(counts[0].double())
        # An optimiser of the same class, with only the copies in it, does the arithmetic.
        twin: Any = object.__new__(type(optimizer))
        twin.defaults, twin.state = _TRACEABLE, defaultdict(dict, {stepped: copies})
        twin.param_groups = [optimizer.param_groups[group] | _TRACEABLE | {"params": [stepped]}]
        inspect.unwrap(type(optimizer).step)(twin)
        moved = before + rate * (stepped - before)
        for count in counts:
            count.copy_(copies["step"])
        for tensors, vector in [(weights, moved), *((x, copies[name]) for name, x in held.items())]:
            for tensor, part in zip(tensors, split_like(vector, tensors), strict=True):
                tensor.copy_(part)
        return moved.dot(moved)


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    flat = [(x if x.is_contiguous() else _copy(x)).reshape(-1) for x in tensors]
    return torch.cat(flat) if len(flat) > 1 else flat[0]


def _copy(tensor: Tensor) -> Tensor:
    """A real copy. A trace skips a `clone`, and then refuses to change the original."""
    return tensor.neg().neg()
