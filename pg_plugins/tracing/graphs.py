"""The fast callable on an accelerator: it captures a function as a CUDA graph, and replays that.

A replay launches all of the function's kernels at once and runs none of its Python. So a function
is captured only after one call has shown that all of it is the libraries' code.
"""

import gc
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pg_plugins.functional.transfers import CUDA_TYPES, on_device
from pg_plugins.tracing.errors import Untraceable
from pg_plugins.tracing.gradients import has_hooks
from pg_plugins.tracing.guard import Guard
from pg_plugins.tracing.islands import hook_tables
from pg_plugins.tracing.observer import Observer
from pg_plugins.tracing.survey import Survey
from pg_plugins.tracing.validation import unvalidated

MAX_GRAPHS = 8  # Each keeps the memory of one call. Further input shapes run eagerly.
_MAX_CALLS_BETWEEN_TRIES = 1024

Outputs = Sequence[Any]


@dataclass
class _Graph:
    inputs: list[Tensor]
    replay: Callable[[], None]
    outputs: Outputs


@dataclass
class _Records:
    """What is known about each function and input shape, for as long as `guard` holds."""

    guard: Guard | None = None
    switches: Hashable = None
    graphs: dict[Hashable, _Graph] = field(default_factory=dict)
    ready: set[Hashable] = field(default_factory=set)  # to be captured at the next call
    eager_calls: Counter[Hashable] = field(default_factory=Counter)
    reasons: dict[Hashable, str] = field(default_factory=dict)


class Captured:
    """The counterpart of :class:`pg_plugins.tracing.Traced`, with its arguments and methods.

    It takes arrays or tensors and never waits for the device. Its results are tensors there, which
    the next call may overwrite. Distributions do not validate their arguments.
    """

    def __init__(
        self,
        function: Callable[..., Outputs],
        watch: Sequence[Any],
        *,
        gradients: bool = False,
        ignored: Collection[str] = (),
        device: torch.device,
        enabled: bool = True,
    ) -> None:
        self._watch, self._ignored = watch, ignored
        self._modules = [x for x in watch if isinstance(x, torch.nn.Module)]
        self._gradients, self._device = gradients, device
        self._off = "" if device.type in CUDA_TYPES else f"it runs on {device.type}"
        self._off = self._off if enabled else "tracing is turned off"
        self._records, self._function, self._constants = _Records(), function, tuple[Any, ...]()
        self.status, self.met_foreign_code = "eager: it has not run yet", False

    def alongside(self, function: Callable[..., Outputs], *constants: Hashable) -> Captured:
        """Another function of the same modules, after `constants`. One `check` serves both."""
        other = copy(self)
        other._function, other._constants = function, constants
        return other

    def check(self) -> bool:
        """Whether the graphs still hold. If not, they are dropped."""
        records = self._records
        if records.guard is None:
            return False
        if records.guard.holds() and records.switches == _switches():
            return True
        for key in records.graphs:
            del records.eager_calls[key], records.reasons[key]
        records.guard, records.graphs, records.ready = None, {}, set()
        return False

    def unchecked(self, *arrays: np.ndarray | Tensor) -> Outputs:
        """Call the function. Call `check` first whenever other code may have run."""
        tensors, records = [on_device(array, self._device) for array in arrays], self._records
        key = self._function, self._constants, *((x.shape, x.dtype) for x in tensors)
        if key in records.ready:
            self._capture(key, tensors)
        if (graph := records.graphs.get(key)) is None:
            return self._eagerly(key, tensors)
        for place, tensor in zip(graph.inputs, tensors, strict=True):
            place.copy_(tensor.detach())
        graph.replay()
        self.status = "captured"
        return graph.outputs

    def over_rows(self, *arrays: np.ndarray | Tensor) -> Callable[[np.ndarray], Outputs]:
        """`unchecked`, as a function of which rows of `arrays` to use."""

        def call(rows: np.ndarray) -> Outputs:
            index = on_device(rows, self._device)
            return self.unchecked(*(x[index] if isinstance(x, Tensor) else x[rows] for x in arrays))

        return call

    def _call(self, tensors: Sequence[Tensor]) -> Outputs:
        with torch.inference_mode(False), torch.set_grad_enabled(self._gradients), unvalidated():
            return self._function(*self._constants, *tensors)

    def _eagerly(self, key: Hashable, tensors: Sequence[Tensor]) -> Outputs:
        """An ordinary call. The first, second, fourth and so on find out if a graph would do."""
        records = self._records
        count = records.eager_calls[key] = records.eager_calls[key] + 1
        if self._off or (count.bit_count() > 1 and count % _MAX_CALLS_BETWEEN_TRIES):
            self.status = f"eager: {self._off or records.reasons[key]}"
            return self._call(tensors)
        records.reasons.setdefault(key, "it is warming up")
        foreign: list[Untraceable] = []
        observer = Observer(lambda obstacle, _: foreign.append(obstacle))
        with observer.watching():
            outputs = self._call(tensors)
        self.met_foreign_code = bool(foreign)
        try:
            if torch.is_autocast_enabled(self._device.type):
                raise Untraceable("autocast is on")
            if foreign:
                raise foreign[0]
            survey = Survey(self._watch, self._ignored)
            if self._gradients:
                _require_no_backward_hooks(survey)
            if records.guard is None or not self.check():
                records.guard = Guard(self._watch, self._gradients, self._ignored)
                records.switches, records.reasons[key] = _switches(), "it is warming up"
            records.guard.add(observer, survey.storages)
            if any(x.is_cpu for module in self._modules for x in module.buffers(recurse=False)):
                raise Untraceable("a coefficient is on the CPU, where a graph cannot read it")
            if len(records.graphs) >= MAX_GRAPHS:
                raise Untraceable("it has had too many shapes")
            records.ready.add(key)
        except Untraceable as obstacle:
            records.reasons[key] = str(obstacle)
        self.status = f"eager: {records.reasons[key]}"
        return outputs

    def _capture(self, key: Hashable, tensors: Sequence[Tensor]) -> None:
        records = self._records
        records.ready.remove(key)
        with torch.inference_mode(False):
            inputs = [tensor.detach().clone() for tensor in tensors]
        weights = [x for module in self._modules if self._gradients for x in module.parameters()]
        try:
            graph = _Graph(inputs, *_record(partial(self._call, inputs), self._device, weights))
        except RuntimeError as error:
            waits = "synchronizing" in str(error)
            cause = "it waits for the device" if waits else str(error).partition("\n")[0]
            records.reasons[key] = cause
            return
        if self.check():
            records.graphs[key] = graph
        else:
            records.reasons[key] = "it changes Python state"


def _require_no_backward_hooks(survey: Survey) -> None:
    """No observer sees them, since the backward pass runs in a thread of the device's."""
    tables = [table for item in (None, *survey.objects.values()) for table in hook_tables(item)[2:]]
    if any(tables) or any(map(has_hooks, survey.tensors.values())):
        raise Untraceable("it has a hook on a gradient")


def _switches() -> Hashable:
    """The settings of the process that choose kernels, and so are frozen into a graph."""
    cudnn: Any = torch.backends.cudnn
    precisions = (x.fp32_precision for x in (torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn))
    exact = cudnn.deterministic, torch.are_deterministic_algorithms_enabled()
    return *precisions, *exact, cudnn.enabled, cudnn.benchmark, torch.is_autocast_enabled("cuda")


def _record(
    function: Callable[[], Outputs], device: torch.device, weights: Sequence[Tensor]
) -> tuple[Callable[[], None], Outputs]:
    """Capture the function's kernels without running them. Returns the replay and its outputs."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(device), _apart(weights), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode|The CUDA Graph is empty")
        stream = torch.cuda.Stream()
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"), _no_waits():
            outputs = function()
    return graph.replay, outputs


@contextmanager
def _apart(weights: Sequence[Tensor]) -> Iterator[None]:
    """Keeps a capture from sharing state with what runs before and after it."""

    def separate() -> None:
        # Otherwise one graph would use a cuBLAS workspace that is freed along with another.
        torch._C._cuda_clearCublasWorkspaces()
        # An old autograd graph ties a weight's gradient to its stream. A new dtype cuts that tie.
        for weight in weights:
            data = weight.data
            weight.data = data.new_empty(0, dtype=torch.complex64)
            weight.data = data

    collects = gc.isenabled()
    gc.disable()  # Freeing an old graph in the middle of a capture would spoil it.
    separate()
    try:
        yield
    finally:
        separate()
        if collects:
            gc.enable()


@contextmanager
def _no_waits() -> Iterator[None]:
    """Makes a wait for the device an ordinary error. CUDA's own would leave the capture open."""
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
