"""The kinds of native function that programs are made of.

A kernel is a description that can write itself. Addresses, sizes and most strides are no part of
it, but are arguments. So one compiled kernel serves many steps, in many programs.

Kernels handle several elements at a time. Where a size is no multiple of that number, the last
block moves back and overlaps the one before it. So no kernel touches memory outside its arrays.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np

from pg_plugins.compiler.elementary import apply
from pg_plugins.compiler.ir import Formula
from pg_plugins.compiler.writer import INT32, INT64, Function, Pointer, Value

Spacing = Literal["repeated", "adjacent", "strided"]  # how the lanes' elements lie in an array


@dataclass(frozen=True)
class Loops:
    """Nested loops over some arrays, of which the last are the results.

    Its arguments are each array's address, then for each loop its size and each array's stride.

    Attributes:
        arrays: The dtype and spacing of each.
        depth: How many loops there are.
        kept: How many of them, from the outside, run over the results. A reduction has more.
        along: Which of them takes `width` elements at a time.
        overlaps: Whether that loop's size is no multiple of `width`.
    """

    arrays: tuple[tuple[np.dtype, Spacing], ...]
    depth: int
    kept: int
    along: int
    width: int
    overlaps: bool

    def write(self, f: Function) -> None:
        pointers = [f.next_pointer() for _ in self.arrays]
        axes = [[f.next_integer() for _ in range(len(pointers) + 1)] for _ in range(self.depth)]
        self.nest(Place(self, axes, pointers), 0)

    def nest(self, place: Place, level: int, *totals: Value) -> Sequence[Value]:
        """Writes the loops from this level inwards."""
        if level == self.depth:
            return self.innermost(place, *totals)

        def body(i: Value, *totals: Value) -> Sequence[Value]:
            return self.nest(place.moved(level, i), level + 1, *totals)

        size = place.axes[level][0]
        return size.f.loop(size, self.width if level == self.along else 1, body, *totals)

    def innermost(self, place: Place, *totals: Value) -> Sequence[Value]:
        raise NotImplementedError


@dataclass
class Place:
    """Where some loops have got to in each array. `fresh` marks the lanes not visited before."""

    loops: Loops
    axes: list[list[Value]]
    pointers: list[Pointer]
    fresh: Value | None = None

    def moved(self, level: int, i: Value) -> Place:
        loops, fresh, (size, *strides) = self.loops, self.fresh, self.axes[level]
        if level == loops.along:
            known = [{"repeated": 0, "adjacent": x.itemsize}.get(how) for x, how in loops.arrays]
            strides = [x if n is None else x.like(n) for x, n in zip(strides, known, strict=True)]
        if level == loops.along and loops.overlaps:
            start = _block_start(i, size, loops.width)
            fresh = (i - start).cast(INT32).repeat(loops.width) <= i.f.integers(range(loops.width))
            i = start
        pointers = [x + i * stride for x, stride in zip(self.pointers, strides, strict=True)]
        return Place(loops, self.axes, pointers, fresh)

    def load(self, array: int) -> Value:
        (dtype, spacing), pointer = self.loops.arrays[array], self.pointers[array]
        if spacing == "repeated":
            return pointer.load(dtype).repeat(self.loops.width)
        if spacing == "adjacent":
            return pointer.load(dtype, self.loops.width)
        return pointer.f.join([lane.load(dtype) for lane in self._lanes(array)])

    def store(self, array: int, value: Value) -> None:
        if self.loops.arrays[array][1] == "strided":
            for n, lane in enumerate(self._lanes(array)):
                lane.store(value.lanes([n]))
        else:
            self.pointers[array].store(value)

    def _lanes(self, array: int) -> list[Pointer]:
        stride = self.axes[self.loops.along][1:][array]
        return [self.pointers[array] + stride * n for n in range(self.loops.width)]


@dataclass(frozen=True)
class Map(Loops):
    """If it works `in_place`, the elements that two blocks share must not change twice."""

    formula: Formula
    in_place: bool

    def innermost(self, place: Place, *_: Value) -> Sequence[Value]:
        inputs = len(self.arrays) - len(self.formula.results)
        values = [place.load(array) for array in range(inputs)]
        for function, dtype, operands in self.formula.instructions:
            values.append(apply(function, dtype, *(values[n] for n in operands)))
        for array, n in enumerate(self.formula.results, inputs):
            if self.in_place and place.fresh:
                place.store(array, values[n].where(place.fresh, place.load(array)))
            else:
                place.store(array, values[n])
        return []


@dataclass(frozen=True)
class Reduction(Loops):
    """Combines the elements of its first array, or those of the product of its first two."""

    function: str

    def nest(self, place: Place, level: int, *totals: Value) -> Sequence[Value]:
        if level != self.kept:
            return super().nest(place, level, *totals)
        dtype = self.arrays[-1][0]
        neutral = place.pointers[0].f.constant(_neutral(self.function, dtype), dtype, self.width)
        (total,) = super().nest(place, level, neutral)
        while self.along >= self.kept and (half := total.width // 2):
            halves = total.lanes(range(half)), total.lanes(range(half, total.width))
            total = apply(self.function, dtype, *halves)
        place.store(-1, total)
        return []

    def innermost(self, place: Place, *totals: Value) -> Sequence[Value]:
        (total,) = totals
        term = place.load(0).cast(total.dtype)
        if len(self.arrays) == 3:
            term = term * place.load(1).cast(total.dtype)
        combined = apply(self.function, total.dtype, total, term)
        if place.fresh and self.along >= self.kept:  # No element may count twice.
            combined = combined.where(place.fresh, total)
        return [combined]


@dataclass(frozen=True)
class Gather(Loops):
    """Its arrays are a source, an index and the result. All lanes have the same index.

    Two more arguments give the size and the stride of the source's indexed axis.
    """

    def innermost(self, place: Place, *_: Value) -> Sequence[Value]:
        f = place.pointers[0].f
        size, stride = f.next_integer(), f.next_integer()
        index = place.pointers[1].load(self.arrays[1][0]).cast(INT64)
        f.require((index.like(0) <= index).binary("and", index < size))
        place.pointers[0] += index * stride
        place.store(2, place.load(0))
        return []


@dataclass(frozen=True)
class Product:
    """`out = x @ y` for stacks of matrices, where the rows of `y` and `out` are dense.

    It keeps a tile of `out` in registers while it adds up: `rows` by `vectors` of `width` lanes.
    Its arguments are the three addresses, four sizes, and the strides that may vary.
    """

    dtype: np.dtype
    rows: int
    vectors: int
    width: int

    def write(self, f: Function) -> None:
        x, y, out = (f.next_pointer() for _ in range(3))
        matrices, rows, inner, columns = (f.next_integer() for _ in range(4))
        x_matrix, x_row, x_column, y_matrix, y_row, out_matrix, out_row = (
            f.next_integer() for _ in range(7)
        )
        offsets = [n * self.width * self.dtype.itemsize for n in range(self.vectors)]

        def add_terms(x: Pointer, y: Pointer, k: Value, *totals: Value) -> list[Value]:
            right = [(y + k * y_row + offset).load(self.dtype, self.width) for offset in offsets]
            sums: list[Value] = []
            for row in range(self.rows):
                left = (x + k * x_column + x_row * row).load(self.dtype).repeat(self.width)
                for vector in right:
                    sums.append(left.times_plus(vector, totals[len(sums)]))
            return sums

        def tile(matrix: Value, j: Value, i: Value) -> None:
            top = _block_start(i, rows, self.rows)
            left = _block_start(j, columns, self.vectors * self.width) * self.dtype.itemsize
            corners = x + matrix * x_matrix + top * x_row, y + matrix * y_matrix + left
            zeros = [f.constant(0, self.dtype, self.width)] * (self.rows * self.vectors)
            totals = iter(f.loop(inner, 1, partial(add_terms, *corners), *zeros))
            target = out + matrix * out_matrix + top * out_row + left
            for _ in range(self.rows):
                for offset in offsets:
                    (target + offset).store(next(totals))
                target += out_row

        def strip(matrix: Value, j: Value) -> None:
            f.loop(rows, self.rows, partial(tile, matrix, j))

        f.loop(matrices, 1, lambda n: f.loop(columns, self.vectors * self.width, partial(strip, n)))


@dataclass(frozen=True)
class Driver:
    """Calls other kernels in turn. If one fails, it stops and returns which, counting from 1.

    Its arguments are their number, and then the address of each and of its arguments.
    """

    def write(self, f: Function) -> None:
        def call(i: Value) -> None:
            entry = Pointer(f, "%arguments") + i * 16
            kernel, arguments = (f.assign(f"load ptr, ptr {(entry + n).name}") for n in (8, 16))
            f.require(f.emit(INT64, 1, f"call i64 {kernel}(ptr {arguments})").equals(0), i + 1)

        f.loop(f.next_integer(), 1, call)


def _block_start(i: Value, size: Value, length: int) -> Value:
    last = size - length
    return i.where(i < last, last)


def _neutral(function: str, dtype: np.dtype) -> float:
    """The number that leaves any other as it is, when `function` combines the two."""
    low, high = (-math.inf, math.inf) if dtype.kind == "f" else (0.0, 1.0)
    if dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return {"add": 0, "maximum": low, "minimum": high}[function]
