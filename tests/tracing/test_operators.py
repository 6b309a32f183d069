"""Each operator, and its gradient, against torch."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.distributions import Categorical
from torch.nn import functional as F

from tests.tracing.compare import batches, check, draw, with_gradients

pytestmark = pytest.mark.filterwarnings(r"ignore:std\(\). degrees of freedom")


def written(write):
    """The result of an in-place `write` to a copy of the first argument."""

    def function(x, *others):
        x = x.clone()
        write(x, *others)
        return x

    return function


def normalised(x):
    return x - x.logsumexp(-1, keepdim=True)


# Of one tensor of any shape and dtype that torch allows.
UNARY = {
    "view": lambda x: x.reshape(-1) * 2,
    "clone": lambda x: x.clone(),
    "to float64": lambda x: x.double(),
    "to float32": lambda x: x.float(),
    "to bool": lambda x: x.bool(),
    "to int64": lambda x: x.nan_to_num(0, 9, -9).long(),
    "fill": written(lambda x: x.fill_(3)),
    "zero": written(lambda x: x.zero_()),
    "ones_like": lambda x: torch.ones_like(x) + x,
    "zeros_like": lambda x: x + torch.zeros_like(x),
    "full_like": lambda x: torch.full_like(x, 3) * x,
    "new_ones": lambda x: x.new_ones(2, *x.shape) * x,
    "new_zeros": lambda x: x.new_zeros(()) * x,
    "new_full": lambda x: x.new_full((), 2) - x,
    "empty_like": lambda x: torch.empty_like(x).copy_(x),
    "literal": lambda x: x[..., None] * torch.tensor([1, 2]),
    "abs": torch.abs,
    "bitwise_not": torch.bitwise_not,
    "exp": torch.exp,
    "expm1": torch.expm1,
    "log": torch.log,
    "log1p": torch.log1p,
    "logical_not": torch.logical_not,
    "neg": torch.neg,
    "reciprocal": torch.reciprocal,
    "sqrt": torch.sqrt,
    "tanh": torch.tanh,
    "relu": torch.relu,
    "threshold": lambda x: F.threshold(x, 0.5, 2),
    "sigmoid": torch.sigmoid,
    "silu": F.silu,
    "elu": F.elu,
    "scaled elu": partial(F.elu, alpha=0.5),
    "leaky relu": F.leaky_relu,
    "steep leaky relu": partial(F.leaky_relu, negative_slope=2.0),
    "times one": lambda x: x * 1.0,
    "times zero": lambda x: x * 0,
    "plus zero": lambda x: x + 0.0,
    "plus a number": lambda x: x + 2.5,
    "minus a negative": lambda x: x - -3,
    "rsub": lambda x: torch.rsub(x, 2, alpha=3),
    "over a number": lambda x: x / 4,
    "over zero": lambda x: x / 0,
    "above a number": lambda x: x > 0.5,
    "above a negative": lambda x: x > -1,
    "first power": lambda x: x**1,
    "square": lambda x: x**2,
    "float square": lambda x: x**2.0,
    "cube": lambda x: x**3,
    "power of two": lambda x: 2.0**x,
    "clamp": lambda x: x.clamp(-0.5, 1),
    "clamp, crossed": lambda x: x.clamp(2, 1),
    "clamp above": lambda x: x.clamp(max=1),
    "clamp_min": lambda x: x.clamp_min(0),
    "clamp to infinity": lambda x: x.clamp(0, torch.inf),
    "where with numbers": lambda x: torch.where(x > 0, x, -1e8),
    "masked_fill": lambda x: x.masked_fill(x > 0, 3),
    "sum": torch.sum,
    "sum to float64": lambda x: x.sum(dtype=torch.float64),
    "mean": torch.mean,
    "mean to float64": lambda x: x.mean(dtype=torch.float64),
    "std": torch.std,
    "norm": torch.linalg.vector_norm,
    "1-norm": lambda x: torch.linalg.vector_norm(x, 1),
    "argmax": torch.argmax,
    "no rule": torch.sin,
    "no rule, in place": written(lambda x: x.cos_()),
    "in place": written(lambda x: x.mul_(2).add_(1).relu_()),
}
# Of two tensors that broadcast.
BINARY = {
    name: getattr(torch, name)
    for group in (
        ("add", "sub", "mul", "div", "maximum", "minimum", "eq", "ne", "ge", "gt", "le", "lt"),
        ("bitwise_and", "bitwise_or", "logical_and", "logical_or"),
    )
    for name in group
} | {
    "add, scaled": lambda x, y: torch.add(x, y, alpha=2),
    "sub, scaled": lambda x, y: torch.sub(x, y, alpha=3),
    "floor division": lambda x, y: torch.div(x, y.abs() + 1, rounding_mode="floor"),
    "pow": lambda x, y: x.abs() ** y.abs(),
    "clamp to tensors": lambda x, y: x.clamp(y, y + 1),
    "where": lambda x, y: torch.where(x > y, x, y),
    "masked_fill by another": lambda x, y: x.masked_fill(y > 0, 2),
    "copy": lambda x, y: (x + y).copy_(y > 0),
    "add in place": lambda x, y: (x + y).add_(y),
    "compare in place": lambda x, y: (x + y).gt_(y),
}
# Of one tensor and one of its dimensions.
ALONG = {
    "sum along": lambda x, d: x.sum(d),
    "sum along two": lambda x, d: x.sum(sorted({0, d % max(x.ndim, 1)}), keepdim=True),
    "mean along": lambda x, d: x.mean(d, keepdim=True),
    "std along": lambda x, d: x.std(d),
    "biased std": lambda x, d: x.std(d, correction=0, keepdim=True),
    "norm along": lambda x, d: torch.linalg.vector_norm(x, dim=d),
    "logsumexp": lambda x, d: x.logsumexp(d),
    "softmax": lambda x, d: x.softmax(d),
    "log_softmax": lambda x, d: x.log_softmax(d),
    "softmax of normalised": lambda x, d: normalised(x).softmax(d),
    "argmax along": lambda x, d: x.argmax(d, keepdim=True),
    "cat": lambda x, d: torch.cat([x, x * 2, x], d),
    "cat of one": lambda x, d: torch.cat([x], d),
    "cat of two dtypes": lambda x, d: torch.cat([x, x > 0, x.float()], d),
    "stack": lambda x, d: torch.stack([x, x * 2], d),
    "split": lambda x, d: x.split(2, d)[-1] * 2,
}
# The function, and its arguments' shapes given three sizes.
PRODUCTS = {
    "mm": (torch.mm, lambda a, b, c: [(a, b), (b, c)]),
    "mv": (torch.mv, lambda a, b, c: [(a, b), (b,)]),
    "dot": (torch.dot, lambda a, b, c: [(a,), (a,)]),
    "bmm": (torch.bmm, lambda a, b, c: [(c, a, b), (c, b, a)]),
    "matmul": (torch.matmul, lambda a, b, c: [(c, a, b), (b, 2)]),
    "addmm": (torch.addmm, lambda a, b, c: [(c,), (a, b), (b, c)]),
    "addmm, scaled": (
        lambda *xs: torch.addmm(*xs, beta=2, alpha=3),
        lambda a, b, c: [(a, 1), (a, b), (b, c)],
    ),
    "linear": (F.linear, lambda a, b, c: [(2, a, b), (c, b), (c,)]),
}
OPERATORS = [*UNARY, *BINARY, *ALONG, *PRODUCTS]

FLOATS = [np.float32, np.float64]
ANY_DTYPE = [*FLOATS, np.bool_, np.uint8, np.int32, np.int64]
LAYOUTS = [
    lambda x: x,
    lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    lambda x: torch.stack([x, x], -1)[..., 1],
    lambda x: x[:1].expand(x.shape) if x.ndim else x,
]


def pick(rng, options):
    return options[rng.integers(len(options))]


def random_call(name, rng, sizes, ranks):
    """The operator as a function of tensors alone, and random shapes that suit it."""
    shape = tuple(pick(rng, sizes) for _ in range(pick(rng, ranks)))
    if name in UNARY:
        return UNARY[name], [shape]
    if name in ALONG:
        dim = int(rng.integers(-len(shape), len(shape))) if shape else 0
        return lambda x: ALONG[name](x, dim), [shape]
    if name in BINARY:
        other = tuple(pick(rng, [1, size, size]) for size in shape[rng.integers(len(shape) + 1) :])
        return BINARY[name], pick(rng, [[shape, other], [other, shape], [shape, shape]])
    function, shapes = PRODUCTS[name]
    return function, shapes(*(pick(rng, sizes) for _ in range(3)))


def compare(name, rounds, dtypes, sizes=(1, 2, 3, 9), ranks=(0, 1, 2, 2, 3), specials=0.0):
    """Check random calls of an operator. Returns how many of them torch accepts."""
    rng, accepted = np.random.default_rng(list(name.encode())), 0
    for _ in range(rounds):
        operator, shapes = random_call(name, rng, sizes, ranks)
        # The deviation of equal numbers has a test of its own, and that of one is NaN.
        layouts = [pick(rng, LAYOUTS[:-1] if "std" in name else LAYOUTS) for _ in shapes]
        replayed = None if "std" in name or 0 in sizes else True
        kinds = [pick(rng, dtypes) for _ in shapes]
        kinds = [kinds[0]] * len(kinds) if name in PRODUCTS else kinds
        calls = [
            [draw(rng, *spec, specials) for spec in zip(shapes, kinds, strict=True)]
            for _ in range(3)
        ]

        @with_gradients
        def function(*xs, operator=operator, layouts=layouts):
            return operator(*(layout(x) for layout, x in zip(layouts, xs, strict=True)))

        try:
            function(*map(torch.from_numpy, calls[0]))
        except (RuntimeError, IndexError):
            continue
        check(function, calls, gradients=True, replayed=replayed)
        accepted += 1
    return accepted


def test_the_gradient_of_relu_is_zero_even_under_an_infinite_one():
    check(with_gradients(lambda x: x.relu().sqrt()), batches(4), gradients=True)


@pytest.mark.parametrize("name", OPERATORS)
def test_any_shape_layout_and_dtype(name):
    assert compare(name, 5, FLOATS) + compare(name, 8, ANY_DTYPE) >= 2


@pytest.mark.parametrize("name", [name for name in OPERATORS if not name.startswith("bitwise")])
def test_infinities_and_nan(name):
    assert compare(name, 6, FLOATS, specials=0.3)


def test_empty_tensors():
    for name in OPERATORS:
        compare(name, 4, [*FLOATS, np.int64], (0, 0, 2), (1, 2))


def test_the_deviation_of_equal_numbers_is_zero():
    calls = [(np.full((2, 9), value, np.float32),) for value in np.linspace(0.1, 3, 30)]
    check(lambda x: [x.std(-1) > 0], calls)


@pytest.mark.parametrize("shape", [(5000,), (2, 5000), (5000, 2), (40, 3), (40, 9), (3, 4, 5)])
@pytest.mark.parametrize("name", ["sum along", "mean along", "std along", "logsumexp"])
def test_long_and_middle_axes(name, shape):
    for dim in range(len(shape)):
        function = with_gradients(partial(ALONG[name], d=dim))
        check(function, batches(*shape, dtype=np.float64), gradients=True)


EXTREMES = [[1e30, -1e30, 3e38], [1e-30, 1e-40, 0], [88, 89, -104], [1e7, 1e7 + 1, 1e7 - 1]]


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(function, id=name)
        for name, function in {
            "sigmoid": torch.sigmoid,
            "tanh": torch.tanh,
            "logsumexp": lambda x: x.logsumexp(-1),
            "probabilities": lambda x: Categorical(logits=x).probs,
            "entropy": lambda x: Categorical(logits=x).entropy(),
            "mode": lambda x: Categorical(logits=x).mode,
        }.items()
    ],
)
def test_extreme_values(function):
    check(with_gradients(function), [(np.float32([row]),) for row in EXTREMES], gradients=True)


def test_the_deviation_of_huge_numbers_does_not_overflow():
    check(lambda x: [x.std()], [(np.float32([1e20, -1e20, 3e20]),)])


def test_a_view_as_another_dtype():
    check(lambda x: [x.view(torch.int32) + 1], batches(3), replayed=None)


def test_a_constant_keeps_the_signs_of_its_zeros():
    check(lambda x: [x / torch.tensor([0.0, -0.0])], batches(2))


def test_a_number_that_the_dtype_cannot_hold():
    check(lambda x: [x * 1e40, x > 1e40], batches(3), replayed=None)
    check(lambda x: [x + 300, x < 300], batches(3, dtype=np.uint8), replayed=None)


def test_negative_numbers_whose_hashes_collide():
    check(lambda x: [x.sum(-1), x.sum(-2), x * -1, x * -2], batches(3, 3))


def indexed(rng, rows, columns, shape):
    return [(draw(rng, (rows, columns)), rng.integers(columns, size=shape)) for _ in range(3)]


INDEXING = {
    "gather": lambda x, i: x.gather(1, i[:, None]),
    "gather two": lambda x, i: x.gather(-1, torch.stack([i, i], 1)),
    "gather from a view": lambda x, i: (x.t() * 2).t().gather(1, i[:, None]),
    "gather from a repeat": lambda x, i: x[:1].expand(x.shape).gather(1, i[:, None]),
    "gather down": lambda x, i: x.t().gather(0, i[None]),
    "scatter_add": lambda x, i: torch.zeros_like(x).scatter_add(1, i[:, None], x[:, :1]),
    "scatter_add onto": lambda x, i: x.scatter_add(1, i[:, None], x[:, :1]),
    "one_hot": lambda x, i: F.one_hot(i, x.shape[1]) * x,
    "one_hot by keyword": lambda x, i: F.one_hot(i[0], num_classes=x.shape[1]) * x,
    "index": lambda x, i: x[torch.arange(len(x)), i],
    "index_select": lambda x, i: x.index_select(1, i),
    "log_prob": lambda x, i: Categorical(logits=x).log_prob(i),
    "cross entropy": F.cross_entropy,
}


@pytest.mark.parametrize("name", INDEXING)
def test_indexing(name):
    rng = np.random.default_rng(0)
    for rows, columns in [(1, 1), (1, 3), (4, 2), (5, 9)]:
        check(with_gradients(INDEXING[name]), indexed(rng, rows, columns, rows), gradients=True)


@pytest.mark.parametrize("index", [-1, 3])
@pytest.mark.parametrize("name", ["gather", "scatter_add", "one_hot"])
def test_an_index_out_of_range_is_an_error_in_a_replay_too(name, index):
    calls = indexed(np.random.default_rng(0), 2, 3, 2)
    traced = check(lambda x, i: [INDEXING[name](x, i)], calls)
    with pytest.raises((IndexError, RuntimeError)):
        traced(calls[0][0], np.array([0, index]))


def test_the_argmax_of_a_softmax_is_torchs_for_nan_and_infinity():
    rows = [[0, 1, 2], [0, -np.inf, 1], [0, np.inf, 1], [np.nan, 1, 0]]
    check(lambda x: [x.softmax(-1).argmax(-1)], [(np.float32([row]),) for row in rows])


def test_the_mode_of_logits_that_round_to_equal_probabilities():
    def probability_of_the_mode(x):
        distribution = Categorical(logits=x)
        return [distribution.probs.gather(1, distribution.mode[:, None])]

    check(probability_of_the_mode, [(np.float32([[0, 1e-9]]),)])


def test_arrays_in_any_layout_are_read_and_left_alone():
    array = np.arange(12, dtype=np.float32).reshape(3, 4)
    array.flags.writeable = False
    calls = [(array[::-1],), (np.asfortranarray(array),), (np.broadcast_to(array[0], (3, 4)),)]
    check(lambda x: [x.reshape(-1) * 2], calls)


def test_one_array_given_twice_at_first_is_two_inputs_later():
    (x,), (y,), _ = batches(3)
    check(lambda a, b: [a - 2 * b], [(x, x), (x, y)])


def test_a_second_derivative():
    def curvature(x):
        (slope,) = torch.autograd.grad(x.tanh().logsumexp(-1).sum(), x, create_graph=True)
        return slope

    check(with_gradients(curvature), batches(4, 3), gradients=True)
