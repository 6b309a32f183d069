"""Runs a torch optimiser's own step on an accelerator as a CUDA graph."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, optim

from pg_plugins.functional.transfers import CUDA_TYPES
from pg_plugins.optim.flat import Used, obstacle, views
from pg_plugins.tracing.graphs import Captured


class CapturedOptimizer:
    """The counterpart of `FlatOptimizer`, with its arguments and methods.

    A graph needs torch's fused or capturable form of the step, with the learning rate in a tensor.
    The optimiser has those settings only while its step runs, so they are never saved.
    """

    def __init__(
        self, optimizer: optim.Optimizer, parameters: Sequence[Tensor], gradient: Tensor
    ) -> None:
        self._optimizer, self._parameters, self._gradient = optimizer, parameters, gradient
        self._views = list(views(gradient, parameters))
        self._planned: tuple[Any, ...] = ()
        self._checked: tuple[Any, ...] = ()
        self._graph = Captured(tuple, [], device=gradient.device)

    @property
    def status(self) -> str:
        """The latest step's path."""
        return f"eager: {reason}" if (reason := self._obstacle()) else self._graph.status

    def check(self) -> bool:
        """Whether the optimiser has the tensors and settings that it had at the last check."""
        before, self._checked = self._checked, self._settings()
        return before == self._checked

    def follow(self) -> None:
        """Nothing to do: each step looks where the parameters are."""

    def step(self, used: Used) -> bool:
        """Step the parameters that are `used`. False if the optimiser must do that itself."""
        if self._obstacle():
            return False
        if (used, self._settings()) != self._planned:
            self._plan(used)
        for rate, group in zip(self._rates, self._optimizer.param_groups, strict=True):
            rate.fill_(group["lr"])
        self._graph.unchecked()
        self._optimizer._opt_called = True  # type: ignore[attr-defined]
        return True

    def stayed_finite(self) -> bool:
        """Always False: the host has not seen the weights, so the caller must look."""
        return False

    def _obstacle(self) -> str | None:
        gradient = self._gradient
        if gradient.device.type not in CUDA_TYPES:
            return f"it runs on {gradient.device.type}"
        alike = all(p.is_contiguous() and p.dtype == gradient.dtype for p in self._parameters)
        return obstacle(self._optimizer) if alike else "its parameters differ in layout"

    def _settings(self) -> tuple[Any, ...]:
        """All that a graph of the step takes for granted."""
        groups, state = self._optimizer.param_groups, self._optimizer.state
        tensors = [x for g in groups for p in g["params"] for x in (p, *state.get(p, {}).values())]
        addresses = [x.data_ptr() if isinstance(x, Tensor) else id(x) for x in tensors]
        return addresses, [{**g, "lr": None, "params": len(g["params"])} for g in groups]

    def _plan(self, used: Used) -> None:
        device = self._gradient.device
        for state in self._optimizer.state.values():
            if "step" in state:  # Torch's ordinary step counts on the host.
                state["step"] = torch.as_tensor(state["step"], dtype=torch.float32, device=device)
        groups = self._optimizer.param_groups
        self._rates = [torch.zeros((), dtype=torch.float32, device=device) for _ in groups]
        self._graph = Captured(tuple, [], device=device).alongside(self._step, used)
        self._planned = used, self._settings()

    def _step(self, used: Used) -> tuple[()]:
        for parameter, view, is_used in zip(self._parameters, self._views, used, strict=True):
            parameter.grad = view if is_used else None
        groups = self._optimizer.param_groups
        own = [group.copy() for group in groups]
        try:
            for group, rate in zip(groups, self._rates, strict=True):
                forms = {"capturable": True, "fused": True, "foreach": "fused" not in group}
                group.update({name: forms[name] for name in forms.keys() & group.keys()}, lr=rate)
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*capturable=True")
                self._optimizer.step()
        finally:
            for group, settings in zip(groups, own, strict=True):
                group.update(settings)
        return ()
