"""Expectations over every trajectory of a small MDP, against dynamic programming."""

import pytest
import torch

from pg_plugins.estimators import GAE, KStepTD, MonteCarlo, QMinusV, score_norms
from pg_plugins.functional.baselines import mean_of_others
from pg_plugins.functional.returns import discount_weight
from pg_plugins.objectives import PolicyGradientLoss
from tests.estimators.rollouts import assert_close
from tests.mdp import MASK, MDP, actor, critic, q_critic

WEIGHTS = ["reward_to_go", "trajectory"]
mdp, logits = MDP.random()
V, Q = mdp.values(logits)
WRONG_V = V.flip(0) - 2


def policy_gradient(estimator, data, episode_weight, *, mdp=mdp, logits=logits, discount=None):
    """`sum_t gamma^t A_t grad log pi(a_t|s_t)`, summed over one episode a row with weights."""
    if discount is None:
        discount = getattr(estimator, "weights", None) != "trajectory"
    data = estimator(data.clone())
    if discount:
        done = data["next", "done"][..., 0].T
        data["step_weight"] = discount_weight(done, mdp.gamma, dtype=torch.float64).T
    loss = PolicyGradientLoss(actor(logits), reduction="none")
    objective = -loss(data)["loss_objective"].sum(-1) @ episode_weight
    return torch.autograd.grad(objective, list(loss.parameters()))[0]


def expected_gradient(estimator, **options):
    return policy_gradient(estimator, *mdp.trajectories(logits), **options)


def assert_biased(gradient, truth):
    assert (gradient - truth).abs().max() > 1e-3


@pytest.mark.parametrize("gamma", [0.5, 1.0])
def test_listing_and_dynamic_programming_agree(gamma):
    mdp, logits = MDP.random(1, gamma=gamma, actions=3)
    data, probability = mdp.trajectories(logits)
    rewards = data["next", "reward"][..., 0] * data[MASK]
    assert_close(probability.sum(), 1)
    returns = rewards @ gamma ** torch.arange(3, dtype=torch.float64)
    assert_close(probability @ returns, mdp.objective(logits))
    assert data[MASK].sum(1).unique().tolist() == [1, 2, 3]


@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize("baseline", [None, "value", lambda state: 7.0 * state - 3])
def test_monte_carlo_is_unbiased_with_any_fixed_baseline(weights, baseline):
    estimator = MonteCarlo(
        gamma=mdp.gamma, value_network=critic(WRONG_V), weights=weights, baseline=baseline
    )
    assert_close(expected_gradient(estimator), mdp.gradient(logits))


def test_reward_to_go_needs_the_outer_discount_unless_gamma_is_one():
    estimator = MonteCarlo(gamma=mdp.gamma)
    assert_biased(expected_gradient(estimator, discount=False), mdp.gradient(logits))
    plain, _ = MDP.random(gamma=1.0)
    gradient = policy_gradient(MonteCarlo(gamma=1), *plain.trajectories(logits), discount=False)
    assert_close(gradient, plain.gradient(logits))


@pytest.mark.parametrize(
    ("kind", "options"), [(KStepTD, {"k": 1}), (KStepTD, {"k": 2}), (GAE, {"lmbda": 0.6})]
)
def test_bootstrapping_is_unbiased_only_with_the_true_value(kind, options):
    exact, wrong = (kind(gamma=mdp.gamma, value_network=critic(v), **options) for v in (V, WRONG_V))
    assert_close(expected_gradient(exact), mdp.gradient(logits))
    assert_biased(expected_gradient(wrong), mdp.gradient(logits))


@pytest.mark.parametrize(("kind", "options"), [(KStepTD, {"k": None}), (GAE, {"lmbda": 1})])
def test_looking_to_the_end_is_unbiased_with_any_value(kind, options):
    estimator = kind(gamma=mdp.gamma, value_network=critic(WRONG_V), **options)
    assert_close(expected_gradient(estimator), mdp.gradient(logits))


def test_q_minus_v_is_unbiased_only_with_the_true_q():
    exact, wrong = (
        QMinusV(gamma=mdp.gamma, value_network=critic(WRONG_V), q_network=q_critic(q))
        for q in (Q, Q.flip(0))
    )
    assert_close(expected_gradient(exact), mdp.gradient(logits))
    assert_biased(expected_gradient(wrong), mdp.gradient(logits))


@pytest.mark.parametrize("k", [1, 2, None])
def test_the_true_q_and_v_both_minimise_their_error_to_the_value_target(k):
    data, probability = mdp.trajectories(logits)
    v, q = critic(V), q_critic(Q)
    estimator = QMinusV(gamma=mdp.gamma, value_network=v, q_network=q, k=k, differentiable=True)
    target = estimator(data)["value_target"].detach()
    for network, key in [(v, "state_value"), (q, "state_action_value")]:
        error = probability @ ((data[key] - target)[..., 0].square() * data[MASK]).sum(1)
        assert_close(torch.autograd.grad(error, list(network.parameters()))[0].abs().max(), 0)


@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize("baseline", ["mean", "optimal"])
def test_baselines_that_leave_the_episode_out_are_unbiased(weights, baseline):
    mdp, logits = MDP.random(2, states=2, horizon=2)
    estimator = MonteCarlo(gamma=mdp.gamma, weights=weights, baseline=baseline)
    total = 0
    for data, probability in mdp.batches(logits, episodes=2):
        data["score_norm"] = 1.0 + data["action"][..., None].double()
        total += policy_gradient(estimator, data, probability.expand(2) / 2, mdp=mdp, logits=logits)
    assert_close(total, mdp.gradient(logits))


@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize("baseline", ["mean", "optimal"])
def test_an_episode_is_unbiased_whatever_the_other_episodes_are(weights, baseline):
    data, probability = mdp.trajectories(logits)
    data["score_norm"] = score_norms(actor(logits), data)
    estimator = MonteCarlo(gamma=mdp.gamma, weights=weights, baseline=baseline)
    others, only_first = [3, 70, 150, 211], torch.eye(5, dtype=torch.float64)[0]
    total = sum(
        policy_gradient(estimator, data[torch.tensor([row, *others])], chance * only_first)
        for row, chance in enumerate(probability)
    )
    assert_close(total, mdp.gradient(logits))


@pytest.mark.parametrize("weights", WEIGHTS)
def test_adding_100_to_every_return_changes_only_the_variance(weights):
    data, probability = mdp.trajectories(logits)
    estimator, shifted = MonteCarlo(gamma=mdp.gamma, weights=weights), data.clone()
    bonus = 100 / mdp.gamma ** data["step_count"].double()  # paid at the last step
    shifted["next", "reward"] += bonus * data["next", "done"]
    assert_close(policy_gradient(estimator, shifted, probability), mdp.gradient(logits))
    before, after = (estimator(batch)["advantage"][:, 0] for batch in (data, shifted))
    assert_close(after, before + 100)


def scores(data):
    """`grad log pi` of the softmax, on paper: the action's one-hot minus the probabilities."""
    return torch.eye(2)[data["action"]] - logits.softmax(-1)[data["observation"]]


@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize("time", [0, 1, 2])
@pytest.mark.parametrize("state", [0, 1])
def test_the_optimal_baseline_has_the_least_covariance_trace(weights, time, state):
    data, probability = mdp.trajectories(logits)
    data["score_norm"] = score_norms(actor(logits), data)
    MonteCarlo(gamma=mdp.gamma, weights=weights)(data)
    there = data[MASK][:, time] & (data["observation"][:, time] == state)
    steps, chance = data[:, time][there], probability[there] / probability[there].sum()

    # One more step, of no weight, is handed the mean over the whole distribution.
    weight = torch.cat([torch.zeros(1), chance * steps["score_norm"][:, 0]])[None]
    returns = torch.cat([torch.zeros(1), steps["advantage"][:, 0]])[None]
    best = mean_of_others(returns, weight, torch.zeros_like(weight).long())[0][0, 0]

    def trace(baseline):
        terms = scores(steps) * (steps["advantage"] - baseline)
        return torch.cov(terms.T, correction=0, aweights=chance).trace()

    assert_close(torch.func.grad(trace)(best), 0)
    assert all(trace(best) < trace(other) for other in (0, V[time, state], best - 0.1, best + 0.1))


def test_the_optimal_baseline_of_a_large_batch_is_the_formula_for_each_state_and_time():
    data, probability = mdp.trajectories(logits)
    data["score_norm"] = score_norms(actor(logits), data)
    batch = data[torch.repeat_interleave((probability * 40_000).round().long())]
    MonteCarlo(gamma=mdp.gamma, baseline="optimal")(batch)
    policy = logits.softmax(-1)
    weight = policy * (torch.eye(2) - policy[:, None]).square().sum(-1)
    formula = (weight * Q).sum(-1) / weight.sum(-1)
    steps = batch[batch[MASK]]
    at = steps["step_count"][:, 0], steps["observation"]
    used = (steps["value_target"] - steps["advantage"])[:, 0]
    assert (used - formula[at]).abs().max() < 0.02 < 0.2 < (used - V[at]).abs().max()


@pytest.mark.parametrize(
    "estimator",
    [
        KStepTD(gamma=mdp.gamma, k=1, value_network=critic(V)),
        QMinusV(gamma=mdp.gamma, value_network=critic(V), q_network=q_critic(Q)),
    ],
)
def test_performance_difference(estimator):
    new_logits = MDP.random(5)[1]
    data, probability = mdp.trajectories(new_logits)
    discount = mdp.gamma ** data["step_count"].double()
    gain = probability @ (discount * estimator(data)["advantage"]).sum(1)
    assert_close(gain, mdp.objective(new_logits) - mdp.objective(logits))
    assert gain.abs() > 0.01
