"""Natural-gradient steps, against dense linear algebra in float64."""

import copy
import math

import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torch.testing import assert_close
from torchrl.modules import TruncatedNormal

from pg_plugins.estimators import KStepTD
from pg_plugins.functional.distributions import kl_divergence, parameters
from pg_plugins.functional.natural_gradient import conjugate_gradient, fisher_product, natural_step
from pg_plugins.objectives import TRPOLoss
from pg_plugins.optim import GradientStep, NaturalGradientStep, TrustRegionStep
from tests import mdp as exact
from tests.objectives.actors import (
    FEATURES,
    KINDS,
    gradient,
    make_actor,
    make_batch,
    make_critic,
    reference_kl,
    weights,
)

STEPS = [NaturalGradientStep, TrustRegionStep]


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def mean_kl(old, new, batch):
    return reference_kl(old.get_dist(batch.copy()), new.get_dist(batch.copy())).mean()


def dense_fisher(actor, batch):
    """The Hessian of the mean KL from the present policy, row by row."""
    old, moving = copy.deepcopy(actor).requires_grad_(False), list(actor.parameters())
    slope = torch.autograd.grad(mean_kl(old, actor, batch), moving, create_graph=True)
    rows = (
        torch.autograd.grad(x, moving, retain_graph=True, materialize_grads=True)
        for x in torch.cat([part.flatten() for part in slope])
    )
    return torch.stack([torch.cat([part.flatten() for part in row]) for row in rows])


def product_of(actor, batch):
    distribution = actor.get_dist(batch.copy())
    outputs = parameters(distribution, batch.shape)
    return fisher_product(
        outputs,
        lambda new: kl_divergence(distribution, outputs.detach(), new).mean(),
        list(actor.parameters()),
    )


@pytest.mark.parametrize("kind", KINDS)
def test_the_product_and_the_step_are_those_of_the_dense_damped_matrix(kind):
    actor = make_actor(kind).double()
    batch, loss, before = make_batch(actor), TRPOLoss(actor), weights(actor)
    fisher, g = dense_fisher(actor, batch), -gradient(loss(batch), actor)
    v = torch.randn_like(g)
    assert_close(product_of(actor, batch)(v), fisher @ v, rtol=0, atol=1e-12)

    x = torch.linalg.solve(fisher + 0.05 * torch.eye(len(g), dtype=g.dtype), g)
    NaturalGradientStep(loss, max_kl=0.02, cg_damping=0.05, cg_max_steps=200)(batch)
    assert_close(weights(actor) - before, (0.04 / (g @ x)).sqrt() * x, rtol=0, atol=1e-11)


def test_the_fisher_matrix_is_the_mean_outer_product_of_the_score():
    actor = make_actor("categorical").double()
    batch = make_batch(actor, [3])
    log_probs = actor.get_dist(batch.copy()).logits.flatten()
    rows = [torch.autograd.grad(x, list(actor.parameters()), retain_graph=True) for x in log_probs]
    scores = torch.stack([torch.cat([part.flatten() for part in row]) for row in rows])
    v = torch.randn_like(scores[0])
    assert_close(product_of(actor, batch)(v), (log_probs.exp() * (scores @ v)) @ scores / 3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_undamped_a_softmax_tables_natural_gradient_is_the_advantage(dtype):
    mdp, logits = exact.MDP.random(states=2, actions=4, horizon=1)
    v, q = mdp.values(logits)
    data, probability = mdp.trajectories(logits)
    KStepTD(gamma=mdp.gamma, k=1, value_network=exact.critic(v))(data)
    data["step_weight"] = probability[:, None]
    actor = exact.actor(logits.to(dtype))
    data = data.apply(lambda x: x.to(dtype) if x.is_floating_point() else x)
    NaturalGradientStep(TRPOLoss(actor), cg_damping=0, cg_max_steps=50)(data)
    moved, advantage = weights(actor)[:4] - logits[0], q[0, 0] - v[0, 0]
    spread = (logits[0].softmax(0) @ advantage**2).sqrt()
    assert_close(moved, 0.02**0.5 * (advantage - advantage.mean()) / spread, rtol=0, atol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("max_kl", [0.01, 1.0])
def test_an_accepted_step_gains_and_keeps_the_bound(kind, max_kl):
    actor = make_actor(kind)
    batch, old, loss = make_batch(actor, [3, 8]), copy.deepcopy(actor), TRPOLoss(actor)
    stats = TrustRegionStep(loss, max_kl=max_kl, cg_damping=1e-3)(batch)
    kl = mean_kl(old, actor, batch.flatten()).item()
    assert stats["stepped"] == 1
    assert 0 < kl <= max_kl
    assert stats["kl"] == pytest.approx(kl, rel=1e-3)
    assert stats["objective"] == pytest.approx(-loss(batch)["loss_objective"].item(), 1e-6, 1e-6)
    assert stats["objective"] > batch["advantage"].mean()


def test_the_step_of_a_truncated_normal_keeps_the_bound():
    actor = make_actor("normal")
    actor[-1].distribution_class = TruncatedNormal
    batch, points = make_batch(actor), torch.linspace(-1, 1, 2001)[1::2, None, None]

    def log_densities():
        return actor.get_dist(batch.copy()).base_dist.log_prob(points).log_softmax(0)

    old, stats = log_densities(), TrustRegionStep(TRPOLoss(actor))(batch)
    kl = (old.exp() * (old - log_densities())).sum().item() / len(batch)
    assert 0 < kl < 0.01
    assert stats["kl"] == pytest.approx(kl, rel=1e-2)


def rare_action():
    """The full step raises a rare action's logit too far: the curvature grows on the way."""
    actor = exact.actor(torch.tensor([[0.0, -5.0]]))
    batch = actor(TensorDict({"observation": torch.tensor([0])}, [1])).detach()
    batch["action"], batch["advantage"] = torch.tensor([1]), torch.ones(1)
    batch["action_log_prob"] = batch["logits"].log_softmax(-1)[:, 1]
    return actor, batch


def test_the_search_takes_the_first_length_that_keeps_the_bound():
    (free, batch), (bounded, _) = rare_action(), rare_action()
    start = weights(free)
    assert NaturalGradientStep(TRPOLoss(free), cg_damping=0)(batch)["kl"] > 0.015
    TrustRegionStep(TRPOLoss(bounded), cg_damping=0, shrinking_factor=0.5)(batch)
    assert_close(weights(bounded) - start, (weights(free) - start) / 2)


def test_a_failed_search_rolls_back():
    actor, batch = rare_action()
    before = weights(actor)
    stats = TrustRegionStep(TRPOLoss(actor), cg_damping=0, shrinking_factor=0.99, max_tries=3)(
        batch
    )
    assert [stats[name] for name in ("objective", "kl", "stepped")] == pytest.approx([1, 0, 0])
    assert torch.equal(weights(actor), before)


@pytest.mark.parametrize("kind", STEPS)
@pytest.mark.parametrize("cause", ["zero gradient", "frozen", "masked"])
def test_with_nothing_to_follow_there_is_no_step(kind, cause):
    actor = make_actor("normal").requires_grad_(cause != "frozen")
    batch, before = make_batch(actor), weights(actor)
    batch["advantage"] *= cause != "zero gradient"
    batch[exact.MASK] = torch.full([12], cause != "masked")
    assert kind(TRPOLoss(actor, normalize_advantage=True))(batch)["stepped"] == 0
    assert torch.equal(weights(actor), before)


@pytest.mark.parametrize("curvature", [0.0, -1.0, math.nan, math.inf])
def test_bad_curvature_takes_no_step(curvature):
    assert natural_step(torch.ones(3), lambda v: curvature * v, 0.01, 10) is None


def test_conjugate_gradient_is_exact_after_as_many_steps_as_dimensions():
    matrix, b = torch.tensor([[4.0, 1], [1, 3]]), torch.tensor([1.0, 2])
    assert_close(conjugate_gradient(matrix.mv, b, 1), b / 4)
    assert_close(conjugate_gradient(matrix.mv, b, 2), torch.tensor([1, 7]) / 11)


@pytest.mark.parametrize("kind", STEPS)
def test_an_objective_that_is_not_finite_is_an_error(kind):
    actor = make_actor("normal")
    batch, before = make_batch(actor), weights(actor)
    batch["advantage"][0] = math.nan
    with pytest.raises(ValueError, match="objective is nan"):
        kind(TRPOLoss(actor))(batch)
    assert torch.equal(weights(actor), before)


@pytest.mark.parametrize("kind", STEPS)
def test_a_shared_trunk_moves_as_the_actors_alone(kind):
    trunk = nn.Linear(FEATURES, 4)
    actor, critic = make_actor("categorical", trunk=trunk), make_critic(trunk)
    batch, alone, head = make_batch(actor), copy.deepcopy(actor), weights(critic.module[2])
    kind(TRPOLoss(alone))(batch)
    assert kind(TRPOLoss(actor, critic))(batch)["stepped"]
    assert_close(weights(actor), weights(alone))
    assert torch.equal(weights(critic.module[2]), head)


def test_a_critics_step_that_holds_the_actor_keeps_the_bound():
    trunk = nn.Linear(FEATURES, 4)
    actor, critic = make_actor("categorical", trunk=trunk), make_critic(trunk)
    batch, loss, old = make_batch(actor), TRPOLoss(actor, critic), copy.deepcopy(actor)
    kl, error = TrustRegionStep(loss)(batch)["kl"], loss(batch)["value_error"]
    step = GradientStep(loss, torch.optim.Adam(critic.parameters(), 0.1), terms=["loss_critic"])
    step.held += actor.parameters()
    for _ in range(5):
        step(batch)
    assert loss(batch)["value_error"] < error
    assert mean_kl(old, actor, batch).item() == pytest.approx(kl, rel=1e-3)


def test_frozen_layers_stay_and_the_rest_take_their_own_natural_step():
    trunk = nn.Linear(FEATURES, 4)
    actor = make_actor("normal", trunk=trunk).double()
    batch, loss, before, n = make_batch(actor), TRPOLoss(actor), weights(actor), len(weights(trunk))
    fisher, g = dense_fisher(actor, batch)[n:, n:], -gradient(loss(batch), actor)[n:]
    x = torch.linalg.solve(fisher + 0.1 * torch.eye(len(g), dtype=g.dtype), g)
    trunk.requires_grad_(False)
    NaturalGradientStep(loss, cg_max_steps=100)(batch)
    assert_close(weights(actor) - before, nn.functional.pad((0.02 / (g @ x)).sqrt() * x, (n, 0)))


def test_masked_steps_and_training_mode_do_not_change_the_step():
    trunk = nn.Sequential(nn.Linear(FEATURES, 4), nn.BatchNorm1d(4), nn.Dropout(0.5))
    actor = make_actor("normal", trunk=trunk).double().eval()
    batch, twin, mask = make_batch(actor), copy.deepcopy(actor), torch.arange(12) % 3 > 0
    assert TrustRegionStep(TRPOLoss(twin))(batch[mask])["stepped"]
    TrustRegionStep(TRPOLoss(actor.train()))(batch.set(exact.MASK, mask))
    assert_close(list(actor.state_dict().values()), list(twin.state_dict().values()))
    assert all(module.training for module in actor.modules())


@pytest.mark.parametrize(
    "bad", [{"max_kl": 0}, {"cg_damping": -1}, {"shrinking_factor": 2}, {"max_tries": 0}]
)
def test_bad_settings_are_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        TrustRegionStep(TRPOLoss(make_actor("normal")), **bad)
