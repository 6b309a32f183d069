"""Runs a function through `Traced` and through plain torch, and insists that they agree."""

import numpy as np
import torch

from pg_plugins.tracing import Traced, differentiate

SPECIALS = [np.inf, -np.inf, np.nan, 0.0, -0.0, 1.0, -1.0]


def eager(function, arrays, gradients=False):
    with torch.set_grad_enabled(gradients):
        outputs = function(*(torch.from_numpy(array.copy()) for array in arrays))
    return [output.numpy(force=True).copy() for output in outputs]


def assert_same(found, expected):
    assert len(found) == len(expected)
    # Whatever has been through float32 is only that precise.
    tolerance = 2e-4 if any(array.dtype == np.float32 for array in expected) else 1e-9
    for ours, theirs in zip(found, expected, strict=True):
        assert isinstance(ours, np.ndarray)
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if theirs.dtype.kind == "f":
            np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance / 10)
        else:
            np.testing.assert_array_equal(ours, theirs)


def check(function, calls, watch=(), *, gradients=False, replayed=True):
    """Compare on each tuple of arrays in `calls`, and the random state that they leave behind.

    `replayed=None` accepts either path.
    """
    traced = Traced(function, watch, gradients=gradients)
    for seed, arrays in enumerate(calls):
        torch.default_generator.manual_seed(seed)
        expected = eager(function, arrays, gradients)
        state = torch.get_rng_state()
        torch.default_generator.manual_seed(seed)
        assert_same(traced(*arrays), expected)
        assert torch.equal(torch.get_rng_state(), state)
        assert replayed in (None, traced.replayed), traced.status
    return traced


def with_gradients(function, parameters=()):
    """`function`'s result, then the gradients of a weighted sum of it, for every float input."""

    def with_its_gradients(*inputs):
        inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
        result = function(*inputs)
        if not result.requires_grad:
            return [result]
        # Unequal weights, so that a gradient in the wrong place shows.
        weights = torch.linspace(-1, 2, result.numel(), dtype=result.dtype).view(result.shape)
        leaves = [x for x in (*inputs, *parameters) if x.requires_grad]
        return [result, *torch.autograd.grad(result, leaves, weights, materialize_grads=True)]

    return with_its_gradients


def weighted_sum(result):
    return (result * torch.linspace(-1, 2, result.numel()).view(result.shape)).sum()


def plain_training(network, array):
    """The network's result, and each parameter's gradient or None, by torch alone."""
    network.zero_grad()
    result = network(torch.from_numpy(array.copy()))
    weighted_sum(result).backward()
    return [result.detach(), *(p.grad for p in network.parameters())]


class Training:
    """`plain_training`, through a trace that may have islands."""

    def __init__(self, network):
        def function(x):
            result = network(x)
            gradients, rest = differentiate(weighted_sum(result), list(network.parameters()))
            return [result, rest, *gradients]

        self.network, self.traced = network, Traced(function, [network], trains=True)

    def __call__(self, array):
        result, rest, *replayed = self.traced(array.copy())
        self.network.zero_grad()
        if rest:
            rest()
        for parameter, part in zip(self.network.parameters(), replayed, strict=True):
            if part is not None:
                real = 0 if parameter.grad is None else parameter.grad
                parameter.grad = torch.from_numpy(part) + real
        return [torch.from_numpy(result), *(p.grad for p in self.network.parameters())]


def draw(rng, shape, dtype=np.float32, specials=0.0):
    """A random array, in which a share `specials` of the floats are infinite, NaN, 0 or 1."""
    if dtype is np.bool_:
        return np.asarray(rng.random(shape) < 0.5)
    if np.issubdtype(dtype, np.integer):
        return np.asarray(rng.integers(0 if dtype is np.uint8 else -5, 6, shape), dtype)
    odd = rng.random(shape) < specials
    return np.where(odd, rng.choice(SPECIALS, shape), rng.normal(size=shape)).astype(dtype)


def batches(*shape, count=3, dtype=np.float32):
    """Calls for a function of one array."""
    rng = np.random.default_rng(0)
    return [(draw(rng, shape, dtype),) for _ in range(count)]
