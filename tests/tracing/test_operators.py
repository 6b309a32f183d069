"""Operators on the particular values that random calls would seldom find."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.distributions import Categorical
from torch.nn import functional as F

from tests.compiler.cpus import OTHER_CPUS, use_cpu
from tests.tracing.compare import batches, check, draw, with_gradients


@pytest.fixture(autouse=True, params=["host", *OTHER_CPUS])
def cpu(request, monkeypatch):
    use_cpu(monkeypatch, request.param)


def test_the_gradient_of_relu_is_zero_even_under_an_infinite_one():
    check(with_gradients(lambda x: x.relu().sqrt()), batches(4), gradients=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_deviation_of_equal_numbers_is_zero(dtype):
    calls = [(np.full((2, 9), value, dtype),) for value in np.linspace(0.1, 3, 30)]
    check(lambda x: [x.std(-1) > 0], calls)


@pytest.mark.parametrize("shape", [(5000,), (2, 5000), (5000, 2), (40, 3), (40, 9), (3, 4, 5)])
@pytest.mark.parametrize("reduction", [torch.sum, torch.mean, torch.std, torch.logsumexp])
def test_long_and_middle_axes(reduction, shape):
    for dim in range(len(shape)):
        function = with_gradients(partial(reduction, dim=dim))
        check(function, batches(*shape, dtype=np.float64), gradients=True)


def test_rounding_errors_do_not_pile_up_in_a_long_sum():
    check(lambda x: [x.mean(0)], [(np.full((500_000, 2), 0.1, np.float32),)])


def test_zero_times_infinity_is_nan_in_a_product_with_one_number():
    check(lambda x, y: [x @ y, y @ x.T], [(np.float32([[np.inf], [1]]), np.float32([[0]]))])


def test_the_norm_of_one_huge_number_does_not_overflow():
    check(lambda x: [x.norm()], [(np.float32([-1e30]),)])


def test_features_gathered_onto_an_empty_tensor():
    def gather(x):
        return torch.cat([torch.cat([torch.tensor([]), x[:, :2]], 1), x.abs()], 1)

    check(with_gradients(gather), batches(3, 4), gradients=True)


@pytest.mark.parametrize(
    "scale",
    [lambda x: x.float().div(2.0, rounding_mode="floor"), lambda x: x.to(torch.bool) / 2.0],
    ids=["floored", "as booleans"],
)
def test_pixels_that_are_not_merely_scaled_before_a_convolution(scale):
    calls = batches(2, 3, 4, 4, dtype=np.uint8)
    check(lambda x: [F.conv2d(scale(x), torch.ones(2, 3, 3, 3))], calls)


def test_a_convolution_whose_weight_has_an_unusual_stride_along_an_axis_of_one():
    rng = np.random.default_rng(0)
    calls = [(draw(rng, (1, 2, 3, 5), np.float64), draw(rng, (2, 2, 2, 1), np.float64))]
    function = with_gradients(lambda x, weight: F.conv2d(x, weight.permute(0, 2, 3, 1)))
    check(function, calls, gradients=True)


def test_logits_less_a_multiple_of_their_logsumexp_are_not_normalised():
    check(lambda x: [x.sub(x.logsumexp(-1, True), alpha=-200).softmax(-1)], batches(2, 5))


def test_a_write_in_place_is_computed_in_the_wider_dtype():
    check(lambda x, y: [x.clone().mul_(y)], [(np.float32([1e-30, 0]), np.float64([1e60, 1e60]))])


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
    check(lambda x: [x.t().contiguous().view(torch.uint8) + 1], batches(3, 2), replayed=None)


def test_a_constant_keeps_the_signs_of_its_zeros():
    check(lambda x: [x / torch.tensor([0.0, -0.0])], batches(2))


def test_a_number_that_the_dtype_cannot_hold():
    check(lambda x: [x * 1e40, x > 1e40], batches(3))
    check(lambda x: [x + 300, x < 300], batches(3, dtype=np.uint8))


@pytest.mark.skipif(torch.__version__ < "2.12", reason="torch itself refuses such a bound")
def test_a_bound_that_the_dtype_cannot_hold():
    check(lambda x: [x.clamp(max=2**40)], batches(9, dtype=np.int32))


def test_negative_numbers_whose_hashes_collide():
    check(lambda x: [x.sum(-1), x.sum(-2), x * -1, x * -2], batches(3, 3))


def indexed(rng, rows, columns, shape):
    return [(draw(rng, (rows, columns)), rng.integers(columns, size=shape)) for _ in range(3)]


INDEXING = {
    "gather": lambda x, i: x.gather(1, i[:, None]),
    "scatter_add": lambda x, i: torch.zeros_like(x).scatter_add(1, i[:, None], x[:, :1]),
    "one_hot": lambda x, i: F.one_hot(i, x.shape[1]) * x,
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
