"""NumPy forms of the torch operators that small networks and their gradients use.

Each rule takes the builder, the result that torch gave (for its shape and dtype) and the
operator's arguments. An operator without a rule, or whose rule returns None, runs through torch.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from pg_plugins.tracing import kernels
from pg_plugins.tracing.builder import Builder, Operand, Step
from pg_plugins.tracing.errors import Untraceable

Rule = Callable[..., Tensor | None]
R = TypeVar("R", bound=Rule)
Dims = int | Sequence[int] | None

RULES: dict[str, Rule] = {}


def rule(*names: str, promotes: bool = False) -> Callable[[R], R]:
    """Register a rule. If it `promotes`, its tensors reach it in the dtype of the result."""

    def register(function: R) -> R:
        RULES.update(dict.fromkeys(names, partial(_apply, function, promotes)))
        return function

    return register


def _apply(
    function: Rule, promotes: bool, b: Builder, like: Tensor, *args: Any, **options: Any
) -> Tensor | None:
    """Call a rule, unless it is one of the cases that no rule should have to think of."""
    if like.numel() == 0:
        return b.constant(like, like.dtype)
    tensors = [arg for arg in args if isinstance(arg, Tensor)]
    if any(tensor.numel() == 0 for tensor in tensors):
        return None
    if promotes:
        # In place, torch computes in the dtype of a wider operand and narrows only the result.
        if any(torch.result_type(like, tensor) != like.dtype for tensor in tensors):
            return None
        args = tuple(b.cast(arg, like.dtype) if isinstance(arg, Tensor) else arg for arg in args)
    return function(b, like, *args, **options)


# Shapes and copies


@rule("view", "_unsafe_view")
def _view(b: Builder, like: Tensor, x: Tensor, shape: Any) -> Tensor | None:
    return b.reshape(x, like.shape) if like.dtype == x.dtype else None


@rule("clone", "_to_copy")
def _clone(b: Builder, like: Tensor, x: Tensor, **_: Any) -> Tensor:
    return b.cast(x, like.dtype)


@rule("copy", "fill")
def _copy(b: Builder, like: Tensor, _: Tensor, source: Operand, *__: Any) -> Tensor:
    return b.cast(source, like.dtype)


@rule("lift_fresh", "ones_like", "zeros_like", "full_like", "new_zeros", "new_ones", "new_full")
@rule("zero")
def _filled(b: Builder, like: Tensor, *_: Any, **__: Any) -> Tensor:
    return b.constant(like, like.dtype)


@rule("empty", "empty_like", "new_empty", "empty_strided")
def _empty(b: Builder, like: Tensor, *_: Any, **__: Any) -> Tensor:
    return b.constant(0, like.dtype)


@rule("cat")
def _cat(b: Builder, like: Tensor, parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    parts = [part for part in parts if part.numel()]  # An empty one may have any number of axes.
    if len(parts) == 1:
        return parts[0]
    return b.call(np.concatenate, parts, dim, shape=like.shape, dtype=like.dtype)


@rule("stack")
def _stack(b: Builder, like: Tensor, parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    return _cat(b, like, [part.unsqueeze(dim) for part in parts], dim)


# Elementwise


def _elementwise(function: Callable[..., Any], b: Builder, like: Tensor, *xs: Operand) -> Tensor:
    return b.map(function, *(b.cast(x, like.dtype) for x in xs))


def _compare(function: Any, b: Builder, like: Tensor, x: Tensor, y: Operand) -> Tensor:
    dtype = torch.result_type(x, y)
    return b.map(function, b.cast(x, dtype), b.cast(y, dtype), dtype=torch.bool)


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "abs": np.absolute,
    "bitwise_and": np.bitwise_and,
    "bitwise_not": np.invert,
    "bitwise_or": np.bitwise_or,
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "maximum": kernels.maximum,
    "minimum": kernels.minimum,
    "neg": np.negative,
    "reciprocal": np.reciprocal,
    "sqrt": np.sqrt,
    "tanh": np.tanh,
}
_COMPARISONS = {
    "eq": np.equal,
    "ge": np.greater_equal,
    "gt": np.greater,
    "le": np.less_equal,
    "logical_and": np.logical_and,
    "logical_or": np.logical_or,
    "lt": np.less,
    "ne": np.not_equal,
}
for _name, _function in _ELEMENTWISE.items():
    rule(_name, promotes=True)(partial(_elementwise, _function))
for _name, _comparison in _COMPARISONS.items():
    rule(_name)(partial(_compare, _comparison))


@rule("logical_not")
def _logical_not(b: Builder, like: Tensor, x: Tensor) -> Tensor:
    return b.map(np.logical_not, x, dtype=torch.bool)


@rule("mul", promotes=True)
def _mul(b: Builder, like: Tensor, x: Operand, y: Operand) -> Tensor:
    if b.equals(x, 1) or b.equals(y, 1):
        return b.cast(y if b.equals(x, 1) else x, like.dtype)
    return _elementwise(np.multiply, b, like, x, y)


@rule("div", promotes=True)
def _div(b: Builder, like: Tensor, x: Operand, y: Operand, **rounding: Any) -> Tensor | None:
    return None if rounding else _elementwise(np.divide, b, like, x, y)


@rule("add", promotes=True)
def _add(b: Builder, like: Tensor, x: Operand, y: Operand, alpha: float = 1) -> Tensor | None:
    if alpha != 1:
        return None
    return b.cast(x, like.dtype) if b.equals(y, 0) else _elementwise(np.add, b, like, x, y)


@rule("sub", promotes=True)
def _sub(b: Builder, like: Tensor, x: Operand, y: Operand, alpha: float = 1) -> Tensor | None:
    return _elementwise(np.subtract, b, like, x, y) if alpha == 1 else None


@rule("rsub", promotes=True)
def _rsub(b: Builder, like: Tensor, x: Operand, y: Operand, alpha: float = 1) -> Tensor | None:
    return _sub(b, like, y, x, alpha)


@rule("pow", promotes=True)
def _pow(b: Builder, like: Tensor, x: Operand, exponent: Operand) -> Tensor | None:
    if b.equals(exponent, 1):
        return b.cast(x, like.dtype)
    return _mul(b, like, x, x) if b.equals(exponent, 2) else None


@rule("clamp", "clamp_min", promotes=True)
def _clamp(
    b: Builder, like: Tensor, x: Tensor, low: Operand | None = None, high: Operand | None = None
) -> Tensor:
    x = x if low is None else _elementwise(kernels.maximum, b, like, x, low)
    return x if high is None else _elementwise(kernels.minimum, b, like, x, high)


@rule("where")
def _where(b: Builder, like: Tensor, condition: Tensor, x: Operand, y: Operand) -> Tensor:
    return b.map(kernels.where, condition, b.cast(x, like.dtype), b.cast(y, like.dtype))


@rule("masked_fill")
def _masked_fill(b: Builder, like: Tensor, x: Tensor, mask: Tensor, fill: Operand) -> Tensor | None:
    return _where(b, like, mask, fill, x)


# Products and reductions


@rule("mm", "mv", "dot")
def _mm(b: Builder, like: Tensor, x: Tensor, y: Tensor) -> Tensor:
    if x.numel() == 1 or y.numel() == 1:  # NumPy's `dot` would make 0 of 0 times infinity.
        return b.map(np.multiply, x, y).view(like.shape)
    x, y = (v if v.t().is_contiguous() else b.contiguous(v) for v in (x, y))
    if like.ndim == 0:
        x = x[None]  # NumPy writes a product to an array, never to a scalar
    return b.call(np.ndarray.dot, x, y, shape=like.shape or (1,), dtype=like.dtype).view(like.shape)


@rule("addmm")
def _addmm(
    b: Builder, like: Tensor, bias: Tensor, x: Tensor, y: Tensor, **scales: float
) -> Tensor | None:
    return None if scales else b.map(np.add, _mm(b, like, x, y), bias)


@rule("bmm")
def _bmm(b: Builder, like: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return b.call(np.matmul, x, y, shape=like.shape, dtype=like.dtype)


def _axes(x: Tensor, dims: Dims) -> tuple[int, ...]:
    """The dimensions that a reduction over `dims` really shortens."""
    chosen = [dims] if isinstance(dims, int) else dims or range(x.ndim)
    return tuple(sorted(dim % x.ndim for dim in chosen if x.ndim and x.shape[dim] > 1))


def _total(b: Builder, x: Tensor, dims: Dims) -> Tensor:
    """The sum, with its dimensions kept. A product with ones is NumPy's quickest small sum."""
    if not (axes := _axes(x, dims)):
        return x
    shape = [1 if dim in axes else size for dim, size in enumerate(x.shape)]
    count, rest = x.numel() // math.prod(shape), math.prod(shape)
    leading, trailing = math.prod(shape[: axes[-1]]) == 1, math.prod(shape[axes[0] :]) == 1
    if count > 4096:  # NumPy would add row after row, and its rounding errors would pile up.
        return b.call_torch(kernels.long_total, x, axes, like=x.new_empty(shape))
    if not (x.is_floating_point() and (leading or trailing)):
        return b.call(kernels.total, x, axes, shape=shape, dtype=x.dtype)
    rows = b.contiguous(x).view(count, rest).t() if leading else b.contiguous(x).view(rest, count)
    ones = b.contiguous(b.constant(1, x.dtype).expand(count))
    return b.call(np.ndarray.dot, rows, ones, shape=[rest], dtype=x.dtype).view(shape)


@rule("sum")
def _sum(b: Builder, like: Tensor, x: Tensor, dims: Dims = None, *_: Any, **__: Any) -> Tensor:
    return b.reshape(_total(b, b.cast(x, like.dtype), dims), like.shape)


@rule("mean")
def _mean(b: Builder, like: Tensor, x: Tensor, dims: Dims = None, *_: Any, **__: Any) -> Tensor:
    return b.map(np.divide, _sum(b, like, x, dims), x.numel() // like.numel())


@rule("std")
def _std(
    b: Builder,
    like: Tensor,
    x: Tensor,
    dims: Dims = None,
    *,
    correction: float | None = None,
    keepdim: bool = False,
) -> Tensor | None:
    if x.dtype == torch.float64:  # Only with digits to spare do equal numbers have no deviation.
        return None
    x, count = b.cast(x, torch.float64), x.numel() // like.numel()  # as torch accumulates
    centred = b.map(np.subtract, x, b.map(np.divide, _total(b, x, dims), count))
    freedom = max(count - (1 if correction is None else correction), 0)
    squares = b.reshape(_total(b, b.map(np.square, centred), dims), like.shape)
    return b.map(np.sqrt, b.map(np.divide, squares, freedom))


@rule("linalg_vector_norm")
def _norm(b: Builder, like: Tensor, x: Tensor, order: float = 2, *_: Any, **__: Any) -> Any:
    if order != 2 or like.numel() > 1 or x.dtype != like.dtype:
        return None
    flat = b.reshape(x, [-1])
    if len(flat) == 1:  # Its square might overflow.
        return b.map(np.absolute, flat).view(())
    return b.map(np.sqrt, _mm(b, like.reshape(()), flat, flat))


def _log_sum_exp(b: Builder, x: Tensor, dims: Dims) -> Tensor:
    if not (axes := _axes(x, dims)):
        return x
    # NumPy reduces slowly along a short axis, so take that column by column.
    columns = x.split(1, axes[0]) if len(axes) == 1 and x.shape[axes[0]] <= 8 else ()
    if len(columns) == 2 and x.numel() <= 512:  # one call, but slow for each element
        return b.map(np.logaddexp, *columns)
    if columns and x.numel() > 16 * len(columns):
        peak = reduce(partial(b.map, kernels.maximum), columns)
    else:
        shape = [1 if dim in axes else size for dim, size in enumerate(x.shape)]
        peak = b.call(kernels.peak, x, axes, shape=shape, dtype=x.dtype)
    limits = torch.finfo(x.dtype)
    peak = _clamp(b, x, peak, limits.min, limits.max)
    total = _total(b, b.map(np.exp, b.map(np.subtract, x, peak)), axes)
    return b.map(np.add, b.map(np.log, total), peak)


@rule("logsumexp")
def _logsumexp(b: Builder, like: Tensor, x: Tensor, dims: Dims, *_: Any) -> Tensor:
    return b.reshape(_log_sum_exp(b, b.cast(x, like.dtype), dims), like.shape)


def _unnormalised(b: Builder, x: Tensor, dim: int) -> Tensor | None:
    """The `z` of `x = z - logsumexp(z, dim)`, the form that a `Categorical` gives its logits."""
    match b.source(x, "sub"):
        case (Tensor() as z, Tensor() as shift) if args := b.source(shift, "logsumexp"):
            same = args[0].is_set_to(z) and _axes(z, args[1]) == _axes(z, dim)
            return z if same and shift.ndim == z.ndim else None
    return None


@rule("_softmax")
def _softmax(b: Builder, like: Tensor, x: Tensor, dim: int, _: bool) -> Tensor | None:
    if _unnormalised(b, x, dim) is None:
        return None
    # Renormalised, because subtracting from huge logits loses digits.
    odds = b.map(np.exp, x)
    return b.map(np.divide, odds, _total(b, odds, dim))


@rule("_softmax_backward_data")
def _softmax_backward(b: Builder, like: Tensor, grad: Tensor, y: Tensor, dim: int, _: Any) -> Any:
    along = _total(b, b.map(np.multiply, grad, y), dim)
    return b.map(np.multiply, b.map(np.subtract, grad, along), y)


# Choosing and indexing


def _logits(b: Builder, probabilities: Tensor, dim: int) -> Tensor | None:
    """What a `Categorical` made `probabilities` from. Choosing needs no more than that."""
    args = b.source(probabilities, "_softmax")
    if args is None or _axes(probabilities, args[1]) != _axes(probabilities, dim):
        return None
    return _unnormalised(b, args[0], dim)


def _best(b: Builder, like: Tensor, scores: Tensor, dim: int) -> Tensor:
    shape = [size for axis, size in enumerate(scores.shape) if axis != dim % scores.ndim]
    best = b.call(kernels.best, b.contiguous(scores), dim, shape=shape, dtype=like.dtype)
    return best.view(like.shape)


@rule("argmax")
def _argmax(b: Builder, like: Tensor, x: Tensor, dim: int | None = None, *_: Any) -> Tensor | None:
    if dim is None or x.ndim == 0 or (logits := _logits(b, x, dim)) is None:
        return None
    return _best(b, like, logits, dim)


def _random_fill(name: str, b: Builder, like: Tensor, _: Tensor, *args: Any) -> Tensor | None:
    """Torch makes the draw, so that a replay uses the same random numbers as the function."""
    if any(isinstance(arg, Tensor) for arg in args):
        return None
    out = b.adopt(torch.empty_like(like))
    if out.stride() != like.stride() and not like.is_contiguous():
        raise Untraceable("it fills a slice with random numbers")
    fill = partial(kernels.fill, getattr(Tensor, f"{name}_"), args)
    b.steps.append(Step(fill, (), (out,), in_torch=True, has_effect=True))
    return out


RANDOM_FILLS = {name: partial(_random_fill, name) for name in ("normal", "exponential", "uniform")}


@rule("multinomial")
def _multinomial(b: Builder, like: Tensor, p: Tensor, count: int, *_: Any) -> Tensor | None:
    if count != 1 or (logits := _logits(b, p, -1)) is None:
        return None
    # As torch does: the largest p / E, for exponential E.
    race = _random_fill("exponential", b, torch.empty(p.shape, dtype=p.dtype), p)
    assert race is not None
    return _best(b, like, b.map(np.subtract, logits, b.map(np.log, race)), -1)


def _flat_positions(b: Builder, x: Tensor, dim: int, index: Tensor) -> Tensor | None:
    """Where one `index` per row of `x` lies in the flattened `x`. Raises if out of range."""
    if x.ndim != 2 or dim % 2 != 1 or index.shape != (len(x), 1):
        return None
    rows = b.call(kernels.count, shape=[len(x)], dtype=torch.int64)
    columns = b.reshape(index, [-1])
    shape = tuple(x.shape)
    return b.call(kernels.positions, rows, columns, shape, shape=rows.shape, dtype=torch.int64)


@rule("gather")
def _gather(b: Builder, like: Tensor, x: Tensor, dim: int, index: Tensor, **_: Any) -> Any:
    if (positions := _flat_positions(b, x, dim, index)) is None:
        return None
    return b.call(kernels.take, x, positions, shape=[len(x)], dtype=x.dtype).view(like.shape)


@rule("scatter_add")
def _scatter_add(
    b: Builder, like: Tensor, x: Tensor, dim: int, index: Tensor, source: Tensor
) -> Tensor | None:
    positions = _flat_positions(b, x, dim, index)
    if positions is None or not b.equals(x, 0) or source.shape != index.shape:
        return None
    flat = b.call(kernels.place, positions, source[:, 0], shape=[x.numel()], dtype=x.dtype)
    return flat.view(like.shape)


@rule("one_hot")
def _one_hot(b: Builder, like: Tensor, index: Tensor, classes: int) -> Tensor:
    rows = like.view(-1, classes)
    positions = _flat_positions(b, rows, 1, b.reshape(index, [-1, 1]))
    return b.call(kernels.place, positions, 1, shape=[like.numel()], dtype=like.dtype).view_as(like)
