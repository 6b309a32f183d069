"""Runs a torch optimiser's own arithmetic on one long vector, not on a dozen short ones."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor, optim
from torch.autograd.graph import increment_version

from pg_plugins import _torch
from pg_plugins.tracing.known import is_known

Group = dict[str, Any]
Used = tuple[bool, ...]  # Whether each parameter has a gradient.
_INFINITE_STEP = [torch.tensor(math.inf, dtype=torch.float32, device="cpu")]


@dataclass
class _Span:
    """Neighbouring parameters, joined. Kernels take lists, so each vector is a list of one."""

    group: Group
    weights: list[Tensor]
    gradient: list[Tensor]
    state: dict[str, list[Tensor]]

    def __post_init__(self) -> None:
        steps = self.state.get("step", [torch.zeros(1)])[0]
        self.steps, self.step = steps.numpy(), [steps[0]]

    @cached_property
    def scratch(self) -> list[Tensor]:
        return [torch.zeros_like(self.weights[0])]

    def __getitem__(self, name: str) -> list[Any]:
        return self.state.get(name, [])


def _adam(span: _Span) -> None:
    group = span.group
    span.steps += 1
    kernel = _torch.fused_adamw if group["decoupled_weight_decay"] else _torch.fused_adam
    kernel(
        span.weights,
        span.gradient,
        span["exp_avg"],
        span["exp_avg_sq"],
        span["max_exp_avg_sq"] if group["amsgrad"] else [],
        span.step,
        lr=float(group["lr"]),
        beta1=float(group["betas"][0]),
        beta2=float(group["betas"][1]),
        weight_decay=group["weight_decay"],
        eps=group["eps"],
        amsgrad=group["amsgrad"],
        maximize=group["maximize"],
    )


def _rmsprop(span: _Span) -> None:
    group = span.group
    if not (group["momentum"] or group["centered"]) and group["alpha"] < 1:
        # This equals Adam without momentum or bias correction, whose kernel is quicker.
        span.steps += 1
        return _torch.fused_adam(
            *(span.weights, span.gradient, span.scratch, span["square_avg"], [], _INFINITE_STEP),
            lr=float(group["lr"]),
            beta1=0.0,
            beta2=group["alpha"],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            amsgrad=False,
            maximize=group["maximize"],
        )
    names = ("lr", "alpha", "eps", "weight_decay", "momentum", "centered", "maximize")
    return _torch.rmsprop_step(
        span.weights,
        span.gradient,
        *map(span.__getitem__, ("square_avg", "grad_avg", "momentum_buffer", "step")),
        **{name: span.group[name] for name in names},
        differentiable=False,
        capturable=False,
        has_complex=False,
    )


def _sgd(span: _Span) -> None:
    names = ("lr", "weight_decay", "momentum", "dampening", "nesterov", "maximize")
    options = {name: span.group[name] for name in names}
    buffers = span["momentum_buffer"]
    _torch.sgd_step(
        span.weights, span.gradient, buffers, None, None, **options, has_sparse_grad=False
    )


_KERNELS: dict[type, Callable[[_Span], None]] = {
    optim.Adam: _adam,
    optim.AdamW: _adam,
    optim.RMSprop: _rmsprop,
    optim.SGD: _sgd,
}


class FlatOptimizer:
    """Steps `optimizer` with the vector `gradient`, in which `parameters` lie end to end.

    The optimiser's state becomes views of long vectors. The parameters stay where they are, since
    other code may hold their memory, and are copied in and out. The first step, which creates the
    state, and any step that a kernel could get wrong are the optimiser's own.
    """

    def __init__(
        self, optimizer: optim.Optimizer, parameters: Sequence[Tensor], gradient: Tensor
    ) -> None:
        self._optimizer, self._parameters, self._gradient = optimizer, parameters, gradient
        self._weights = torch.zeros_like(gradient)
        self._ends = [0, *accumulate(parameter.numel() for parameter in parameters)]
        self._used: Used | None = None  # What the spans were made for, or None if out of date.
        self._spans: list[_Span] = []
        self._places: list[Any] = []  # Where the stepped parameters were in memory.
        self._copies: list[tuple[np.ndarray, np.ndarray]] = []

    def obstacle(self) -> str | None:
        """Why the optimiser's own `step` must run, or None if a kernel can stand in for it."""
        optimizer = self._optimizer
        if type(optimizer) not in _KERNELS or not is_known(type(optimizer).step):
            return f"{type(optimizer).__name__} has a step of its own"
        if any(_torch.step_hooks_of(optimizer)) or any(_torch.GLOBAL_STEP_HOOKS):
            return "the optimiser has a hook"
        # A scheduler's wrapper only notes that there has been a step, which our `step` does too.
        own = vars(optimizer).get("step")
        wrapped = own is not None and not hasattr(own, _torch.SCHEDULER_MARK)
        return "the optimiser's step is wrapped" if wrapped else None

    def check(self) -> bool:
        """Whether the optimiser is as the last step left it. If not, its spans are remade."""
        if self._used is None:
            return False
        steps_agree = all(len(set(span.steps.tolist())) == 1 for span in self._spans)
        if self._settings() != self._planned or not steps_agree:
            self._used = None
        return self.follow() and self._used is not None

    def follow(self) -> bool:
        """Finds the parameters again if they have moved in memory. Returns whether none has."""
        if self._used is None or self._places == (places := _places(self._stepped.values())):
            return True
        if sum(parameter.numel() for parameter in self._parameters) != len(self._weights):
            self._used = None
            return False
        flats = list(views(self._weights, self._parameters))
        self._copies = [(p.detach().numpy(), flats[n].numpy()) for n, p in self._stepped.items()]
        self._places = places
        return False

    def step(self, used: Used) -> bool:
        """Steps the `used` parameters. Returns False if the optimiser must do that itself."""
        if used != self._used and not self._plan(used):
            return False
        for parameter, flat in self._copies:
            flat[...] = parameter
        for span in self._spans:
            self._kernel(span)
        setattr(self._optimizer, _torch.HAS_STEPPED, True)
        for parameter, flat in self._copies:
            parameter[...] = flat
        increment_version(self._stepped.values())  # Torch cannot see a write through NumPy.
        return True

    def stayed_finite(self) -> bool:
        """Whether the last step was a kernel's, and left weights whose squares are finite."""
        return self._used is not None and math.isfinite(np.vdot(self._array, self._array))

    def _settings(self) -> tuple[Any, ...]:
        optimizer = self._optimizer
        groups = [
            (id(group), {**group, "lr": None, "params": list(map(id, group["params"]))})
            for group in optimizer.param_groups
        ]
        # The spans hold the state's memory, so a tensor that replaces one has another address.
        state = [x for entry in optimizer.state.values() for x in entry.values()]
        addresses = [x.data_ptr() if type(x) is Tensor else id(x) for x in state]
        return addresses, groups, self.obstacle()

    def _plan(self, used: Used) -> bool:
        """Joins the parameters into spans. Returns whether a kernel can step them."""
        if not self._gradient.is_cpu:
            return False
        optimizer, self._used = self._optimizer, None
        groups = {id(p): group for group in optimizer.param_groups for p in group["params"]}
        stepped = {n: p for n, p in enumerate(self._parameters) if used[n] and id(p) in groups}
        if self.obstacle() or not all(self._is_ready(p, groups[id(p)]) for p in stepped.values()):
            return False

        def likeness(entry: tuple[int, int]) -> tuple[Any, ...]:
            """Equal for parameters that can share a span. `n - rank` changes after a gap."""
            rank, n = entry
            state = optimizer.state.get(stepped[n], {})
            return n - rank, id(groups[id(stepped[n])]), float(state.get("step", 0)), set(state)

        runs = ([n for _, n in run] for _, run in groupby(enumerate(stepped), likeness))
        self._spans = [self._join(run, groups[id(stepped[run[0]])]) for run in runs]
        self._array = self._weights.numpy()
        self._stepped, self._places = stepped, []
        self._kernel, self._planned, self._used = _KERNELS[type(optimizer)], self._settings(), used
        self.follow()
        return True

    def _is_ready(self, parameter: Tensor, group: Group) -> bool:
        state = self._optimizer.state.get(parameter, {})
        has_momentum = not group.get("momentum") or state.get("momentum_buffer") is not None
        stateless = type(self._optimizer) is optim.SGD
        plain = all(isinstance(value, Tensor) for value in state.values())
        same_kind = parameter.is_cpu and parameter.dtype == self._gradient.dtype
        return bool(state or stateless) and has_momentum and plain and same_kind

    def _join(self, run: list[int], group: Group) -> _Span:
        states = [self._optimizer.state.get(self._parameters[n], {}) for n in run]
        joined = {}
        for name in states[0]:
            parts = [state[name] for state in states]
            joined[name] = [torch.cat([part.reshape(-1) for part in parts])]
            for state, view in zip(states, views(joined[name][0], parts), strict=True):
                state[name] = torch.from_numpy(view.numpy())  # Or it would pickle all of `joined`.
        part = slice(self._ends[run[0]], self._ends[run[-1] + 1])
        return _Span(group, [self._weights[part]], [self._gradient[part]], joined)


def _places(parameters: Collection[Tensor]) -> list[Any]:
    return [*map(Tensor.data_ptr, parameters), *map(Tensor.stride, parameters)]


def views(vector: Tensor, like: Sequence[Tensor]) -> Iterator[Tensor]:
    """The consecutive parts of `vector` that have the shapes of `like`."""
    for part, tensor in zip(vector.split([t.numel() for t in like]), like, strict=True):
        yield part.view(tensor.shape)
