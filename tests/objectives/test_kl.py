"""The KL divergence against sums and integrals of the densities."""

import pytest
import torch
from torch import distributions as D
from torch.testing import assert_close
from torchrl.modules import MaskedCategorical, TanhNormal, TruncatedNormal

from pg_plugins.functional.actions import Product
from pg_plugins.functional.distributions import kl_divergence, parameters

LINE = torch.linspace(-12, 40, 20_001, dtype=torch.float64)[:, None]
UNIT = torch.linspace(0, 1, 20_001, dtype=torch.float64)[1::2, None]
PAIRS = torch.cartesian_prod(torch.arange(2.0), torch.arange(2.0)).double()[:, None]
LEGAL = torch.tensor([[True, False, True, True]])

# A distribution of batch shape [1] from four numbers, and an even grid over its support.
FAMILIES = {
    "categorical": (lambda x: D.Categorical(logits=x), torch.arange(4)[:, None]),
    "probabilities": (lambda x: D.Categorical(probs=x.exp()), torch.arange(4)[:, None]),
    "one_hot": (lambda x: D.OneHotCategorical(logits=x), torch.eye(4)[:, None]),
    "masked": (lambda x: MaskedCategorical(x, mask=LEGAL), torch.tensor([[0], [2], [3]])),
    "bernoulli": (lambda x: D.Independent(D.Bernoulli(logits=x[:, :2]), 1), PAIRS),
    "product": (lambda x: Product([D.Categorical(logits=y) for y in x.split(2, 1)]), PAIRS),
    "poisson": (lambda x: D.Poisson(x[:, 0].exp()), torch.arange(50.0).double()[:, None]),
    "normal": (lambda x: D.Normal(x[:, 0], x[:, 1].exp()), LINE),
    "gumbel": (lambda x: D.Gumbel(x[:, 0], 1 + x[:, 1].exp(), validate_args=False), LINE),
    "beta": (lambda x: D.Beta(2 + x[:, 0].exp(), 2 + x[:, 1].exp()), UNIT),
    "truncated": (
        lambda x: TruncatedNormal(x[:, :1], x[:, 1:2].sigmoid(), low=0.0, high=1.0),
        UNIT[..., None],
    ),
    "scaled_tanh": (
        lambda x: TanhNormal(x[:, :1], x[:, 1:2].sigmoid(), low=0.0, high=4.0),
        4 * UNIT[..., None],
    ),
}


def divergence(p, q):
    return kl_divergence(p, parameters(p, [1]), parameters(q, [1]))


@pytest.mark.parametrize("name", FAMILIES)
def test_it_is_the_mean_log_ratio(name):
    make, points = FAMILIES[name]
    p, q = map(make, 0.3 * torch.randn(2, 1, 4, dtype=torch.float64))
    if name == "masked":
        log_p, log_q = (torch.stack([d.log_prob(x) for x in points]) for d in (p, q))
    else:
        log_p, log_q = p.log_prob(points), q.log_prob(points)
    expected = (log_p.softmax(0) * (log_p - log_q)).sum(0)
    assert expected > 1e-4
    assert_close(divergence(p, q), expected, rtol=1e-5, atol=0)


def test_a_correlated_gaussian_on_paper():
    p = D.MultivariateNormal(torch.zeros(1, 2), torch.tensor([[2.0, 1], [1, 1]]))
    q = D.MultivariateNormal(torch.ones(1, 2), torch.eye(2))
    assert divergence(p, q).item() == pytest.approx((3 + 2 - 2) / 2)


@pytest.mark.parametrize(
    "make",
    [
        lambda x: D.Bernoulli(logits=torch.tensor([x])),
        lambda x: D.Categorical(logits=torch.tensor([[0.0, x]])),
    ],
)
def test_it_is_finite_where_a_probability_rounds_to_0(make):
    assert divergence(make(0.0), make(200.0)).item() == pytest.approx(100 - 0.693147)


def test_a_distribution_without_an_exact_kl_is_refused():
    loc = torch.zeros(1, 1, requires_grad=True)
    shifted = D.TransformedDistribution(D.Normal(0 * loc, 1), D.AffineTransform(loc, 1))
    with pytest.raises(NotImplementedError, match="learned transform"):
        divergence(shifted, shifted)
    with pytest.raises(NotImplementedError, match=r"KL.*StudentT"):
        divergence(D.StudentT(torch.ones(1)), D.StudentT(torch.ones(1)))
