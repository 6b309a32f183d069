"""Chooses a kernel and its arguments for each step, and runs neighbouring ones with one call."""

import ctypes
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import product
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from pg_plugins.compiler import kernels, machine
from pg_plugins.compiler.ir import Failure, Step, map_tensors, storages

# Python sees Ctrl-C only between calls, so one call does about this many operations at most.
MAX_WORK = 2**25
# A wider loop takes longer to compile. So a loop over fewer than `_TINY` elements takes them one
# at a time, and only one over `_LONG` or more takes several vectors at a time.
_TINY, _LONG = 32, 2048

_Layout = tuple[tuple[int, ...], tuple[int, ...], np.dtype]  # an array's shape, strides and dtype
_NativeFunction = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)


@dataclass
class Launch:
    """A kernel, and its arguments: the addresses of the `arrays`, and then the `numbers`."""

    kernel: machine.Kernel
    arrays: Sequence[np.ndarray]
    numbers: Sequence[int]
    work: int
    failure: Failure | None = None

    def __post_init__(self) -> None:
        arguments = [*(array.ctypes.data for array in self.arrays), *self.numbers]
        self.arguments = (ctypes.c_int64 * len(arguments))(*arguments)


Action = Launch | Callable[[], Any]


def bind(step: Step, memory: Callable[[Tensor], np.ndarray]) -> Action:
    """What carries out the step, given the array that holds each value."""
    values = step.args + step.outs
    if step.kind == "call":
        return partial(step.function, *map_tensors(lambda x: torch.from_numpy(memory(x)), values))
    arrays = map_tensors(memory, values)
    if step.kind == "product":
        return _product(*arrays)
    if step.kind == "gather":
        return gather(*arrays)
    loops, numbers, work = _loops(machine.host(), tuple(map(_layout, arrays)))
    if step.kind == "reduction":
        reduction = kernels.Reduction(**vars(loops), function=step.function)
        return Launch(reduction, arrays, numbers, work)
    in_place = not storages(step.args).isdisjoint(storages(step.outs))
    kernel = kernels.Map(**vars(loops), formula=step.function, in_place=in_place)
    return Launch(kernel, arrays, numbers, work, step.failure)


def gather(x: np.ndarray, index: np.ndarray, dim: int, out: np.ndarray) -> Launch:
    """`out = x.gather(dim, index)`, where `index` may broadcast."""
    arrays = x[(slice(None),) * dim + (slice(1),)], index, out
    loops, numbers, work = _loops(machine.host(), tuple(map(_layout, arrays)), is_gather=True)
    failure = IndexError, f"An index is outside 0 to {x.shape[dim] - 1}."
    numbers = *numbers, x.shape[dim], x.strides[dim]
    return Launch(kernels.Gather(**vars(loops)), arrays, numbers, work, failure)


def link(actions: Iterable[Action]) -> list[Callable[[], Any]]:
    """The calls that carry out these actions. Neighbouring launches become one."""
    groups: list[Any] = []
    work = math.inf
    for action in actions:
        if not isinstance(action, Launch):
            groups.append(action)
            work = math.inf
        elif (work := work + action.work) > MAX_WORK:
            groups.append([action])
            work = action.work
        else:
            groups[-1].append(action)
    return [_native_call(group) if isinstance(group, list) else group for group in groups]


def _native_call(launches: list[Launch]) -> Callable[[], None]:
    codes = machine.compiled(machine.host(), [*(x.kernel for x in launches), kernels.Driver()])
    entries = [len(launches)]
    for launch, code in zip(launches, codes, strict=False):
        entries += code.address, ctypes.addressof(launch.arguments)
    table, driver = (ctypes.c_int64 * len(entries))(*entries), _NativeFunction(codes[-1].address)

    def call(_codes: Any = codes) -> None:  # The default keeps the code alive.
        if failed := driver(table):
            error, message = cast(Failure, launches[failed - 1].failure)
            raise error(message)

    return call


class _Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # in bytes, for each array


def _layout(array: np.ndarray) -> _Layout:
    return array.shape, array.strides, array.dtype


def _axes(layouts: Sequence[_Layout]) -> list[_Axis]:
    """The axes of arrays that broadcast together, outermost first, and as few as can be."""
    axes = []
    for dim in range(len(layouts[0][0])):
        steps = tuple(strides[dim] if shape[dim] > 1 else 0 for shape, strides, _ in layouts)
        axes.append(_Axis(max(shape[dim] for shape, _, _ in layouts), steps))
    merged: list[_Axis] = []
    # Those that a reduction removes come last. Otherwise, the one that spans more memory is outer.
    for axis in sorted(axes, key=lambda x: (x.strides[-1] == 0, -x.size * max(x.strides))):
        if merged and merged[-1].strides == tuple(axis.size * step for step in axis.strides):
            merged[-1] = _Axis(merged[-1].size * axis.size, axis.strides)
        elif axis.size > 1:
            merged.append(axis)
    return merged or [_Axis(1, (0,) * len(layouts))]


@lru_cache(maxsize=1024)
def _loops(
    cpu: machine.Cpu, layouts: tuple[_Layout, ...], is_gather: bool = False
) -> tuple[kernels.Loops, tuple[int, ...], int]:
    """The loops over arrays of these layouts, their sizes and strides, and how much they do."""
    axes, dtypes = _axes(layouts), [dtype for _, _, dtype in layouts]
    work = math.prod(axis.size for axis in axes)
    sized = dtypes[-1:] if is_gather else dtypes
    lanes = cpu.vector_bytes // max(dtype.itemsize for dtype in sized)

    def spacings(axis: _Axis) -> list[Any]:
        names = [{0: "repeated", dtype.itemsize: "adjacent"} for dtype in dtypes]
        return [x.get(stride, "strided") for x, stride in zip(names, axis.strides, strict=True)]

    def width(axis: _Axis) -> int:
        if work < _TINY or (is_gather and axis.strides[1]):
            return 1
        if "strided" in spacings(axis):
            return _power_of_two(min(axis.size, lanes, 8))
        # Several registers at a time give the CPU work to do while it waits for a result.
        registers = 4 if work >= _LONG and len(layouts) <= 3 else 1
        return _power_of_two(min(axis.size, lanes * registers))

    def cost(axis: _Axis) -> float:
        """The time for each element, if vectors run along this axis. Gaps in memory add to it."""
        return 4 / min(width(axis), lanes) + spacings(axis).count("strided")

    best = min(reversed(axes), key=cost)
    axes.remove(best)
    # It becomes the innermost of the loops over the results, or of those that a reduction removes.
    along = sum(axis.strides[-1] != 0 for axis in axes) if best.strides[-1] else len(axes)
    axes.insert(along, best)
    loops = kernels.Loops(
        arrays=tuple(zip(dtypes, spacings(best), strict=True)),
        depth=len(axes),
        kept=sum(axis.strides[-1] != 0 for axis in axes),
        along=along,
        width=width(best),
        overlaps=best.size % width(best) != 0,
    )
    return loops, tuple(number for axis in axes for number in (axis.size, *axis.strides)), work


def _product(x: np.ndarray, y: np.ndarray, out: np.ndarray) -> Launch:
    cpu, (matrices, rows, inner), columns = machine.host(), x.shape, y.shape[2]
    width = _power_of_two(min(columns, cpu.vector_bytes // out.itemsize))

    def cost(tile: tuple[int, int]) -> float:
        """The time with tiles of this shape. With under eight sums in one, the CPU sits idle."""
        high, wide = tile
        if high > rows or wide * width > columns or (high + 1) * wide + 2 > cpu.registers:
            return math.inf
        tiles = math.ceil(rows / high) * math.ceil(columns / (wide * width))
        return tiles * (max(8, high * wide, high + wide) + 1)

    tile = min(product((1, 2, 3, 4, 6, 8), (1, 2, 4)), key=cost)
    numbers = matrices, rows, inner, columns, *x.strides, *y.strides[:2], *out.strides[:2]
    return Launch(kernels.Product(out.dtype, *tile, width), (x, y, out), numbers, out.size * inner)


def _power_of_two(most: int) -> int:
    return 1 << (most.bit_length() - 1)
