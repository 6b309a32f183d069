"""Whole layers and networks, trained side by side with and without tracing."""

import random
from copy import deepcopy

import pytest
import torch
from torch import nn

from pg_plugins.tracing import Traced
from tests.tracing.compare import assert_same, batches, eager, with_gradients

pytestmark = pytest.mark.usefixtures("as_library_code")


class First(nn.Module):
    """The first result of a layer that has several."""

    def __init__(self, layer, arguments=1):
        super().__init__()
        self.layer, self.arguments = layer, arguments

    def forward(self, x):
        return self.layer(*[x] * self.arguments)[0]


class Lookup(nn.Embedding):
    def forward(self, x):
        return super().forward((x * 2).abs().long().clamp(max=3))


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Gated(nn.Linear):
    def forward(self, x):
        return torch.cat([x, super().forward(x).sigmoid() * x], -1)[:, 1 : 1 + x.shape[1]]


ACTIVATIONS = [nn.Tanh, nn.ReLU, nn.LeakyReLU, nn.ELU, nn.SELU, nn.GELU, nn.SiLU, nn.Mish]
ACTIVATIONS += [nn.Sigmoid, nn.Softplus, nn.Softsign, nn.ReLU6, nn.Hardswish, nn.PReLU]
# Each takes the shape (3, 4, 4).
LAYERS = {kind.__name__: kind for kind in [*ACTIVATIONS, nn.LogSigmoid, nn.RReLU]} | {
    "ReLU in place": lambda: nn.Sequential(nn.Flatten(), nn.Linear(16, 2), nn.ReLU(inplace=True)),
    "ELU in place on a view": lambda: nn.Sequential(nn.Linear(4, 2), nn.ELU(inplace=True)),
    "Linear": lambda: nn.Linear(4, 2),
    "Linear without bias": lambda: nn.Linear(4, 1, bias=False),
    "GLU": nn.GLU,
    "LayerNorm": lambda: nn.LayerNorm(4),
    "plain LayerNorm": lambda: nn.LayerNorm([4, 4], elementwise_affine=False),
    "RMSNorm": lambda: nn.RMSNorm(4),
    "GroupNorm": lambda: nn.GroupNorm(2, 4),
    "BatchNorm": lambda: nn.BatchNorm1d(4),
    "cumulative BatchNorm": lambda: nn.BatchNorm1d(4, momentum=None),
    "BatchNorm without statistics": lambda: nn.BatchNorm1d(4, track_running_stats=False),
    "BatchNorm twice": lambda: nn.Sequential(norm := nn.BatchNorm1d(4), nn.Tanh(), norm),
    "InstanceNorm": lambda: nn.InstanceNorm1d(4, track_running_stats=True),
    "Dropout": nn.Dropout,
    "Dropout1d": nn.Dropout1d,
    "AlphaDropout": nn.AlphaDropout,
    "Embedding": lambda: Lookup(4, 2, padding_idx=0),
    "Embedding with max_norm": lambda: Lookup(4, 2, max_norm=0.5),
    "Conv1d": lambda: nn.Conv1d(4, 2, 3, padding=1),
    "Conv2d": lambda: nn.Sequential(nn.Unflatten(1, (1, 4)), nn.Conv2d(1, 2, 2, 2), nn.Flatten()),
    "pooling": lambda: nn.Sequential(nn.MaxPool1d(2), nn.AvgPool1d(2)),
    "LSTM": lambda: First(nn.LSTM(4, 2, batch_first=True)),
    "deep LSTM": lambda: First(nn.LSTM(4, 2, 2, dropout=0.5, bidirectional=True)),
    "LSTMCell": lambda: nn.Sequential(nn.Flatten(), First(nn.LSTMCell(16, 2))),
    "GRU": lambda: First(nn.GRU(4, 2)),
    "attention": lambda: First(nn.MultiheadAttention(4, 2, batch_first=True), 3),
    "transformer": lambda: nn.TransformerEncoderLayer(4, 2, 4, batch_first=True),
    "weight_norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 2)),
    "spectral_norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 2)),
}
LSTMS = ["LSTM", "deep LSTM"]
MUST_REPLAY = {kind.__name__ for kind in ACTIVATIONS}
MUST_REPLAY |= {"Linear", "LayerNorm", "BatchNorm", "Dropout", "Embedding", "Conv1d", "Conv2d"}


def run_beside_a_copy(network, calls, gradients):
    """Compare results and state after each call. With `gradients`, both also take an SGD step."""

    def function_of(network):
        if gradients:
            return with_gradients(network, list(network.parameters()))
        return lambda x: [network(x)]

    twin = deepcopy(network)
    traced = Traced(function_of(network), [network], gradients=gradients)
    for seed, arrays in enumerate(calls):
        torch.default_generator.manual_seed(seed)
        expected = eager(function_of(twin), arrays, gradients)
        torch.default_generator.manual_seed(seed)
        assert_same(traced(*arrays), expected)
        torch.testing.assert_close(network.state_dict(), twin.state_dict())
        for each in (network, twin) if gradients else ():
            for parameter, gradient in zip(each.parameters(), expected[2:], strict=True):
                parameter.data -= 0.01 * torch.from_numpy(gradient)
    return traced


@pytest.mark.parametrize("gradients", [False, True], ids=["forward", "gradients"])
@pytest.mark.parametrize("training", [False, True], ids=["eval", "train"])
@pytest.mark.parametrize("name", [name for name in LAYERS if name not in LSTMS])
def test_a_layer(name, training, gradients):
    torch.default_generator.manual_seed(0)
    traced = run_beside_a_copy(LAYERS[name]().train(training), batches(3, 4, 4), gradients)
    assert traced.replayed or name not in MUST_REPLAY, traced.status


@pytest.mark.parametrize("name", LSTMS)
def test_an_lstm(name):
    run_beside_a_copy(LAYERS[name](), batches(3, 4, 4), gradients=False)


def test_the_gradients_of_an_lstm():
    for name in LSTMS:
        torch.default_generator.manual_seed(0)
        run_beside_a_copy(LAYERS[name](), batches(3, 4, 4), gradients=True)


def random_network(rng, width):
    layers = []
    for _ in range(rng.randint(1, 3)):
        layers.append(nn.Linear(width, width := rng.choice([1, 2, 5, 16]), rng.random() < 0.8))
        extras = [
            nn.Dropout(0.3),
            nn.LayerNorm(width, eps=0.1),
            nn.BatchNorm1d(width, eps=0.1),
            nn.Softmax(-1),
            nn.LogSoftmax(-1),
            Gated(width, width),
            Residual(nn.Linear(width, width), nn.Tanh()),
        ]
        layers += [*rng.sample(extras, rng.randint(0, 2)), rng.choice(ACTIVATIONS)()]
    return nn.Sequential(*layers)


@pytest.mark.parametrize("seed", range(60))
def test_a_random_network(seed):
    rng = random.Random(seed)
    torch.default_generator.manual_seed(seed)
    width, dtype = rng.choice([1, 3, 8]), rng.choice(["float32", "float64"])
    network = random_network(rng, width).to(getattr(torch, dtype)).train(rng.random() < 0.5)
    calls = [
        call for rows in rng.sample([2, 3, 7, 33], 2) for call in batches(rows, width, dtype=dtype)
    ]
    rng.shuffle(calls)
    traced = run_beside_a_copy(network, calls, gradients=rng.random() < 0.75)
    assert traced.replayed, traced.status
