"""One update of each algorithm against its formula, on the steps that the envs logged."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torchrl.objectives.value import TD0Estimator

from pg_plugins import A2C, NPG, PPO, REINFORCE, TRPO, ActorCritic
from pg_plugins.estimators import GAE, KStepTD, MonteCarlo, QMinusV
from tests.theory.toys import (
    ALGORITHMS,
    Walk,
    gae,
    k_step_targets,
    score,
    short,
    softmax,
    tables,
    tabular,
    update,
)

GAMMA, RATE = 0.9, 0.1


def k_step(k):
    def advantages(log, value):
        return k_step_targets(log, value, GAMMA, k) - [value[step.state] for step in log]

    return advantages


def mean_gradient(logs, logits, advantages, discounted=False):
    terms = [
        score(logits, step) * advantage * (GAMMA**step.time if discounted else 1)
        for log in logs
        for step, advantage in zip(log, advantages(log), strict=True)
    ]
    return np.mean(terms, 0)


def natural_step(logs, logits, gradient, max_kl=0.01, damping=0.1):
    visits = np.bincount([step.state for log in logs for step in log], minlength=3)
    blocks = [
        n * (np.diag(p) - np.outer(p, p)) for n, p in zip(visits, softmax(logits), strict=True)
    ]
    x = np.linalg.solve(np.array(blocks) / visits.sum() + damping * np.eye(2), gradient[..., None])
    return np.sqrt(2 * max_kl / np.vdot(gradient, x)) * x[..., 0]


@pytest.mark.parametrize(
    ("options", "advantages"),
    [
        *[({"k": k}, k_step(k)) for k in (1, 3, 50, None)],
        ({"gae_lambda": 0.7}, lambda log, value: gae(log, value, GAMMA, 0.7)),
    ],
)
def test_actor_critic(options, advantages):
    envs = [Walk(), Walk(limit=20, hazard=0)]
    rates = {"learning_rate": RATE, "critic_learning_rate": 0.3}
    model = tabular(ActorCritic, envs, n_steps=8, gamma=GAMMA, **rates, **options)
    for _ in range(3):
        logits, value = tables(model)
        logs = update(model, envs)
        expected = mean_gradient(logs, logits, lambda log, value=value: advantages(log, value))
        assert_allclose(tables(model)[0] - logits, RATE * expected, atol=1e-6)
        errors = np.concatenate([advantages(log, value) for log in logs])
        semi_gradient = np.bincount([s.state for log in logs for s in log], errors, 3) / 16
        assert_allclose(tables(model)[1] - value, 0.3 * semi_gradient, atol=1e-6)


def test_actor_critic_with_q_minus_v():
    envs = [Walk()]
    options = {"learning_rate": RATE, "critic_learning_rate": 0.01, "advantage_class": QMinusV}
    model = tabular(ActorCritic, envs, gamma=GAMMA, k=2, **options)
    pairs = torch.cartesian_prod(torch.arange(3), torch.arange(2))

    def q_table():
        return model.policy.predict_q(*pairs.T).detach().numpy().reshape(3, 2)

    (logits, value), q = tables(model), q_table()
    (log,) = update(model, envs)
    taken = tuple(np.array([(step.state, step.action) for step in log]).T)
    expected = mean_gradient([log], logits, lambda _: q[taken] - value[taken[0]])
    assert_allclose(tables(model)[0] - logits, RATE * expected, atol=1e-5)
    targets = k_step_targets(log, value, GAMMA, 2)
    assert np.mean((q_table()[taken] - targets) ** 2) < np.mean((q[taken] - targets) ** 2)


@pytest.mark.parametrize("discounted", [False, True])
@pytest.mark.parametrize("algorithm", [ActorCritic, A2C, PPO, NPG, TRPO])
def test_the_actors_step_with_and_without_the_outer_discount(algorithm, discounted):
    """The second env's episodes span several rollouts."""
    envs = [Walk(), Walk(limit=20, hazard=0)]
    options = short(algorithm, 8) | {"gamma": GAMMA, "gae_lambda": 0.8, "learning_rate": RATE}
    options |= {"n_epochs": 1, "batch_size": 16} if algorithm is PPO else {}
    model = tabular(
        algorithm, envs, normalize_advantage=False, discount_gradient=discounted, **options
    )
    for _ in range(4):
        logits, value = tables(model)
        logs = update(model, envs)
        g = mean_gradient(logs, logits, lambda log, v=value: gae(log, v, GAMMA, 0.8), discounted)
        expected = natural_step(logs, logits, g) if algorithm in (NPG, TRPO) else RATE * g
        assert_allclose(tables(model)[0] - logits, expected, atol=1e-5)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize(
    ("kind", "settings", "advantages"),
    [
        (KStepTD, {"k": 2}, k_step(2)),
        (GAE, {"lmbda": 0.5}, lambda log, value: gae(log, value, GAMMA, 0.5)),
        (MonteCarlo, {"baseline": None}, lambda log, value: k_step(None)(log, 0 * value)),
        (TD0Estimator, {}, k_step(1)),
    ],
)
def test_any_estimator_in_any_algorithm(algorithm, kind, settings, advantages):
    envs = [Walk(limit=4)]
    options = {"advantage_class": kind, "advantage_kwargs": settings, "gamma": GAMMA}
    model = tabular(algorithm, envs, **options, **short(algorithm))
    logits, value = tables(model)
    (log,) = update(model, envs)
    assert_allclose(model.rollout_buffer.advantages.ravel(), advantages(log, value), atol=1e-5)
    assert not np.allclose(tables(model)[0], logits, rtol=0, atol=1e-6)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_q_minus_v_in_any_algorithm(algorithm):
    envs = [Walk()]
    model = tabular(algorithm, envs, advantage_class=QMinusV, **short(algorithm))
    pairs = torch.cartesian_prod(torch.arange(3), torch.arange(2)).T
    q, value = model.policy.predict_q(*pairs).detach().reshape(3, 2), tables(model)[1]
    (log,) = update(model, envs)
    expected = [q[step.state, step.action] - value[step.state] for step in log]
    assert_allclose(model.rollout_buffer.advantages.ravel(), expected, atol=1e-5)
    assert not torch.equal(model.policy.predict_q(*pairs).reshape(3, 2), q)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_the_critics_rate_is_the_critics_alone(algorithm):
    def moves(rate):
        envs, options = [Walk()], short(algorithm)
        options |= {PPO: {"n_epochs": 1}}.get(algorithm, {})
        options |= {"n_critic_updates": 1} if algorithm in (NPG, TRPO) else {}
        model = tabular(algorithm, envs, learning_rate=RATE, critic_learning_rate=rate, **options)
        before = tables(model)
        update(model, envs)
        return [new - old for new, old in zip(tables(model), before, strict=True)]

    (actor, critic), (same_actor, faster_critic) = moves(None), moves(3 * RATE)
    assert_allclose(same_actor, actor, atol=1e-6)
    assert_allclose(faster_critic, 3 * critic, atol=1e-6)
    assert min(np.abs(actor).max(), np.abs(critic).max()) > 1e-3


@pytest.mark.parametrize("algorithm", [x for x in ALGORITHMS if x is not REINFORCE])
def test_trajectory_weights_refuse_the_outer_discount(algorithm):
    options = {"advantage_class": MonteCarlo, "advantage_kwargs": {"weights": "trajectory"}}
    with pytest.raises(ValueError, match=r"discount_gradient.*trajectory"):
        tabular(algorithm, [Walk()], discount_gradient=True, **options)


def test_ppo_penalty_takes_the_gradient_of_the_surrogate_less_the_kl():
    envs = [Walk()]
    options = {"n_epochs": 2, "normalize_advantage": False, "gae_lambda": 0, "gamma": GAMMA}
    model = tabular(PPO, envs, learning_rate=2.0, kl_penalty=3.0, **options, **short(PPO))
    old, value = tables(model)
    (log,), logits = update(model, envs), old.copy()
    taken = tuple(np.array([(step.state, step.action) for step in log]).T)
    for _ in range(2):
        weights = k_step(1)(log, value) * (softmax(logits) / softmax(old))[taken]
        pull = np.bincount(taken[0], minlength=3)[:, None] / 16 * (softmax(logits) - softmax(old))
        logits += 2.0 * (mean_gradient([log], logits, lambda _, w=weights: w) - 3.0 * pull)
    assert_allclose(tables(model)[0], logits, atol=1e-5)
    assert model.kl_penalty == 3.0


@pytest.mark.parametrize(("target_over_kl", "factor"), [(0.6, 2), (0.7, 1), (1.4, 1), (1.6, 0.5)])
def test_the_adaptive_penalty_follows_the_kl_after_the_update(target_over_kl, factor):
    def run(target):
        envs, options = [Walk()], {"kl_penalty": 1.0, "kl_penalty_target": target}
        model = tabular(PPO, envs, learning_rate=RATE, **options, **short(PPO))
        old = softmax(tables(model)[0])
        states = [step.state for step in update(model, envs)[0]]
        return model, (old * np.log(old / softmax(tables(model)[0]))).sum(1)[states].mean()

    model, _ = run(target_over_kl * run(None)[1])
    assert model.kl_penalty == factor
    model.learn(1, reset_num_timesteps=False)
    assert model.loss_module.kl_coeff == factor
