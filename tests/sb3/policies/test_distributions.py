"""Masked, Beta and mixed distributions against paper, enumeration and quadrature."""

import itertools
import math

import numpy as np
import pytest
import torch
from gymnasium import spaces

from pg_plugins.functional.actions import ScaledBeta, masked_categorical
from pg_plugins.functional.distributions import kl_divergence, parameters
from pg_plugins.sb3.policies.heads import ActionHeads

close = torch.testing.assert_close


def kl(p, q):
    return kl_divergence(p, parameters(p, p.batch_shape), parameters(q, q.batch_shape))


def test_masked_choice_on_paper():
    legal = torch.tensor([[True, False, True]])
    logits = torch.tensor([[1.0, 99.0, 3.0]]).log().requires_grad_()
    p, q = masked_categorical(logits, legal), masked_categorical(torch.zeros(1, 3), legal)
    assert p.probs[0, 1] == 0
    close(p.probs, torch.tensor([[0.25, 0, 0.75]]))
    assert p.entropy().item() == pytest.approx(0.25 * math.log(4) + 0.75 * math.log(4 / 3))
    assert kl(p, q).item() == pytest.approx(0.25 * math.log(0.5) + 0.75 * math.log(1.5), 1e-5)
    [score] = torch.autograd.grad(p.log_prob(torch.tensor([0])), logits, retain_graph=True)
    close(score, torch.tensor([[0.75, 0, -0.75]]))
    [slope] = torch.autograd.grad(p.entropy() + kl(p, q) + kl(q, p), logits)
    assert slope.isfinite().all()
    assert slope[0, 1] == 0


def test_one_legal_choice_is_certain_however_unlikely():
    only = masked_categorical(torch.tensor([1e9, -1e9, 0]), torch.tensor([False, True, False]))
    assert (only.sample(), only.entropy(), only.log_prob(torch.tensor(1))) == (1, 0, 0)


def test_beta_on_paper():
    """Beta(2, 3) has the density 12 x (1 - x)^2."""
    beta = ScaledBeta(*torch.tensor([2.0, 3, -1, 3]))
    assert beta.log_prob(torch.tensor(0.0)).exp() == pytest.approx(12 * 0.25 * 0.75**2 / 4)
    assert beta.mean == pytest.approx(-1 + 4 * 0.4)
    assert beta.log_prob(torch.tensor([-1.0, 3.0])).isfinite().all()


MIXED = spaces.Tuple([spaces.Discrete(3), spaces.Box(-1, 2, (1,)), spaces.MultiBinary(2)])
MASK = torch.tensor([[1, 0, 1, 1, 1, 0, 1]]).bool()


def mixed(seed, family, state_variance, rows):
    heads = ActionHeads(MIXED, family, state_variance)
    outputs = torch.randn(heads.n_outputs, generator=torch.Generator().manual_seed(seed)).double()
    heads.proba_distribution(outputs.expand(rows, -1) / 2, torch.tensor([-0.5]).double())
    heads.apply_masking(MASK.expand(rows, -1))
    return heads.distribution


@pytest.mark.parametrize(
    ("family", "state_variance"), [("gaussian", False), ("gaussian", True), ("beta", False)]
)
def test_mixed_actions_by_enumeration_and_quadrature(family, state_variance):
    low, high = (-1, 2) if family == "beta" else (-12, 12)
    step = (high - low) / 4000
    grid = low + step * (np.arange(4000) + 0.5)
    actions = torch.tensor(list(itertools.product(range(3), grid, range(2), range(2))))
    log_p, log_q = (
        mixed(s, family, state_variance, len(actions)).log_prob(actions) for s in (0, 1)
    )
    p, q = (mixed(seed, family, state_variance, 1) for seed in (0, 1))
    mass = log_p.exp() * step

    assert not mass[(actions[:, 0] == 1) | (actions[:, 3] == 0)].any()
    assert mass.sum().item() == pytest.approx(1, 1e-5)
    assert p.entropy().item() == pytest.approx(-(mass * log_p).sum().item(), 1e-4)
    assert kl(p, q).item() == pytest.approx((mass * (log_p - log_q)).sum().item(), 1e-4)
    close(torch.distributions.kl_divergence(p, q), kl(p, q))
    torch.manual_seed(0)
    close(p.sample([20_000]).mean(0)[0], mass @ actions, rtol=0, atol=0.03)
    assert p.deterministic_sample[0, 1].item() == pytest.approx((mass @ actions)[1].item(), 1e-4)


def test_each_gaussian_has_its_own_deviations():
    space = spaces.Tuple([spaces.Box(-1, 1, (2,)), spaces.Discrete(2), spaces.Box(-1, 1, ())])
    heads = ActionHeads(space).proba_distribution(
        torch.zeros(1, 5), torch.tensor([1.0, 2, 4]).log()
    )
    squares = 1 + 1 / 4 + 1 / 16
    expected = -squares / 2 - math.log(8) - 1.5 * math.log(2 * math.pi) - math.log(2)
    assert heads.log_prob(torch.ones(1, 4)).item() == pytest.approx(expected)
