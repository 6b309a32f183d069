"""The losses' values and gradients, against paper, an exact MDP and TorchRL."""

import math

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch.testing import assert_close
from torchrl.modules import ProbabilisticActor, TanhNormal
from torchrl.objectives import ClipPPOLoss

from pg_plugins.estimators import KStepTD
from pg_plugins.functional.surrogates import adapted_kl_coefficient, standardized
from pg_plugins.objectives import PolicyGradientLoss, PPOClipLoss, PPOPenaltyLoss, TRPOLoss
from tests import mdp as exact
from tests.mdp import MASK, MDP, Table
from tests.objectives.actors import (
    KINDS,
    gradient,
    make_actor,
    make_batch,
    make_critic,
    perturb,
    reference_kl,
)

LOSSES = [PolicyGradientLoss, TRPOLoss, PPOClipLoss, PPOPenaltyLoss]
LN2, LN3 = math.log(2), math.log(3)


def on_paper(kind, **options):
    """A fair coin has become (3/4, 1/4), so the ratios are 3/2 and 1/2. V is 1."""
    actor = exact.actor(torch.zeros(1, 2))
    critic = TensorDictModule(Table(torch.ones(1, 1)), ["observation"], ["state_value"])
    entries = {
        "observation": [0, 0],
        "action": [0, 1],
        "action_log_prob": [-LN2, -LN2],
        "advantage": [2.0, -1.0],
        "state_value": [0.0, 0.9],
        "value_target": [4.0, 0.0],
    }
    batch = TensorDict({key: torch.tensor(x) for key, x in entries.items()}, [2])
    loss = kind(actor, critic, **options)
    if kind is PPOPenaltyLoss:
        loss.remember(batch)
    next(actor.parameters()).data[0, 0] = LN3
    return loss, batch


@pytest.mark.parametrize(
    ("kind", "options", "name", "expected"),
    [
        (PolicyGradientLoss, {}, "loss_objective", LN2 - LN3),
        (PolicyGradientLoss, {}, "entropy", 2 * LN2 - 0.75 * LN3),
        (PolicyGradientLoss, {"entropy_coeff": 4}, "loss_entropy", 3 * LN3 - 8 * LN2),
        (PolicyGradientLoss, {}, "loss_critic", (9 + 1) / 4),
        (PolicyGradientLoss, {"clip_value": 0.5}, "value_error", (3.5**2 + 1) / 2),
        (TRPOLoss, {}, "loss_objective", -(3 - 0.5) / 2),
        (TRPOLoss, {"reduction": "sum"}, "loss_objective", -(3 - 0.5)),
        (TRPOLoss, {"normalize_advantage": True}, "loss_objective", -(0.5**0.5) / 2),
        (PPOClipLoss, {}, "loss_objective", -(2.4 - 0.8) / 2),
        (PPOClipLoss, {}, "clip_fraction", 1),
        (PPOClipLoss, {"clip_epsilon": 0.6}, "clip_fraction", 0),
        (PPOClipLoss, {}, "kl_approx", LN2 - LN3 / 2),
        (PPOPenaltyLoss, {}, "loss_objective", -(3 - 0.5) / 2),
        (PPOPenaltyLoss, {"kl_coeff": 2}, "loss_kl", 2 * LN2 - LN3),
    ],
)
def test_on_paper(kind, options, name, expected):
    loss, batch = on_paper(kind, **options)
    assert loss(batch)[name].item() == pytest.approx(expected, abs=1e-6)


def test_the_penalty_pulls_the_logits_back_by_the_difference_of_the_probabilities():
    loss, batch = on_paper(PPOPenaltyLoss, kl_coeff=4)
    assert_close(
        gradient(loss(batch).select("loss_kl"), loss.actor_network), torch.tensor([1.0, -1])
    )


@pytest.mark.parametrize(("kl", "beta"), [(0.016, 6), (0.014, 3), (0.007, 3), (0.006, 1.5)])
def test_the_adaptive_penalty(kl, beta):
    assert adapted_kl_coefficient(3, kl, target=0.01) == beta


@pytest.mark.parametrize(("kl", "limit"), [(0.0, 2**-27), (1.0, 2**27)])
def test_the_adaptive_penalty_stays_usable_when_its_target_is_out_of_reach(kl, limit):
    beta = 1.0
    for _ in range(2_000):
        beta = adapted_kl_coefficient(beta, kl, target=0.01)
    assert beta == limit


@pytest.mark.parametrize(
    ("advantage", "ratio", "moves"),
    [
        *[(2.0, 0.5, True), (2.0, 1.0, True), (2.0, 1.19, True), (2.0, 1.21, False)],
        *[(-2.0, 1.5, True), (-2.0, 1.0, True), (-2.0, 0.81, True), (-2.0, 0.79, False)],
    ],
)
def test_the_four_cases_of_ppos_gradient(advantage, ratio, moves):
    loss, batch = on_paper(PPOClipLoss)
    batch = batch[:1].update(
        {"advantage": [advantage], "action_log_prob": [math.log(0.75 / ratio)]}
    )
    score = torch.tensor([0.25, -0.25])
    assert_close(-gradient(loss(batch), loss.actor_network), moves * advantage * ratio * score)


@pytest.mark.parametrize("kind", LOSSES)
def test_at_the_old_policy_every_surrogate_has_the_true_gradient(kind):
    mdp, logits = MDP.random()
    data, probability = mdp.trajectories(logits)
    KStepTD(gamma=mdp.gamma, k=1, value_network=exact.critic(mdp.values(logits)[0]))(data)
    data["step_weight"] = probability[:, None, None] * mdp.gamma ** data["step_count"].double()
    loss = kind(exact.actor(logits), reduction="sum")
    if kind is PPOPenaltyLoss:
        loss.remember(data)
    assert_close(-gradient(loss(data), loss), mdp.gradient(logits).flatten(), atol=1e-12, rtol=0)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "bernoulli"])
def test_ppo_has_the_gradient_of_torchrls(kind):
    actor, critic = make_actor(kind), make_critic()
    batch, both = make_batch(actor, [40]), torch.nn.ModuleList([actor, critic])
    perturb(actor)
    # Without a closed form, TorchRL draws new actions to estimate the entropy.
    shared = {"entropy_coeff": 0.0 if "tanh" in kind else 0.1, "critic_coeff": 0.7}
    ours = PPOClipLoss(actor, critic, **shared)(batch)
    theirs = ClipPPOLoss(actor, critic, loss_critic_type="l2", functional=False, **shared)(batch)
    assert 0 < ours["clip_fraction"] < 1
    assert_close(gradient(ours, both), gradient(theirs, both))


@pytest.mark.parametrize("kind", KINDS)
def test_the_penalty_is_the_exact_kl(kind):
    actor = make_actor(kind).double()
    loss = PPOPenaltyLoss(actor, reduction="none")
    batch = loss.remember(make_batch(actor))
    old = actor.get_dist(batch.copy())
    perturb(actor)
    assert_close(loss(batch)["kl"], reference_kl(old, actor.get_dist(batch.copy())))
    assert gradient(loss(batch), actor).isfinite().all()


@pytest.mark.parametrize("kind", LOSSES)
def test_masked_steps_are_as_if_they_were_not_there(kind):
    actor = make_actor("normal")
    loss = kind(actor, make_critic(), normalize_advantage=True, entropy_coeff=0.1)
    batch = PPOPenaltyLoss(actor).remember(make_batch(actor, [3, 4]))
    perturb(actor)
    mask = torch.rand(3, 4) < 0.6
    batch["advantage"][~mask] = 1e6
    padded, plain = loss(batch.copy().set(MASK, mask)), loss(batch[mask])
    assert_close(padded.to_dict(), plain.to_dict())
    assert_close(gradient(padded, loss), gradient(plain, loss))


def test_a_single_advantage_is_not_standardised():
    x = torch.tensor([3.0, 9.0])
    assert standardized(x[:1]) == standardized(x, torch.tensor([True, False]))[0] == 3


def squashed_actor(loc, scale):
    table = Table(torch.tensor([[loc], [scale]], dtype=torch.float64))
    table.forward = lambda observation: tuple(table.table[:, None] + observation)
    module = TensorDictModule(table, ["observation"], ["loc", "scale"])
    return ProbabilisticActor(module, in_keys=["loc", "scale"], distribution_class=TanhNormal)


def squashed_batch(unsquashed):
    entries = {"action": unsquashed.tanh(), "unsquashed_action": unsquashed}
    entries |= {"observation": 0 * unsquashed, "advantage": torch.ones_like(unsquashed)}
    return TensorDict(entries, unsquashed.shape[:1])


def test_a_saturated_action_has_its_exact_log_probability():
    batch = squashed_batch(torch.tensor([[31.0]], dtype=torch.float64))
    assert batch["action"] == 1
    loss = PolicyGradientLoss(squashed_actor(30.0, 1.0))
    log_normal, log_slope = -0.5 - math.log(2 * math.pi) / 2, 2 * LN2 - 62
    assert -loss(batch)["loss_objective"].item() == pytest.approx(log_normal - log_slope)
    assert (-gradient(loss(batch), loss)).tolist() == pytest.approx([1, 0])


def test_the_entropy_bonus_of_a_squashed_gaussian_has_the_true_gradient_on_average():
    noise = torch.linspace(-8, 8, 401, dtype=torch.float64)
    chance, at = (-noise.square() / 2).softmax(0), torch.tensor([0.7, 1.3], dtype=torch.float64)

    def entropy(p):  # less a constant
        return p[1].log() - 2 * chance @ (p[0] + p[1] * noise).cosh().log()

    loss = PolicyGradientLoss(squashed_actor(0.7, 1.3), entropy_coeff=1, reduction="none")
    bonus = -loss(squashed_batch(0.7 + 1.3 * noise[:, None]))["loss_entropy"] @ chance
    assert_close(gradient({"loss_": bonus}, loss), torch.func.grad(entropy)(at))
