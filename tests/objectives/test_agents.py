"""Estimators, losses and steps on TorchRL's multi-agent layout, against TorchRL's own."""

from copy import deepcopy
from itertools import product

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import CompositeDistribution, NormalParamExtractor, TensorDictModule
from torch.nn.utils import parameters_to_vector
from torch.testing import assert_close
from torchrl.modules import MLP, IndependentNormal, MultiAgentMLP, ProbabilisticActor
from torchrl.objectives import A2CLoss, ClipPPOLoss, KLPENPPOLoss
from torchrl.objectives.value import MultiAgentGAE

from pg_plugins.estimators import GAE, KStepTD, MonteCarlo, QMinusV
from pg_plugins.objectives import PolicyGradientLoss, PPOClipLoss, PPOPenaltyLoss, TRPOLoss
from pg_plugins.optim import GradientStep, TrustRegionStep
from pg_plugins.training import Learner

ENVS, STEPS, AGENTS = 3, 3, 3  # Equal sizes let a wrong broadcast through, so the values must tell.
SEEN, VALUE = ("agents", "observation"), ("agents", "state_value")
PARAMETERS = [("agents", "loc"), ("agents", "scale")]
OWN = {name: ("agents", name) for name in ("reward", "done", "terminated")}
WEIGHTS = {"entropy_coeff": 0.01, "critic_coeff": 0.5, "loss_critic_type": "l2"}


def networks(share_params=True, critic="central"):
    shape = {"n_agents": AGENTS, "share_params": share_params, "depth": 1, "num_cells": 8}
    body = MultiAgentMLP(5, 4, centralized=False, **shape)
    actor = ProbabilisticActor(
        TensorDictModule(torch.nn.Sequential(body, NormalParamExtractor()), [SEEN], PARAMETERS),
        in_keys=PARAMETERS,
        out_keys=[("agents", "action")],
        distribution_class=IndependentNormal,
        default_interaction_type="random",
        return_log_prob=True,
    )
    if critic == "team":
        one_value = torch.nn.Sequential(torch.nn.Flatten(-2), MLP(5 * AGENTS, 1, num_cells=[8]))
        return actor, TensorDictModule(one_value, [SEEN], ["state_value"])
    values = MultiAgentMLP(5, 1, centralized=critic == "central", **shape)
    return actor, TensorDictModule(values, [SEEN], [VALUE])


@torch.no_grad()
def rollout(actor):
    """It has rewards and flags both for the team and for each agent."""

    def outcome(*shape):
        done = torch.rand(*shape, 1) < 0.3
        terminated = done & (torch.rand(*shape, 1) < 0.5)
        entries = {"reward": torch.randn(*shape, 1), "done": done, "terminated": terminated}
        return TensorDict(entries, shape)

    shape = ENVS, STEPS, AGENTS
    data = TensorDict({"agents": TensorDict({}, shape), "next": outcome(ENVS, STEPS)}, shape[:2])
    data["next", "agents"] = outcome(*shape)
    data[SEEN], data["next", SEEN] = torch.randn(2, *shape, 5)
    return actor(data)


def keyed(part, **keys):
    part.set_keys(**keys)
    return part


def prepared(share_params=True, critic="central"):
    """Networks, the key of the value, and advantages on data that is a little out of date."""
    actor, critic = networks(share_params, critic)
    keys = {"value": critic.out_keys[0]}
    data = keyed(GAE(gamma=0.9, lmbda=0.8, value_network=critic), **keys)(rollout(actor))
    with torch.no_grad():
        for weight in actor.parameters():
            weight += 0.1 * torch.randn_like(weight)
    return actor, critic, keys, data


@pytest.mark.parametrize("critic", ["own", "central"])
@pytest.mark.parametrize("own", [(), ("reward",), ("done", "terminated"), tuple(OWN)])
def test_gae_is_torchrls(critic, own):
    actor, critic = networks(critic=critic)
    data, keys = rollout(actor), {"value": VALUE} | {name: OWN[name] for name in own}
    ours, theirs = (
        keyed(kind(gamma=0.9, lmbda=0.8, value_network=critic), **keys)(data.clone())
        for kind in (GAE, MultiAgentGAE)
    )
    for key in ("advantage", "value_target"):
        assert_close(ours[key], theirs[key])


@pytest.mark.parametrize("critic", ["own", "team"])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (KStepTD, {"k": 2}),
        (MonteCarlo, {"baseline": "value"}),
        (MonteCarlo, {"baseline": "mean", "weights": "trajectory"}),
    ],
)
def test_each_agent_is_estimated_as_if_it_were_alone(kind, options, critic):
    actor, critic = networks(critic=critic)
    data, value = rollout(actor), critic.out_keys[0]
    data["collector", "mask"] = torch.rand(ENVS, STEPS) < 0.8
    estimator = kind(gamma=0.9, value_network=critic, **options)
    result = keyed(estimator, value=value, reward=OWN["reward"])(data.clone())
    for agent in range(AGENTS):
        alone = data.exclude("agents", ("next", "agents")).clone()
        alone["next", "reward"] = data["next", "agents", "reward"][:, :, agent]
        for key, part in (("state_value", data), (("next", "state_value"), data["next"])):
            values = critic(part.copy())[value].detach()
            alone[key] = values[:, :, agent] if value == VALUE else values
        expected = kind(gamma=0.9, value_network=None, **options)(alone)
        assert_close(result["advantage"][:, :, agent], expected["advantage"])


@pytest.mark.parametrize(("shares", "critic"), [*product([True, False], ["own", "team"])])
@pytest.mark.parametrize("apart", [None, (), (-2,)])
@pytest.mark.filterwarnings("ignore:You requested advantage normalization")
def test_the_clipped_loss_is_torchrls(shares, critic, apart):
    actor, critic, keys, data = prepared(shares, critic)
    options = WEIGHTS | {"normalize_advantage": apart is not None}
    if apart and keys["value"] == VALUE:
        options["normalize_advantage_exclude_dims"] = apart
    ours, theirs = (
        keyed(kind(actor, critic, **options), **keys)(data) for kind in (PPOClipLoss, ClipPPOLoss)
    )
    assert 0 < ours["clip_fraction"] < 1
    for key in ("loss_objective", "loss_critic", "loss_entropy", "entropy"):
        assert_close(ours[key], theirs[key])


@pytest.mark.parametrize("critic", ["own", "team"])
def test_composite_actions_have_torchrls_ratios(critic):
    _, critic = networks(critic=critic)
    names = {name: ("agents", name) for name in ("move", "say")}
    logits = [("agents", "params", name, "logits") for name in names]
    layer = torch.nn.Linear(5, 4)
    body = torch.nn.Sequential(layer, NormalParamExtractor())
    actor = ProbabilisticActor(
        TensorDictModule(body, [SEEN], logits),
        in_keys=[("agents", "params")],
        distribution_class=CompositeDistribution,
        distribution_kwargs={
            "distribution_map": dict.fromkeys(names, torch.distributions.Categorical),
            "name_map": names,
        },
        return_log_prob=True,
    )
    keys = {"value": critic.out_keys[0]}
    data = keyed(GAE(gamma=0.9, lmbda=0.8, value_network=critic), **keys)(rollout(actor))
    layer.reset_parameters()
    ours, theirs = (keyed(kind(actor, critic), **keys)(data) for kind in (PPOClipLoss, ClipPPOLoss))
    assert_close(ours["loss_objective"], theirs["loss_objective"])


def test_a_loss_estimates_advantages_from_the_teams_rewards():
    actor, critic = networks()
    data, loss = rollout(actor), keyed(PPOClipLoss(actor, critic), value=VALUE)
    estimator = keyed(GAE(gamma=0.99, lmbda=0.95, value_network=critic), value=VALUE)
    assert_close(loss(data)["loss_objective"], loss(estimator(data))["loss_objective"])


def test_the_plain_and_the_penalised_loss_are_torchrls():
    actor, critic, keys, data = prepared()
    ours, theirs = (
        keyed(kind(actor, critic, **WEIGHTS), **keys)(data)
        for kind in (PolicyGradientLoss, A2CLoss)
    )
    assert_close(ours["loss_objective"], theirs["loss_objective"])

    loss = keyed(PPOPenaltyLoss(actor, critic, kl_coeff=2.0), **keys)
    data["old_distribution"] = torch.cat([data[key] for key in PARAMETERS], -1)
    ours, theirs = loss(data), keyed(KLPENPPOLoss(actor, critic, beta=2.0), **keys)(data)
    assert_close(ours["loss_objective"] + ours["loss_kl"], theirs["loss_objective"])
    assert loss(loss.remember(data))["kl"] == 0


def test_a_mask_may_leave_out_single_agents():
    actor, critic, keys, data = prepared()
    mask = data["agents", "alive"] = torch.rand(ENVS, STEPS, AGENTS, 1) < 0.7
    each = keyed(PPOClipLoss(actor, critic, reduction="none"), **keys)(data)
    masked = keyed(PPOClipLoss(actor, critic), mask=("agents", "alive"), **keys)(data)
    for key in ("loss_objective", "loss_critic"):
        assert_close(masked[key], each[key][mask[..., 0]].mean())


@pytest.mark.parametrize("trailing", [(), (1,)])
def test_an_agent_may_be_absent_from_a_team_with_one_reward_and_one_value(trailing):
    _, critic, _, data = prepared(critic="team")
    alive = torch.tensor([True, False, True]).expand(ENVS, STEPS, AGENTS)
    data["agents", "alive"] = alive.reshape(*alive.shape, *trailing)
    estimator = keyed(GAE(gamma=0.9, lmbda=0.8, value_network=critic), mask=("agents", "alive"))
    assert_close(estimator(data.clone())["advantage"][..., 0], data["advantage"] * alive)


def test_each_agent_may_have_a_q_beside_the_teams_value():
    _, critic, _, data = prepared(critic="team")
    q = data["state_action_value"] = torch.randn(ENVS, STEPS, AGENTS, 1)
    QMinusV(gamma=0.9, value_network=critic, q_network=None)(data)
    assert_close(data["advantage"], q - data["state_value"][:, :, None])


def test_normalising_each_agent_needs_an_axis_of_agents():
    actor, critic, _, data = prepared(critic="team")
    options = {"normalize_advantage": True, "normalize_advantage_exclude_dims": [-2]}
    with pytest.raises(ValueError, match=r"exclude_dims=\(-2,\) .* shape is \[9, 1\]"):
        PPOClipLoss(actor, critic, **options)(data.flatten())


@pytest.mark.parametrize(("shares", "critic"), [(True, "team"), (False, "central")])
def test_the_traced_learner_makes_the_update_of_torchrls_own_loop(shares, critic):
    actor, critic, keys, data = prepared(shares, critic)
    theirs = keyed(ClipPPOLoss(*deepcopy((actor, critic)), **WEIGHTS), **keys)
    optimizer = torch.optim.SGD(theirs.parameters(), 0.1)
    torch.manual_seed(1)
    for _ in range(2):
        for rows in torch.randperm(ENVS * STEPS).split(3):
            optimizer.zero_grad()
            terms = theirs(data.flatten()[rows])
            sum(terms[key] for key in ("loss_objective", "loss_critic", "loss_entropy")).backward()
            optimizer.step()

    ours = keyed(PPOClipLoss(actor, critic, **WEIGHTS), **keys)
    learner = Learner(GradientStep(ours, torch.optim.SGD(ours.parameters(), 0.1)))
    torch.manual_seed(1)
    learner.update(data, n_epochs=2, batch_size=3)
    assert learner.status["gradient"] == "traced"
    for name in ("actor_network", "critic_network"):
        weights = (parameters_to_vector(getattr(x, name).parameters()) for x in (ours, theirs))
        assert_close(*weights)


@pytest.mark.parametrize(("shares", "critic"), [(True, "team"), (False, "own")])
def test_the_trust_region_bounds_the_mean_kl_of_an_agent(shares, critic):
    actor, critic = networks(shares, critic)
    keys = {"value": critic.out_keys[0]}
    data = keyed(GAE(gamma=0.9, lmbda=0.8, value_network=critic), **keys)(rollout(actor))
    old = actor.get_dist(data.copy())
    step = TrustRegionStep(keyed(TRPOLoss(actor, critic), **keys), max_kl=0.01, cg_damping=1e-3)
    reached = step(data)["kl"]
    kl = torch.distributions.kl_divergence(old, actor.get_dist(data.copy())).mean().item()
    assert reached == pytest.approx(kl, rel=1e-3)
    assert 0.004 < kl < 0.01
    assert step.status == {"natural gradient": "traced"}
