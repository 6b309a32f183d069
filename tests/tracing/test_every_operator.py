"""Every replayed operator against torch, on random shapes, strides, dtypes, options and values.

The environment variable OPERATOR_DRAWS sets how many random calls each case gets.
"""

import math
import os
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from pg_plugins.compiler import large
from pg_plugins.compiler.operators import RANDOM_FILLS, RULES
from tests.compiler.cpus import OTHER_CPUS, use_cpu
from tests.compiler.fences import fence_results
from tests.tracing.compare import check, eager, with_gradients
from tests.tracing.draws import DTYPES, FLOATS, WHOLE, Draw

DRAWS = int(os.environ.get("OPERATOR_DRAWS", "30"))
aten = torch.ops.aten

pytestmark = pytest.mark.filterwarnings(r"ignore:(std|var)\(\). degrees of freedom")


def unary(name, d):
    return d.apply(name)


def binary(name, d):
    return d.apply(name, d.operand())


def scaled(name, d):
    return d.apply(name, d.operand(), **d.some(alpha=d.pick(1, d.number())))


def converted(d):
    x, dtype = d.tensor(), d.pick(*DTYPES)
    if x.is_floating_point() and dtype in WHOLE[1:]:
        # Torch leaves it undefined what becomes of a number that the dtype cannot hold.
        x = x.nan_to_num().clamp(-100 * dtype.is_signed, 100)
    return x.to(dtype, copy=True, **d.some(memory_format=torch.contiguous_format))


def viewed(d):
    x = d.tensor().contiguous()
    return x.view(
        d.pick((-1,), d.shape[::-1], (1, *d.shape), getattr(torch, f"int{8 * x.element_size()}"))
    )


def filled(name, d, *value):
    x, dtype = d.tensor(), d.some(dtype=d.pick(*DTYPES))
    if name.startswith("new"):
        return getattr(x, name)(d.narrower(), *value, **dtype), x
    return getattr(torch, name)(x, *value, **dtype), x


def joined(d):
    dim, parts = d.dim(), []
    for _ in range(d.pick(1, 2, 3)):
        shape = list(d.shape or (1,))
        shape[dim] = d.size()
        parts.append(d.tensor(shape))
    if d.chance(0.3):  # Torch skips this one, though it has another number of dimensions.
        parts.insert(d.pick(0, 1), torch.tensor([], dtype=d.pick(*DTYPES)))
    return torch.cat(parts, dim)


def clamped(d):
    bound = d.pick(d.number, d.other)
    return d.apply("clamp", *d.pick((bound(), bound()), (bound(),), (None, bound())))


def activation(function, d, *options):
    x = d.tensor()
    return function(x.clone(), *options, inplace=True) if d.chance(0.3) else function(x, *options)


def backward(name, d, *options, before=()):
    """The operator that autograd runs for an activation, on any gradient at all."""
    return getattr(aten, f"{name}_backward")(d.tensor(), *before, d.tensor(), *options)


def elu_scales(d):
    return d.pick([1, 1, 1], [1.0, 1, 1], [d.pick(1, 0.5, -2) for _ in range(3)])


def elu(d):
    x = d.tensor().clone()
    return d.pick(aten.elu, aten.elu_)(x if d.kind == "ordinary" else x.detach(), *elu_scales(d))


def elu_backward(d):
    d.specials = d.specials[1:]  # Torch's gradient at NaN depends on the place in the tensor.
    return backward("elu", d, before=(*elu_scales(d), d.chance(0.2)))


def slope(d):
    return d.pick(0.01, 0.2, 0.9, d.number())


def reduced(function, d, **options):
    if d.chance(0.15):  # Long axes are summed in other ways.
        d.shape = d.pick((5000,), (2, 4100), (4100, 2), (300, 2), (40, 3), (40, 9), (3, 40, 5))
    if d.chance(0.2):
        return function(d.tensor(), **d.some(**options))
    return function(d.tensor(), dim=d.dims(), **d.some(keepdim=True, **options))


def deviation(d):
    std = reduced(torch.std, d, correction=d.pick(0, 1, 2, 0.5, -1, None))
    # Where the numbers are all but equal, the gradient is nothing but rounding error.
    return std.where(std > 0.05, std.detach())


def product(function, d, *shapes, **options):
    """`shapes` have a letter for each axis. A capital marks a tensor that may broadcast."""
    sizes = {letter: d.size() for letter in "abcd"}
    full = [tuple(sizes[letter] for letter in shape.lower()) for shape in shapes]
    full = [d.narrower(n) if shape.isupper() else n for n, shape in zip(full, shapes, strict=True)]
    return function(*d.alike(*full), **options)


def rows_and_index(d):
    """Mostly one index for each row of a matrix, which is what the rules are for."""
    if d.chance(0.7):
        d.shape = d.any_shape(2)
        dim, shape = d.pick(1, -1), (d.pick(d.shape[0], d.shape[0], 1), 1)
    else:
        dim, shape = d.dim(), [d.pick(n, min(n, 1)) for n in d.shape]
    below = d.shape[dim] if d.shape else 1
    return dim, d.tensor(shape, d.pick(torch.int64, torch.int64, torch.int32), below)


def gathered(d):
    dim, index = rows_and_index(d)
    x = d.tensor()
    # NumPy cannot hold a sparse gradient.
    return (
        x.detach().gather(dim, index, sparse_grad=True) if d.chance(0.3) else x.gather(dim, index)
    )


def scattered(d):
    dim, index = rows_and_index(d)
    (source,) = d.alike(d.pick(index.shape, index.shape, d.shape))
    x = source.new_zeros(d.shape) if d.chance(0.7) else d.tensor(dtype=d.dtype).clone()
    return d.pick(x.scatter_add, x.scatter_add_)(dim, index, source)


def one_hot(d):
    classes = d.size()
    index = d.tensor(dtype=torch.int64, below=classes)
    return F.one_hot(index, classes) if d.chance() else F.one_hot(index, num_classes=classes)


def probabilities(d, dim, z=None):
    """As a `Categorical` makes them from logits, or in a way that only looks the same."""
    z = d.tensor() if z is None else z
    change = d.pick("alpha", "other", "axis", "keepdim", "swap", "softmax", "copy", *[None] * 9)
    summed = d.tensor() if change == "other" else z
    shift = summed.logsumexp(d.dim() if change == "axis" else dim, keepdim=change != "keepdim")
    if change == "copy":
        x = z.to(d.pick(*FLOATS), copy=True).sub_(shift)
    else:
        x = shift - z if change == "swap" else z.sub(shift, alpha=-40 if change == "alpha" else 1)
    return x.softmax(d.dim() if change == "softmax" else dim)


def likeliest(d):
    """Which of two equal probabilities is the larger is up to rounding, so compare the values."""
    d.specials = (0.0, -0.0, 1.0)  # Logits that are not finite are an error in a replay.
    p = probabilities(d, dim := d.dim())
    dim = d.pick(dim, dim, dim, d.dim(), None)
    best = p.argmax(dim, keepdim=(keepdim := d.chance()))
    if dim is None:
        return p.detach().take(best)
    return p.detach().gather(dim, best if keepdim or not p.ndim else best.unsqueeze(dim))


def sampled(d):
    d.shape = d.any_shape(d.pick(1, 2, 2))
    p = probabilities(d, d.pick(-1, -1, -1, 0)) if d.chance(0.7) else d.floats().abs()
    p = p.t().contiguous().t() if d.chance(0.2) else p
    return p.multinomial(d.pick(1, 1, 1, 2), replacement=d.chance())


def random_fill(name, d, **options):
    x = d.floats()
    return getattr(d.pick(torch.empty_like, torch.clone)(x), name)(**d.some(**options))


def large_product(d):
    d.dtype = d.pick(torch.float32, torch.float32, torch.float32, torch.float64)
    rows, inner, columns = d.pick(
        (8, 520, 512), (130, 128, 129), (70, 200, 150), (4100, 16, 32), (260, 256, 257)
    )
    x, y = d.alike((rows, inner), (inner, columns))
    if d.chance(0.3):
        return x @ y
    bias = d.tensor(d.pick((columns,), d.narrower((rows, columns))), d.dtype)
    return torch.addmm(bias, x, y, **(d.some(beta=0, alpha=2) if d.chance(0.3) else {}))


def tiled_product(d):
    """Sizes on either side of those at which a product is made in another way."""
    d.dtype, d.sizes = d.pick(*FLOATS), (1, 2, 5, 7, 8, 13, 16, 33, 64, 70)
    rows, inner, columns = d.size(), d.pick(d.size(), d.size(), 512, 640), d.size()
    return torch.mm(*d.alike((rows, inner), (inner, columns)))


def enlarged(case, d):
    d.shape, d.dtype = d.pick((8200,), (91, 91), (3, 5, 24, 23)), d.pick(*FLOATS)
    return case(d)


def images(d, dtype=None):
    d.shape, d.dtype = (d.pick(0, 1, 1, 2, 3), d.pick(1, 2, 4), d.pick(3, 6), 5), d.pick(*FLOATS)
    if d.chance(0.4):
        rows, channels, *size = d.shape
        return d.tensor((rows, *size, channels), dtype or d.dtype).permute(0, 3, 1, 2)
    return d.tensor(dtype=dtype or d.dtype)


def convolved(d, x):
    channels, kernel = x.shape[1], (d.pick(1, 2, 3), d.pick(1, 2))
    groups = d.pick(1, channels)
    options = d.some(stride=2, padding=1, dilation=(1, 2)) | {"groups": groups}
    if d.chance(0.7):
        function, weight = F.conv2d, (2 * groups, channels // groups, *kernel)
    else:
        function, weight = F.conv_transpose2d, (channels, 2, *kernel)
    bias = d.tensor([2 * groups], x.dtype) if d.chance() else None
    return function(x, d.tensor(weight, x.dtype), bias, **options)


def finite(case, d):
    """For torch's own kernels, which spread a NaN differently in each layout."""
    d.kind = "ordinary"
    return case(d)


def pixels(d):
    """Bytes that are scaled as SB3 scales images, or in a way that only looks the same."""
    x = images(d, d.pick(*[torch.uint8] * 5, torch.int8))
    x = x.to(d.pick(*FLOATS * 3, torch.int8, torch.bool, torch.uint8))
    divisor = d.pick(255.0, 3.0, -0.5, 2) if d.chance(0.8) else d.other(torch.int8).abs() + 1
    x = x.div(divisor, **d.some(rounding_mode=d.pick("floor", None))) if d.chance() else x / divisor
    return convolved(d, x if x.is_floating_point() else x.float())


def pooled(d):
    x = images(d)
    return d.pick(
        partial(F.max_pool2d, kernel_size=2, **d.some(stride=1, padding=1, ceil_mode=True)),
        partial(F.avg_pool2d, kernel_size=2, **d.some(stride=1, padding=1, ceil_mode=True)),
        partial(F.adaptive_avg_pool2d, output_size=d.pick((1, 2), 2, (3, 4))),
        partial(F.adaptive_max_pool2d, output_size=d.pick(1, 2, (3, 4))),
    )(x)


def batch_norm(d):
    x = images(d)
    mean, variance, weight, bias = d.alike(*[x.shape[1:2]] * 4)
    affine = d.some(weight=weight, bias=bias)
    if d.chance():
        return F.batch_norm(x, None, None, training=True, eps=0.1, **affine)
    return F.batch_norm(x, mean.detach(), variance.detach().abs() + 1, **affine)


def any_view(d, x):
    d.shape = tuple(x.shape)
    dim, other, new = d.dim(), d.dim(), d.dim(1)
    return d.pick(
        lambda: x.transpose(dim, other),
        lambda: x.unsqueeze(new),
        lambda: x.squeeze(dim),
        lambda: x.squeeze(),
        lambda: x.expand(2, *x.shape),
        lambda: x.reshape(x.shape[::-1]),
        lambda: x.flatten(),
        lambda: x.select(dim, -1),
        lambda: x[..., 1::2],
        lambda: x.split(2, dim)[-1],
        lambda: x.unbind(dim)[0],
        lambda: x.diagonal(0, dim, other),
        lambda: x.unfold(dim, 1, 2),
        lambda: x.clone().unsqueeze_(new),
        lambda: x.clone().transpose_(dim, other),
    )()


UNARY = "abs bitwise_not exp expm1 log log1p logical_not neg reciprocal sigmoid sqrt tanh"
BINARY = "bitwise_and bitwise_or eq ge gt le lt mul ne"

# Each element of these results is right to its last few digits. A case is named for the form
# that it is there to try, or else begins with "torch" or "views".
ELEMENTWISE = {
    **{name: partial(unary, name) for name in UNARY.split()},
    **{name: partial(binary, name) for name in BINARY.split()},
    "add": partial(scaled, "add"),
    "sub": partial(scaled, "sub"),
    "rsub": lambda d: torch.rsub(d.tensor(), d.operand(), **d.some(alpha=d.pick(1, 2, -0.5))),
    "div": lambda d: d.apply(
        "div", d.operand(), **d.some(rounding_mode=d.pick(None, "floor", "trunc"))
    ),
    "pow": lambda d: (
        d.apply("pow", d.pick(1, 2, 2.0, 0.5, d.operand()))
        if d.chance(0.8)
        else d.number() ** d.tensor()
    ),
    "logical_and": lambda d: d.apply("logical_and", d.other()),
    "logical_or": lambda d: d.apply("logical_or", d.other()),
    "maximum": lambda d: d.apply("maximum", d.other()),
    "minimum": lambda d: d.apply("minimum", d.other()),
    "clamp": clamped,
    "clamp_min": partial(binary, "clamp_min"),
    "where": lambda d: torch.where(d.other(torch.bool), d.operand(), d.operand()),
    "masked_fill": lambda d: d.apply(
        "masked_fill", d.other(torch.bool), d.number() if d.chance() else d.tensor(())
    ),
    "view": viewed,
    "_unsafe_view": lambda d: d.tensor((2, 3, d.size())).transpose(0, 1).reshape(6, -1),
    "clone": lambda d: d.tensor().clone(
        **d.some(memory_format=d.pick(torch.contiguous_format, torch.channels_last))
    ),
    "_to_copy": converted,
    "copy": lambda d: d.floats().clone().copy_(d.operand(), **d.some(non_blocking=True)),
    "fill": lambda d: (
        d.tensor().clone().fill_(d.number() if d.chance() else d.tensor((), d.pick(*WHOLE)))
    ),
    "zero": lambda d: d.tensor().clone().zero_(),
    "lift_fresh": lambda d: d.tensor()[..., None] / torch.tensor([d.number(), d.number()]),
    **{
        name: lambda d, name=name: torch.mul(*filled(name, d))
        for name in ("ones_like", "zeros_like", "new_ones", "new_zeros")
    },
    **{
        name: lambda d, name=name: torch.mul(*filled(name, d, d.number()))
        for name in ("full_like", "new_full")
    },
    **{
        name: lambda d, name=name: filled(name, d)[0].copy_(d.tensor((), torch.int8))
        for name in ("empty_like", "new_empty")
    },
    "scalar_tensor": lambda d: d.tensor() * torch.scalar_tensor(d.number()),
    "empty": lambda d: torch.empty(d.shape, dtype=d.pick(*FLOATS)).copy_(d.other()),
    "empty_strided": lambda d: torch.empty_strided((2, 3), (1, 2)).copy_(d.tensor((2, 3))),
    "cat": joined,
    "stack": lambda d: torch.stack([d.tensor() for _ in range(d.pick(1, 2, 3))], d.dim(1)),
    "gather": gathered,
    "one_hot": one_hot,
    "relu": partial(activation, F.relu),
    "silu": partial(activation, F.silu),
    "leaky_relu": lambda d: activation(F.leaky_relu, d, slope(d)),
    "threshold_backward": lambda d: backward("threshold", d, d.pick(0, d.number())),
    "sigmoid_backward": partial(backward, "sigmoid"),
    "leaky_relu_backward": lambda d: backward("leaky_relu", d, slope(d), d.chance(0.2)),
    "elu_backward": elu_backward,
    "normal": lambda d: random_fill("normal_", d, mean=-1, std=2.5),
    "uniform": lambda d: random_fill("uniform_", d, **{"from": -1, "to": 3}),
    "exponential": lambda d: random_fill("exponential_", d, lambd=2),
    "amax": partial(reduced, torch.amax),
    "all": partial(reduced, torch.all),
    "any": partial(reduced, torch.any),
    "views": lambda d: any_view(d, any_view(d, any_view(d, d.tensor() * d.other()))),
    "views, changed in place": lambda d: (d.floats() * 2).mul_(d.other()).add_(1).relu_().cos_(),
    "torch, of one tensor": lambda d: d.apply(
        d.pick("sin", "floor", "sign", "erf", "isnan", "nan_to_num")
    ),
    "torch, of two tensors": lambda d: d.apply(
        d.pick("atan2", "copysign", "fmax", "logical_xor"), d.other()
    ),
    "torch, threshold": lambda d: activation(F.threshold, d, 0.5, 2),
    "torch, several results": lambda d: d.tensor().sort(
        dim=d.dim(), stable=True, descending=d.chance()
    )[d.pick(0, 1)],
    "torch, indexing": lambda d: d.tensor((3, *d.shape))[d.tensor(d.any_shape(1), torch.int64, 3)],
    "torch, random": lambda d: d.pick(
        torch.rand_like,
        torch.randn_like,
        F.dropout,
        lambda x: x.sigmoid().bernoulli(),
        lambda x: torch.normal(x, 2),
        lambda x: x.clone().cauchy_(),
    )(d.floats()),
}
# These add numbers that may cancel, so they are right to the last digits of their operands.
SUMMED = {
    "mm": lambda d: product(torch.mm, d, "ab", "bc"),
    "mv": lambda d: product(torch.mv, d, "ab", "b"),
    "dot": lambda d: product(torch.dot, d, "a", "a"),
    "bmm": lambda d: product(d.pick(torch.bmm, torch.matmul), d, "dab", "dbc"),
    "addmm": lambda d: product(
        torch.addmm, d, "AC", "ab", "bc", **d.some(beta=d.pick(0, 1, 2), alpha=d.pick(0, 1, 3))
    ),
    "mm, of a batch": lambda d: (
        product(F.linear, d, "dab", "cb", "c") + product(torch.matmul, d, "dab", "b").sum()
    ),
    "sum": lambda d: reduced(torch.sum, d, dtype=d.pick(*FLOATS, d.dtype)),
    "mean": lambda d: reduced(torch.mean, d, dtype=d.pick(*FLOATS)),
    "std": deviation,
    "linalg_vector_norm": lambda d: reduced(
        torch.linalg.vector_norm, d, ord=d.pick(2, 2.0, 1, 0, math.inf), dtype=d.pick(*FLOATS)
    ),
    "logsumexp": partial(reduced, torch.logsumexp),
    "_softmax": lambda d: probabilities(d, d.dim()),
    "_softmax_backward_data": lambda d: aten._softmax_backward_data(
        *d.alike(None, None), d.dim(), d.dtype
    ),
    "argmax": likeliest,
    "multinomial": sampled,
    "scatter_add": scattered,
    "elu": elu,
    "addcmul": lambda d: d.apply("addcmul", d.other(), d.other(), **d.some(value=d.number())),
    "addcdiv": lambda d: d.apply("addcdiv", d.other(), d.other(), **d.some(value=d.number())),
    "lerp": lambda d: d.apply("lerp", d.other(d.dtype), d.operand()),
    "tanh_backward": partial(backward, "tanh"),
    "silu_backward": partial(backward, "silu"),
    "mm, tiled": tiled_product,
    "large mm": large_product,
    "large addmm": large_product,
    "channels_last, convolution": partial(finite, lambda d: convolved(d, images(d))),
    "channels_last, pooling": pooled,
    "channels_last, batch norm": partial(finite, batch_norm),
    "scaled_bytes": partial(finite, pixels),
    "torch, along an axis": lambda d: d.apply(
        d.pick("cumsum", "log_softmax", "softmax", "amax", "argmax"), d.dim()
    ),
    "torch, layer norm": partial(finite, lambda d: F.layer_norm(d.floats(), d.shape[-1:], eps=0.1)),
}
ACTIVATIONS = ("elu", "leaky_relu", "sigmoid", "silu", "tanh", "threshold")
for name in ("silu", *(f"{activation}_backward" for activation in ACTIVATIONS)):
    table = SUMMED if name in SUMMED else ELEMENTWISE
    table[f"{name}, large"] = partial(enlarged, table[name])
CASES = ELEMENTWISE | SUMMED

# Torch has no rule for which of 0.0 and -0.0 is the larger, and a replay skips adding a zero.
ANY_ZERO = {"maximum", "minimum", "clamp", "clamp_min", "relu", "add", "amax"}


def form_of(name):
    return None if name.startswith(("torch", "views")) else name.split(",")[0]


def test_every_rule_has_a_case():
    assert {*RULES, *RANDOM_FILLS} <= set(map(form_of, CASES))


@pytest.fixture
def used(monkeypatch):
    """The names of the forms that have computed something."""
    names = set()

    def spy(name, function, *args, **options):
        if (result := function(*args, **options)) is not None and result.numel():
            names.add(name or f"large {args[1].overloadpacket.__name__}")
        return result

    for table in (RULES, RANDOM_FILLS):
        for name, function in table.items():
            monkeypatch.setitem(table, name, partial(spy, name, function))
    monkeypatch.setattr(large, "lower", partial(spy, None, large.lower))
    for name in ("channels_last", "_scaled_bytes"):
        monkeypatch.setattr(large, name, partial(spy, name.lstrip("_"), getattr(large, name)))
    return names


def largest(array):
    """The largest finite magnitude, and at least 1."""
    return float(np.abs(array[np.isfinite(array)].astype(float)).max(initial=1))


def assert_close(name, found, expected, operands):
    """The first array is the case's result. The others are gradients, which are sums."""
    single = any(array.dtype == np.float32 for array in (*operands, *expected))
    for position, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if theirs.dtype.kind != "f":
            np.testing.assert_array_equal(ours, theirs)
        elif name in SUMMED or position > 0:
            size = max(largest(theirs), math.prod(map(largest, operands)))
            np.testing.assert_allclose(ours, theirs, 0, size * (1e-5 if single else 1e-12))
        else:
            limits = np.finfo(theirs.dtype)
            np.testing.assert_allclose(ours, theirs, 16 * limits.eps, 2 * limits.smallest_subnormal)
            zeros = (theirs == 0) & (name not in ANY_ZERO)
            np.testing.assert_array_equal(np.signbit(ours[zeros]), np.signbit(theirs[zeros]))


def compare(name, seed):
    """Record one random call and replay it on other values. False if torch refuses the call."""
    case, start = CASES[name], partial(Draw, f"{name} {seed}", name in SUMMED)
    values = np.random.default_rng(seed)

    def operator(*inputs):
        return case(start(inputs=inputs))

    draws = [start(values) for _ in range(3)]
    try:
        for d in draws:
            case(d)
        # Where huge gradients overflow depends on the order in which they are added.
        gradients = d.kind != "extreme" and d.chance()
        function = with_gradients(operator) if gradients else lambda *xs: [operator(*xs)]
        eager(function, draws[0].arrays, gradients)
    except RuntimeError, IndexError, TypeError, ValueError:
        return False

    traced = check(function, [], gradients=gradients)
    for d in draws:
        torch.default_generator.manual_seed(seed)
        expected, state = eager(function, d.arrays, gradients), torch.get_rng_state()
        torch.default_generator.manual_seed(seed)
        found = traced(*d.arrays)
        assert traced.replayed, traced.status
        assert_close(name, found, expected, [operand.numpy() for operand in d.operands])
        assert torch.equal(torch.get_rng_state(), state)
    return True


def compare_many(name, count, first_seed=0):
    accepted = 0
    for seed in range(first_seed, first_seed + 100 * count):
        try:
            accepted += compare(name, seed)
        except Exception as error:
            raise AssertionError(f"compare({name!r}, {seed}) fails") from error
        if accepted == count:
            break
    assert accepted == count


@pytest.mark.parametrize("name", CASES)
def test_an_operator(name, used, monkeypatch):
    fence_results(monkeypatch)
    compare_many(name, DRAWS)
    assert form_of(name) in {*used, None}


@pytest.mark.parametrize("name", [name for name in CASES if form_of(name) in RULES])
@pytest.mark.parametrize("cpu", OTHER_CPUS)
def test_an_operator_for_another_cpu(cpu, name, monkeypatch):
    use_cpu(monkeypatch, cpu)
    fence_results(monkeypatch)
    compare_many(name, max(DRAWS // 10, 1), 100 * DRAWS * (1 + OTHER_CPUS.index(cpu)))
