"""Says in steps the torch operators that small networks, gradients and optimisers use.

Each rule takes the builder, the result that torch gave (for its shape and dtype) and the
operator's arguments. An operator without a rule, or whose rule returns None, runs through torch.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pg_plugins._torch import DECOMPOSITIONS, TorchDispatchMode
from pg_plugins.compiler.builder import Builder, Operand, Unsupported
from pg_plugins.compiler.ir import Step, tensors_in
from pg_plugins.compiler.products import LARGEST, product
from pg_plugins.functional.errors import NotFinite

Rule = Callable[..., Tensor | None]
Dims = int | Sequence[int] | None

RULES: dict[str, Rule] = {}
_BAD_LOGITS = NotFinite, "The logits of a categorical distribution are NaN or infinite."


def rule[R: Rule](*names: str, promotes: bool = False) -> Callable[[R], R]:
    """Register a rule. If it `promotes`, its tensors reach it in the dtype of the result."""

    def register(function: R) -> R:
        RULES.update(dict.fromkeys(names, partial(_apply, function, promotes)))
        return function

    return register


def _apply(
    function: Rule, promotes: bool, b: Builder, like: Tensor, *args: Any, **options: Any
) -> Tensor | None:
    """Call a rule, unless it is one of the cases that no rule should have to think of."""
    is_known = all(map(b.is_constant, tensors_in(args))) and function not in (_empty, _multinomial)
    if is_known or like.numel() == 0:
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


# Operators that torch itself can say in terms of the others


class _Decomposing(TorchDispatchMode):
    """Applies the rule of each operator that is called on values."""

    def __init__(self, b: Builder) -> None:
        super().__init__()
        self._builder = b

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        b, name, kwargs = self._builder, op.overloadpacket.__name__, kwargs or {}
        if name in RULES:
            like = op(*args, **kwargs)
            if (value := RULES[name](b, like, *args, **kwargs)) is not None:
                return b.cast(value, like.dtype).expand(like.shape)
        with self:  # An operator such as `contiguous` is nothing but calls of others.
            if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        if op.is_view:
            return op(*args, **kwargs)
        raise NotImplementedError


def _decomposed(name: str, b: Builder, like: Tensor, *args: Any, **options: Any) -> Tensor | None:
    packet = getattr(torch.ops.aten, name)
    overloads = [getattr(packet, overload) for overload in packet.overloads()]
    known = [DECOMPOSITIONS[op] for op in overloads if op in DECOMPOSITIONS]
    if not known or not like.is_floating_point():
        return None
    try:
        with _Decomposing(b):
            return known[0](*args, **options)
    except RuntimeError:  # Some part has no rule, or cannot view a value's layout.
        return None


_DECOMPOSED = """
    addcdiv addcmul elu elu_backward leaky_relu leaky_relu_backward lerp logsumexp relu
    silu silu_backward tanh_backward threshold_backward
    _softmax
"""
for _name in _DECOMPOSED.split():
    rule(_name, promotes=True)(partial(_decomposed, _name))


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
@rule("zero", "scalar_tensor")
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
    out = b.allocate(like.shape, like.dtype)
    for part, place in zip(parts, out.split([x.shape[dim] for x in parts], dim), strict=True):
        b.assign(place, part)
    return out


@rule("stack")
def _stack(b: Builder, like: Tensor, parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    return _cat(b, like, [part.unsqueeze(dim) for part in parts], dim)


# Elementwise


def _elementwise(function: str, b: Builder, like: Tensor, *xs: Operand) -> Tensor:
    return b.map(function, *(b.cast(x, like.dtype) for x in xs))


def _compare(function: str, swaps: bool, b: Builder, _: Tensor, x: Tensor, y: Operand) -> Tensor:
    operands = [b.cast(each, torch.result_type(x, y)) for each in ((y, x) if swaps else (x, y))]
    return b.map(function, *operands, dtype=torch.bool)


def _logical(function: str, b: Builder, _: Tensor, x: Tensor, y: Operand = True) -> Tensor:
    return b.map(function, b.cast(x, torch.bool), b.cast(y, torch.bool))


for _name in ("abs", "exp", "expm1", "log", "log1p", "maximum", "minimum", "sqrt", "tanh"):
    rule(_name, promotes=True)(partial(_elementwise, _name))
for _name in ("and", "or"):
    rule(f"bitwise_{_name}", promotes=True)(partial(_elementwise, _name))
    rule(f"logical_{_name}")(partial(_logical, _name))
rule("logical_not")(partial(_logical, "xor"))
for _name in ("eq", "ne", "lt", "le"):
    rule(_name)(partial(_compare, _name, False))
rule("gt")(partial(_compare, "lt", True))
rule("ge")(partial(_compare, "le", True))
rule("bitwise_not")(lambda b, like, x: b.map("xor", x, -1))
rule("neg")(lambda b, like, x: b.map("mul", x, -1))
rule("reciprocal", promotes=True)(lambda b, like, x: b.map("div", 1, x))


@rule("sigmoid", promotes=True)
def _sigmoid(b: Builder, like: Tensor, x: Tensor) -> Tensor:
    return b.map("div", 1, b.map("add", b.map("exp", b.map("mul", x, -1)), 1))


@rule("sigmoid_backward", promotes=True)
def _sigmoid_backward(b: Builder, like: Tensor, grad: Tensor, y: Tensor) -> Tensor:
    return b.map("mul", b.map("mul", grad, b.map("sub", 1, y)), y)


@rule("mul", promotes=True)
def _mul(b: Builder, like: Tensor, x: Operand, y: Operand) -> Tensor:
    if b.equals(x, 1) or b.equals(y, 1):
        return b.cast(y if b.equals(x, 1) else x, like.dtype)
    return _elementwise("mul", b, like, x, y)


@rule("div", promotes=True)
def _div(b: Builder, like: Tensor, x: Operand, y: Operand, **rounding: Any) -> Tensor | None:
    return None if rounding else _elementwise("div", b, like, x, y)


@rule("add", promotes=True)
def _add(b: Builder, like: Tensor, x: Operand, y: Operand, alpha: float = 1) -> Tensor | None:
    if alpha == 1:
        return b.cast(x, like.dtype) if b.equals(y, 0) else _elementwise("add", b, like, x, y)
    if like.dtype != torch.float32:
        return None
    # Torch does not round the product, and a float64 holds it exactly.
    x, y, scale = (b.cast(b.cast(each, like.dtype), torch.float64) for each in (x, y, alpha))
    return b.map("add", x, b.map("mul", y, scale))


@rule("sub", promotes=True)
def _sub(b: Builder, like: Tensor, x: Operand, y: Operand, alpha: float = 1) -> Tensor | None:
    return _elementwise("sub", b, like, x, y) if alpha == 1 else None


@rule("rsub", promotes=True)
def _rsub(b: Builder, like: Tensor, x: Operand, y: Operand, alpha: float = 1) -> Tensor | None:
    return _sub(b, like, y, x, alpha)


@rule("pow", promotes=True)
def _pow(b: Builder, like: Tensor, x: Operand, exponent: Operand) -> Tensor | None:
    if b.equals(exponent, 1):
        return b.cast(x, like.dtype)
    if b.equals(exponent, 2):
        return _mul(b, like, x, x)
    if isinstance(exponent, float) and exponent == 0.5:
        return b.map("sqrt", x)
    if isinstance(x, float) and 0.5 <= x < 1:
        # This is an optimiser's `beta**step`. In float64, `exp(step * log(beta))` is exact enough.
        rate = b.constant(x, like.dtype).double().log().item()
        return b.map("exp", b.map("mul", b.cast(exponent, torch.float64), rate))
    return None


@rule("clamp", "clamp_min", promotes=True)
def _clamp(
    b: Builder, like: Tensor, x: Tensor, low: Operand | None = None, high: Operand | None = None
) -> Tensor | None:
    whole: list[Any] = [
        n for n in (low, high) if isinstance(n, int) and not like.is_floating_point()
    ]
    if any(b.constant(n, like.dtype).item() != n for n in whole):  # Torch does not wrap a bound.
        return None
    x = x if low is None else _elementwise("maximum", b, like, x, low)
    return x if high is None else _elementwise("minimum", b, like, x, high)


@rule("where")
def _where(b: Builder, like: Tensor, condition: Tensor, x: Operand, y: Operand) -> Tensor:
    return b.map("where", b.cast(condition, torch.bool), *(b.cast(v, like.dtype) for v in (x, y)))


@rule("masked_fill")
def _masked_fill(b: Builder, like: Tensor, x: Tensor, mask: Tensor, fill: Operand) -> Tensor:
    return _where(b, like, mask, fill, x)


# Products and reductions


@rule("mm", "mv", "dot", "bmm")
def _mm(b: Builder, like: Tensor, x: Tensor, y: Tensor) -> Tensor | None:
    if like.numel() * x.shape[-1] > LARGEST:
        return None
    factors = x, (y[:, None] if y.ndim == 1 else y)
    return b.reshape(product(b, *(v[(None,) * (3 - v.ndim)] for v in factors)), like.shape)


@rule("addmm")
def _addmm(b: Builder, like: Tensor, bias: Tensor, x: Tensor, y: Tensor, **scales: float) -> Any:
    result = None if scales else _mm(b, like, x, y)
    return None if result is None else b.map("add", result, bias)


def _axes(x: Tensor, dims: Dims) -> list[int]:
    """The dimensions that a reduction over `dims` really shortens."""
    chosen = [dims] if isinstance(dims, int) else dims or range(x.ndim)
    return sorted(dim % x.ndim for dim in chosen if x.ndim and x.shape[dim] > 1)


def _total(b: Builder, dims: Dims, x: Tensor, *factor: Tensor) -> Tensor:
    """The sum, with its dimensions kept. A long one is made in float64, or errors would pile up."""
    axes = _axes(x, dims)
    if not axes and not factor:
        return x
    count = math.prod(x.shape[dim] for dim in axes)
    is_long = count > (2**16 if count == x.numel() else 2**12)  # A full sum runs in parts.
    dtype = torch.float64 if is_long and x.is_floating_point() else x.dtype
    return b.cast(b.reduce("add", axes, x, *factor, dtype=dtype), x.dtype)


@rule("sum")
def _sum(b: Builder, like: Tensor, x: Tensor, dims: Dims = None, *_: Any, **__: Any) -> Tensor:
    return b.reshape(_total(b, dims, b.cast(x, like.dtype)), like.shape)


@rule("mean")
def _mean(b: Builder, like: Tensor, x: Tensor, dims: Dims = None, *_: Any, **__: Any) -> Tensor:
    return b.map("div", _sum(b, like, x, dims), x.numel() // like.numel())


@rule("std")
def _std(b: Builder, like: Tensor, x: Tensor, dims: Dims = None, **options: Any) -> Tensor | None:
    if x.dtype == torch.float64:  # With no wider dtype, equal numbers could get a spread above 0.
        return None
    x, count = b.cast(x, torch.float64), x.numel() // like.numel()  # as torch accumulates
    centred = b.map("sub", x, b.map("div", _total(b, dims, x), count))
    correction = options.get("correction")
    freedom = max(count - (1 if correction is None else correction), 0)
    squares = b.reshape(_total(b, dims, centred, centred), like.shape)
    return b.map("sqrt", b.map("div", squares, freedom))


@rule("linalg_vector_norm")
def _norm(b: Builder, like: Tensor, x: Tensor, order: float = 2, *_: Any, **__: Any) -> Any:
    if order != 2 or like.numel() > 1 or x.dtype != like.dtype:
        return None
    # The square of a lone number might overflow.
    norm = b.map("abs", x) if x.numel() == 1 else b.map("sqrt", _total(b, None, x, x))
    return norm.view(like.shape)


@rule("_softmax_backward_data")
def _softmax_backward(b: Builder, like: Tensor, grad: Tensor, y: Tensor, dim: int, _: Any) -> Any:
    return b.map("mul", b.map("sub", grad, _total(b, dim, grad, y)), y)


def _extreme(function: str, b: Builder, like: Tensor, x: Tensor, dims: Dims = None, *_: Any) -> Any:
    return b.reshape(b.reduce(function, _axes(x, dims), x), like.shape)


def _truth(function: str, b: Builder, like: Tensor, x: Tensor, dims: Dims = None, *_: Any) -> Any:
    """Unlike other reductions, these take an empty list of dimensions to mean none."""
    return None if dims == () else _extreme(function, b, like, b.cast(x, torch.bool), dims)


rule("amax")(partial(_extreme, "maximum"))
rule("any")(partial(_truth, "maximum"))
rule("all")(partial(_truth, "minimum"))


# Choosing and indexing


def _is_categorical(b: Builder, p: Tensor, dim: int) -> bool:
    """Whether `p` is `softmax(z - logsumexp(z))`, as a `Categorical` makes its probabilities."""
    softmax = b.source(p, "_softmax")
    if softmax is None or _axes(p, softmax[1]) != _axes(p, dim):
        return False
    match b.source(softmax[0], "sub"):
        case (Tensor() as z, Tensor() as shift) if args := b.source(shift, "logsumexp"):
            return args[0].is_set_to(z)
    return False


def _positions(b: Builder, x: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    """0, 1, 2 and so on along one axis of `x`."""
    shape = [size if axis == dim % x.ndim else 1 for axis, size in enumerate(x.shape)]
    return b.constant(torch.arange(x.shape[dim]).view(shape), dtype)


def _best(b: Builder, like: Tensor, scores: Tensor, dim: int) -> Tensor:
    """Where the largest score first occurs. Like a torch distribution, it refuses NaN."""
    axes = _axes(scores, dim)
    peak = b.reduce("maximum", axes, scores)
    is_peak = b.map("eq", scores, peak, dtype=torch.bool)
    size = scores.shape[dim]
    first = b.reduce(
        "minimum", axes, b.map("where", is_peak, _positions(b, scores, dim, torch.int32), size)
    )
    best = b.require(first, b.map("lt", first, size, dtype=torch.bool), _BAD_LOGITS)
    return b.reshape(b.cast(best, like.dtype), like.shape)


@rule("argmax")
def _argmax(b: Builder, like: Tensor, x: Tensor, dim: int | None = None, *_: Any) -> Tensor | None:
    if dim is None or x.ndim == 0 or not _is_categorical(b, x, dim):
        return None
    return _best(b, like, x, dim)


def _random_fill(name: str, b: Builder, like: Tensor, _: Tensor, *args: Any) -> Tensor | None:
    """Torch makes the draw, so that a replay uses the same random numbers as the function."""
    if any(isinstance(arg, Tensor) for arg in args):
        return None
    out = b.adopt(torch.empty_like(like))
    if out.stride() != like.stride() and not like.is_contiguous():
        raise Unsupported("it fills a slice with random numbers")
    method = getattr(Tensor, f"{name}_")
    fill = (lambda tensor: method(tensor, *args)) if args else method
    b.steps.append(Step("call", fill, (), (out,), has_effect=True))
    return out


RANDOM_FILLS = {name: partial(_random_fill, name) for name in ("normal", "exponential", "uniform")}


@rule("multinomial")
def _multinomial(b: Builder, like: Tensor, p: Tensor, count: int, *_: Any) -> Tensor | None:
    """As torch does, it takes the largest `p / E`, for exponential `E`."""
    if count != 1 or not _is_categorical(b, p, -1):
        return None
    race = _random_fill("exponential", b, torch.empty_like(p), p)
    assert race is not None
    return _best(b, like, b.map("div", p, race), -1)


@rule("gather")
def _gather(b: Builder, like: Tensor, x: Tensor, dim: int, index: Tensor, **_: Any) -> Any:
    if x.ndim == 0 or x.ndim != index.ndim:
        return None
    dim %= x.ndim
    x = x[tuple(slice(None if axis == dim else size) for axis, size in enumerate(index.shape))]
    return b.add("gather", None, (x, index, dim), like.shape, like.dtype)


def _is_indexed(b: Builder, x: Tensor, dim: int, index: Tensor) -> Tensor:
    """Marks the elements of `x` that `index`, whose size along `dim` is 1, points at."""
    index, size = b.cast(index, torch.int64), x.shape[dim]
    bounds = b.map("le", 0, index, dtype=torch.bool), b.map("lt", index, size, dtype=torch.bool)
    failure = IndexError, f"An index is outside 0 to {size - 1}."
    index = b.cast(b.require(index, b.map("and", *bounds), failure), torch.int32)
    return b.map("eq", index, _positions(b, x, dim, torch.int32), dtype=torch.bool)


@rule("scatter_add")
def _scatter_add(b: Builder, _: Tensor, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Any:
    if x.ndim == 0 or not index.shape == source.shape == x.narrow(dim, 0, 1).shape:
        return None
    return b.map("where", _is_indexed(b, x, dim, index), b.map("add", x, source), x)


@rule("one_hot")
def _one_hot(b: Builder, like: Tensor, index: Tensor, classes: int) -> Tensor:
    return _is_indexed(b, like, -1, index.unsqueeze(-1))
