"""Networks large enough for a replay to use torch's kernels and another layout in memory."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from threadpoolctl import threadpool_info, threadpool_limits
from torch import nn

from pg_plugins.compiler import builder
from pg_plugins.tracing import Traced, threads_for
from tests.tracing.compare import batches, check, eager, with_gradients

pytestmark = pytest.mark.usefixtures("as_library_code")


class Block(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Viewed(nn.Module):
    """Flattens as many users do, in a way that needs the channels to come first in memory."""

    def forward(self, x):
        return x.view(len(x), -1)


def convolutional(*middle):
    return nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), *middle, Viewed(), nn.LazyLinear(4))


ACTIVATIONS = [nn.Tanh, nn.ReLU, nn.SiLU, nn.ELU, nn.LeakyReLU, nn.Sigmoid, nn.GELU]
IMAGE_LAYERS = {kind.__name__: lambda kind=kind: [kind()] for kind in ACTIVATIONS} | {
    "pooled": lambda: [nn.MaxPool2d(3, 2), nn.ReLU(inplace=True), nn.AdaptiveAvgPool2d(2)],
    "residual": lambda: [Block(nn.ReLU(), nn.Conv2d(8, 8, 3, padding=1, groups=2, bias=False))],
    "normalised": lambda: [nn.BatchNorm2d(8), nn.GroupNorm(2, 8), nn.Dropout2d(), nn.Dropout()],
    "transposed": lambda: [nn.ConvTranspose2d(8, 1, 2, 2), nn.Tanh(), nn.Conv2d(1, 2, 1)],
}


def assert_replays(network, calls):
    """To within rounding of each result's largest element: long sums differ in their order."""
    network(torch.from_numpy(calls[0][0]))
    function = with_gradients(network, list(network.parameters()))
    traced = Traced(function, [network], gradients=True)
    for seed, arrays in enumerate(calls):
        torch.manual_seed(seed)
        expected = eager(function, arrays, gradients=True)
        torch.manual_seed(seed)
        for ours, theirs in zip(traced(*arrays), expected, strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-4 * max(np.abs(theirs).max(), 1))
        assert traced.replayed, traced.status


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("bias", [True, False])
def test_wide_networks(activation, bias):
    torch.manual_seed(0)
    layers = nn.Linear(5, 160), activation(), nn.Linear(160, 130, bias), activation()
    assert_replays(nn.Sequential(*layers, nn.Linear(130, 2)), batches(257, 5))


@pytest.mark.parametrize("name", IMAGE_LAYERS)
@pytest.mark.parametrize("rows", [1, 12])
def test_convolutional_networks(name, rows):
    torch.manual_seed(0)
    assert_replays(convolutional(*IMAGE_LAYERS[name]()), batches(rows, 3, 10, 9))


def test_images_given_as_bytes():
    class Scaled(nn.Module):
        def forward(self, x):
            return x.float() / 3.0

    torch.manual_seed(0)
    network = nn.Sequential(Scaled(), convolutional(nn.ReLU()))
    assert_replays(network, batches(4, 3, 10, 9, dtype=np.uint8))


def test_a_large_product_in_double_precision_stays_so():
    weight = torch.randn(160, 160, dtype=torch.float64)
    check(lambda x: [x @ weight], batches(200, 160, dtype=np.float64), [weight])


def test_work_too_large_to_record_runs_eagerly(monkeypatch):
    monkeypatch.setattr(builder, "MAX_BYTES", 1000)
    traced = check(lambda x: [x.exp() * 2], batches(100), replayed=False)
    assert traced.status == "eager: it is too large to record"


def test_large_work_has_torchs_threads_and_not_numpys_as_well():
    def counts():
        blas = {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}
        return torch.get_num_threads(), blas

    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        with threadpool_limits(2, "blas"):
            with threads_for(10**9):
                during = counts()
            assert during[0] == 2
            assert 1 in during[1]
            assert counts() == (2, {2})
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize(
    "view",
    [lambda w: w[:, :160], lambda w: w[:, ::2].T, lambda w: w[0, :160].expand(160, 160)],
    ids=["sliced", "strided", "expanded"],
)
def test_onednn_gets_dense_operands_since_it_crawls_on_others(view, monkeypatch):
    def product(x, weight, bias, *_):
        dense.append(bias.is_contiguous() and (weight.is_contiguous() or weight.T.is_contiguous()))
        return nn.functional.linear(x, weight, bias)

    dense, weight = [], torch.randn(160, 320) / 100
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", product)
    check(lambda x: [torch.addmm(weight[:, 0], x, view(weight))], batches(200, 160), [weight])
    assert set(dense) == {True}


def test_onednn_is_not_used_once_it_is_turned_off(monkeypatch):
    weight = torch.randn(160, 160) / 100
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", None)
    check(lambda x: [x @ weight], batches(200, 160), [weight])


def test_threads_that_record_an_lstm_together_leave_onednn_on(monkeypatch):
    flags, inside, overlaps = torch.backends.mkldnn.flags, [], []

    @contextmanager
    def lingering(**settings):
        with flags(**settings):
            inside.append(None)
            time.sleep(0.02)
            overlaps.append(len(inside) > 1)
            yield
            inside.pop()

    def record(lstm):
        Traced(lambda x: lstm(x)[:1], [lstm])(np.zeros((1, 1, 2), np.float32))

    monkeypatch.setattr(torch.backends.mkldnn, "enabled", True)
    monkeypatch.setattr(torch.backends.mkldnn, "flags", lingering)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(record, [nn.LSTM(2, 2), nn.LSTM(2, 2)]))
    assert set(overlaps) == {False}
    assert torch.backends.mkldnn.enabled
