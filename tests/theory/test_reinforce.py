"""REINFORCE's episodes, and its update against the formula on the steps that the envs logged."""

from collections import Counter

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from pg_plugins import REINFORCE
from tests.objectives.actors import FEATURES, make_actor
from tests.objectives.actors import weights as weights_of
from tests.theory.toys import Signpost, Walk, episodes, score, tables, tabular, update

GAMMA, RATE = 0.9, 0.1


def rewards_to_go(episode):
    rewards = [step.reward for step in episode]
    return [np.polyval(rewards[t:][::-1], GAMMA) for t in range(len(episode))]


def baseline_of(kind, step, others, value, weights):
    if kind == "mean":
        # Once all the others have ended, their last mean carries on.
        t = 0 if weights == "trajectory" else min(step.time, max(map(len, others)) - 1)
        return np.mean([rewards_to_go(other)[t] for other in others if len(other) > t])
    return {None: 0, "value": value[step.state], three_per_state: 3 * step.state}[kind]


def three_per_state(states):
    return 3.0 * states.flatten()


def estimate(batch, logits, value, weights="reward_to_go", baseline="value", discounted=False):
    total = 0
    for episode in batch:
        returns, others = rewards_to_go(episode), [x for x in batch if x is not episode]
        for t, step in enumerate(episode):
            weight = returns[0 if weights == "trajectory" else t]
            weight -= baseline_of(baseline, step, others, value, weights)
            total += score(logits, step) * weight * (GAMMA**t if discounted else 1)
    return total / len(batch)


def shared_out(logs, shares):
    return [x for log, n in zip(logs, shares, strict=True) for x in episodes(log)[:n]]


@pytest.mark.parametrize("baseline", [None, "mean", "value", three_per_state])
@pytest.mark.parametrize(
    ("weights", "discounted"),
    [("reward_to_go", False), ("reward_to_go", True), ("trajectory", False)],
)
def test_each_update_is_the_estimator_on_fresh_whole_episodes(weights, discounted, baseline):
    envs = [Walk(), Walk(limit=3), Walk(limit=9)]
    options = {"weights": weights, "baseline": baseline, "discount_gradient": discounted}
    model = tabular(REINFORCE, envs, learning_rate=RATE, gamma=GAMMA, n_episodes=7, **options)
    for _ in range(3):
        logits, value = tables(model)
        batch = shared_out(update(model, envs), [3, 2, 2])
        assert len(batch) == 7
        assert all(x[0].time == 0 and (x[-1].terminated or x[-1].truncated) for x in batch)
        expected = estimate(batch, logits, value, weights, baseline, discounted)
        assert_allclose(tables(model)[0] - logits, RATE * expected, atol=1e-5)


def test_the_optimal_baseline_weights_the_other_episodes_by_their_squared_score():
    class OneState(Walk):
        def reset(self, **options):
            super().reset(**options)
            self.state = 0
            return 0, {}

    envs = [OneState(limit=1)]
    model = tabular(REINFORCE, envs, learning_rate=RATE, baseline="optimal", n_episodes=12)
    logits, _ = tables(model)
    (log,) = update(model, envs)
    scores, rewards = np.array([score(logits, s) for s in log]), np.array([s.reward for s in log])
    norms = (scores**2).sum((1, 2))
    baselines = (norms @ rewards - norms * rewards) / (norms.sum() - norms)
    assert len(set(norms)) == 2
    expected = np.tensordot(rewards - baselines, scores, 1) / 12
    assert_allclose(tables(model)[0] - logits, RATE * expected, atol=1e-6)


def test_short_episodes_are_not_favoured():
    envs = [Walk(limit=1, hazard=0), Walk(limit=200, hazard=0)]
    model = tabular(REINFORCE, envs, gamma=GAMMA, learning_rate=RATE, n_episodes=4)
    logits, value = tables(model)
    batch = shared_out(update(model, envs), [2, 2])
    assert Counter(map(len, batch)) == {1: 2, 200: 2}
    assert_allclose(tables(model)[0] - logits, RATE * estimate(batch, logits, value), atol=1e-4)


def test_fewer_episodes_than_envs():
    envs = [Walk() for _ in range(3)]
    model = tabular(REINFORCE, envs, gamma=GAMMA, learning_rate=RATE, n_episodes=2)
    logits, value = tables(model)
    batch = shared_out(update(model, envs), [1, 1, 0])
    assert_allclose(tables(model)[0] - logits, RATE * estimate(batch, logits, value), atol=1e-5)


def test_the_critic_fits_the_reward_to_go_and_never_bootstraps():
    envs = [Walk(limit=3, hazard=0)]
    model = tabular(REINFORCE, envs, gamma=GAMMA, critic_learning_rate=RATE, n_episodes=4)
    with torch.no_grad():
        model.policy.value_net.weight += 100
    _, value = tables(model)
    (log,) = update(model, envs)
    returns = np.concatenate([rewards_to_go(episode) for episode in episodes(log)])
    assert_allclose(model.rollout_buffer.returns[:, 0], returns, atol=1e-5)
    states = [step.state for step in log]
    expected = np.bincount(states, returns - value[states], 3) / len(log)
    assert_allclose(tables(model)[1] - value, RATE * expected, atol=1e-4)


def test_only_the_learned_baseline_needs_a_critic():
    own = {"actor": make_actor("categorical")}
    env, before = Signpost(FEATURES, 4), weights_of(own["actor"])
    with pytest.raises(ValueError, match="needs a `critic`"):
        REINFORCE("TorchRLPolicy", env, policy_kwargs=own)
    REINFORCE("TorchRLPolicy", env, policy_kwargs=own, baseline="optimal", seed=0).learn(1)
    assert not torch.equal(weights_of(own["actor"]), before)


def test_an_episode_may_reach_the_limit_but_not_pass_it():
    tabular(REINFORCE, [Walk(limit=50, hazard=0)], n_episodes=2, max_episode_steps=50).learn(1)
    envs = [Walk(limit=2), Walk(limit=None, hazard=0)]
    with pytest.raises(ValueError, match="not ended after max_episode_steps=50"):
        tabular(REINFORCE, envs, max_episode_steps=50).learn(1)
    assert len(envs[1].log) == 50


def test_trajectory_weights_refuse_the_outer_discount():
    with pytest.raises(ValueError, match=r"discount_gradient.*trajectory"):
        tabular(REINFORCE, [Walk()], weights="trajectory", discount_gradient=True)
