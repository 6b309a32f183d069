"""Gradient TD, on Baird's counterexample and against the objectives that it descends."""

from itertools import pairwise

import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torchrl.modules import ValueOperator

from pg_plugins.estimators import KStepTD
from pg_plugins.policy_evaluation import GradientTDLoss, LinearValue, ValueLoss, fit_value
from tests.estimators.rollouts import assert_close, literal_rollout, random_rollout
from tests.mdp import MASK

METHODS = ["gtd", "gtd2", "tdc"]
GAMMA = 0.99
FEATURES = torch.zeros(7, 8, dtype=torch.float64)
FEATURES[:6, :6], FEATURES[:6, 7], FEATURES[6, 6:] = 2 * torch.eye(6), 1, torch.tensor([1, 2])


def baird():
    """Baird's 49 equally likely transitions, so a step on them all is the expected update.

    The behaviour moves to any state alike. The target policy always moves to the last one. No
    step is rewarded, so the true value is 0.
    """
    state, reached = torch.cartesian_prod(torch.arange(7), torch.arange(7)).T
    data = literal_rollout(next_reward=[0] * 49, next_done=[0] * 49)
    data["observation"], data["next", "observation"] = state, reached
    data["importance_ratio"] = 7.0 * (reached == 6)[:, None].double()
    value = LinearValue(8, lambda state: FEATURES[state]).double()
    value.weight.data += torch.tensor([1, 1, 1, 1, 1, 1, 10, 1])
    return data, value


def bellman_error(weight):
    """Its features span every function, so this is also the projected error."""
    values = FEATURES @ weight
    return (GAMMA * values[6] - values).square().mean()


def fit(loss, data, steps, lr):
    return fit_value(loss, [data] * steps, torch.optim.SGD(loss.parameters(), lr=lr))


def test_semi_gradient_td_diverges_on_baird():
    data, value = baird()
    loss, sizes = ValueLoss(value, KStepTD, gamma=GAMMA, k=1), [value.weight.norm().item()]
    for _ in range(3):
        fit(loss, data, 200, lr=0.1)
        sizes.append(value.weight.norm().item())
    assert all(later > 10 * earlier for earlier, later in pairwise(sizes))


@pytest.mark.parametrize("method", METHODS)
def test_gradient_td_drives_the_projected_error_down_on_baird(method):
    data, value = baird()
    loss = GradientTDLoss(value, gamma=GAMMA, method=method, auxiliary_rate=4)
    start = bellman_error(value.weight)
    assert_close(loss.projected_bellman_error(data), start)
    fit(loss, data, 400, lr=0.1)
    assert bellman_error(value.weight) < 1e-4 * start
    assert value.weight.norm() < 10


def test_the_full_gradient_is_stable_on_baird():
    data, value = baird()
    start = bellman_error(value.weight)
    fit(ValueLoss(value, KStepTD, gamma=GAMMA, k=1, full_gradient=True), data, 300, lr=0.1)
    assert bellman_error(value.weight) < 1e-4 * start


def off_policy_problem():
    """A padded batch with terminations, and the `A`, `b` and `C` of TD's fixed point `A x = b`."""
    data = random_rollout(0, 3, 12, padding=True)
    ratio = data["importance_ratio"] = data["score_norm"]
    for state in data["observation"][data[MASK]].unique(dim=0):
        there = (data["observation"] == state).all(-1)
        ratio[there] /= ratio[there].mean()  # true ratios average 1 in each state
    steps = data[data[MASK]]
    phi, rho, after = steps["observation"], steps["importance_ratio"], steps["next"]
    difference = phi - 0.5 * (after["observation"] * ~after["terminated"])
    sums = (rho * phi).T @ difference, phi.T @ (rho * after["reward"])[:, 0], phi.T @ phi
    return data, *(total / len(steps) for total in sums)


@pytest.mark.parametrize("method", METHODS)
def test_with_settled_auxiliary_weights_a_step_follows_the_objectives_gradient(method):
    data, a, b, c = off_policy_problem()
    value = LinearValue(2).double()
    value.weight.data += torch.tensor([0.5, -2])
    loss = GradientTDLoss(value, gamma=0.5, method=method)
    update = b - a @ value.weight
    assert_close(loss.projected_bellman_error(data), update @ c.inverse() @ update)
    settled = update if method == "gtd" else c.inverse() @ update
    (expected,) = torch.autograd.grad(update @ settled / 2, value.weight)
    loss.auxiliary.data += settled.detach()
    loss(data)["loss_value"].backward()
    assert_close(value.weight.grad, expected)
    assert_close(loss.auxiliary.grad, [0, 0])


@pytest.mark.parametrize("method", METHODS)
def test_it_converges_to_tds_fixed_point(method):
    data, a, b, _ = off_policy_problem()
    value = LinearValue(2).double()
    fit(GradientTDLoss(value, gamma=0.5, method=method), data, 400, lr=1)
    torch.testing.assert_close(value.weight.data, torch.linalg.solve(a, b), rtol=0, atol=1e-2)


@pytest.mark.parametrize(
    ("method", "weight", "auxiliary"),
    [
        ("gtd", [1 + 12, 1 - 24], [3 + 12.5, 5 - 2.5]),
        ("gtd2", [1 + 12, 1 - 24], [3 + 8, 5]),
        ("tdc", [1 + 16, 1 - 24], [3 + 8, 5]),
    ],
)
def test_one_step_on_paper(method, weight, auxiliary):
    """phi = (2, 0), gamma phi' = (1, 2), w = (3, 5), rho = 2, and the residual is 7."""
    data = literal_rollout(next_reward=[6], next_done=[0], importance_ratio=[2])
    data.update(TensorDict(observation=[[2.0, 0]], next={"observation": [[2.0, 4]]}))
    value = LinearValue(2).double()
    loss = GradientTDLoss(value, gamma=0.5, method=method, auxiliary_rate=0.5)
    value.weight.data += 1
    loss.auxiliary.data += torch.tensor([3, 5])
    assert fit(loss, data, 1, lr=1) == [49]
    assert_close(value.weight, weight)
    assert_close(loss.auxiliary, auxiliary)


def test_bad_input_is_named():
    data, value = baird()
    with pytest.raises(TypeError, match="needs a LinearValue"):
        GradientTDLoss(ValueOperator(nn.Linear(2, 1)), gamma=0.9)
    with pytest.raises(ValueError, match="method must be"):
        GradientTDLoss(value, gamma=0.9, method="gtd3")
    with pytest.raises(ValueError, match="auxiliary_rate must be"):
        GradientTDLoss(value, gamma=0.9, auxiliary_rate=0)
    loss = GradientTDLoss(value, gamma=0.9)
    with pytest.raises(ValueError, match=r"optimise loss.parameters\(\)"):
        fit_value(loss, [data], torch.optim.SGD(value.parameters()))
    with pytest.raises(ValueError, match="one-step targets"):
        loss.make_value_estimator(KStepTD, gamma=0.9, k=2)(data)
