"""From one seed, a replay draws what the function draws, and leaves the generator the same."""

import random

import numpy as np
import pytest
import torch
from torch import distributions as D

from pg_plugins.tracing import Traced
from tests.tracing.compare import (
    assert_same,
    batches,
    check,
    eager,
    with_gradients,
)

DRAWS = {
    "randn_like": lambda x: x + torch.randn_like(x),
    "rand": lambda x: x * torch.rand(x.shape),
    "two alike": lambda x: x + torch.randn(x.shape) - torch.randn(x.shape),
    "unused": lambda x: (torch.rand(3), x + torch.rand(1))[1],
    "randint": lambda x: x + torch.randint(5, x.shape),
    "randperm": lambda x: x[torch.randperm(len(x))],
    "normal_ on a slice": lambda x: torch.zeros(len(x), 6)[:, ::2].normal_(),
    "bernoulli of constants": lambda x: x * torch.bernoulli(torch.full(x.shape, 0.5)),
    "dropout of a transpose": lambda x: torch.dropout(x.t(), 0.5, True),
    "gumbel_softmax": lambda x: torch.nn.functional.gumbel_softmax(x, hard=True),
    "multinomial": lambda x: torch.multinomial(x.abs(), 1),
    "multinomial of a softmax": lambda x: torch.multinomial(x.softmax(-1), 1),
    "multinomial of one row": lambda x: torch.multinomial(x[0].softmax(-1), 1),
    "multinomial of columns": lambda x: torch.multinomial(x.softmax(0).t(), 1),
    "multinomial, several": lambda x: torch.multinomial(x.softmax(-1), 4, replacement=True),
    "Normal": lambda x: D.Normal(x, x.exp()).sample(),
    "Normal, reparametrised": lambda x: D.Normal(x, x.exp()).rsample((2,)),
    "Categorical": lambda x: D.Categorical(logits=x).sample(),
    "Categorical, masked": lambda x: D.Categorical(
        logits=x.masked_fill(x < x.amax(-1, keepdim=True) - 1, -torch.inf)
    ).sample(),
    "Categorical, split": lambda x: torch.stack(
        [D.Categorical(logits=part).sample() for part in x.split(2, -1)], 1
    ),
    "Categorical, 3-d": lambda x: D.Categorical(logits=x.expand(2, *x.shape)).sample(),
    "Bernoulli": lambda x: D.Bernoulli(logits=x).sample(),
    "Beta": lambda x: D.Beta(x.exp(), 2).rsample(),
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_draw(name):
    # Torch fills 16 numbers or more in another way than fewer.
    for rows, dtype in [(1, np.float32), (9, np.float32), (9, np.float64)]:
        calls = batches(rows, 5, count=6, dtype=dtype)
        replayed = name != "normal_ on a slice"
        check(with_gradients(DRAWS[name]), calls, gradients=True, replayed=replayed)


def test_nan_logits_are_an_error_in_a_replay_too():
    traced = check(lambda x: [D.Categorical(logits=x).sample()], batches(2, 3))
    with pytest.raises(ValueError, match="NaN"):
        traced(np.full((2, 3), np.nan, np.float32))


def test_an_infinite_logit_is_an_error_in_a_replay_too():
    traced = check(lambda x: [D.Categorical(logits=x).sample()], batches(1, 3))
    for logits in ([0, np.inf, 0], [-np.inf] * 3):
        with pytest.raises((ValueError, RuntimeError)):
            traced(np.float32([logits]))


class Noisy(torch.nn.Module):
    def __init__(self, source, draw):
        super().__init__()
        self.source, self.draw = source, draw

    def forward(self, x):
        return [x + self.draw(self.source)]


SOURCES = {
    "torch": (torch.Generator().manual_seed, lambda source: torch.rand(1, generator=source)),
    "numpy": (np.random.default_rng, lambda source: source.integers(100) // 90),
    "python": (random.Random, lambda source: source.randrange(100) // 90),
    "numpy's global": (np.random.seed, lambda _: np.random.randint(100) // 90),
}


@pytest.mark.parametrize("name", SOURCES)
def test_a_generator_of_the_users_own(name):
    seeded, draw = SOURCES[name]
    calls = batches(2, count=40)
    network = Noisy(seeded(1), draw)
    expected = [eager(network, arrays) for arrays in calls]
    network = Noisy(seeded(1), draw)
    traced = Traced(network, [network])
    for arrays, result in zip(calls, expected, strict=True):
        assert_same(traced(*arrays), result)


IMAGE_DRAWS = {
    "randn_like": torch.randn_like,
    "rand_like": torch.rand_like,
    "rand_like, by pixel": lambda x: torch.rand_like(x.flatten(2).mT),
    "randint_like": lambda x: torch.randint_like(x, 9),
    "bernoulli": lambda x: x.sigmoid().bernoulli(),
    "bernoulli_": lambda x: torch.empty_like(x).bernoulli_(x.sigmoid()),
    "normal": lambda x: torch.normal(x, x.exp()),
    "poisson": lambda x: torch.poisson(x.exp()),
    "gamma": lambda x: torch._standard_gamma(x.exp()),
}


@pytest.mark.parametrize("name", IMAGE_DRAWS)
def test_a_draw_does_not_follow_the_order_in_which_a_replay_keeps_images(name):
    torch.manual_seed(0)
    layer = torch.nn.Conv2d(3, 4, 3)
    check(lambda x: [IMAGE_DRAWS[name](layer(x))], batches(2, 3, 6, 5), [layer])
