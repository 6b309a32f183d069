"""What the estimators compute: on paper, against plain loops, and against TorchRL."""

import pytest
import torch
from torchrl.objectives.value import GAE as TorchRLGAE

from pg_plugins.estimators import GAE, KStepTD, MonteCarlo, QMinusV
from pg_plugins.functional.returns import discount_weight, episode_step, td_residual
from tests.estimators.rollouts import (
    ESTIMATORS,
    PER_EPISODE,
    assert_close,
    column,
    discounted,
    episodes,
    k_step_targets,
    literal_rollout,
    random_rollout,
)
from tests.mdp import MASK

HALF = {"gamma": 0.5, "value_network": None}
TO_GO = [3, 4, 4, 16, 16]


@pytest.mark.parametrize(
    ("estimator", "advantage", "target"),
    [
        (KStepTD(k=1, **HALF), [1, 1, -2, 5, 12], [3, 5, 4, 13, 22]),
        (KStepTD(k=2, **HALF), [1.5, 0, -2, 11, 12], [3.5, 4, 4, 19, 22]),
        (KStepTD(k=None, **HALF), [1, 0, -2, 11, 12], [3, 4, 4, 19, 22]),
        (GAE(lmbda=0.5, **HALF), [1.125, 0.5, -2, 8, 12], [3.125, 4.5, 4, 16, 22]),
        (QMinusV(q_network=None, **HALF), [7, 5, 3, 1, -1], [3, 5, 4, 13, 22]),
        (MonteCarlo(**HALF), TO_GO, TO_GO),
        (MonteCarlo(weights="trajectory", **HALF), [3, 3, 3, 16, 16], TO_GO),
        (MonteCarlo(baseline="value", **HALF), [1, 0, -2, 8, 6], TO_GO),
        (MonteCarlo(baseline="mean", **HALF), [-13, -12, -12, 13, 12], TO_GO),
        (MonteCarlo(baseline="mean", weights="trajectory", **HALF), [-13] * 3 + [13] * 2, TO_GO),
        (MonteCarlo(baseline=lambda seen: 2 * seen, **HALF), [1, 0, -2, 8, 6], TO_GO),
        (MonteCarlo(baseline=lambda seen: 1, **HALF), [2, 3, 3, 15, 15], TO_GO),
    ],
)
def test_on_paper(estimator, advantage, target):
    """An episode of three steps terminates, and then one of two is truncated."""
    data = literal_rollout(
        observation=[1, 2, 3, 4, 5],
        state_value=[2, 4, 6, 8, 10],
        state_action_value=[9, 9, 9, 9, 9],
        next_state_value=[4, 6, torch.nan, 10, 12],
        next_reward=[1, 2, 4, 8, 16],
        next_done=[0, 0, 1, 0, 1],
        next_terminated=[0, 0, 1, 0, 0],
    )
    assert_close(estimator.value_estimate(data), target)
    assert_close(estimator(data)["advantage"], advantage)
    assert_close(data["value_target"], target)


@pytest.mark.parametrize("seed", range(20))
def test_against_loops(seed):
    steps, gamma = 1 + 2 * seed - seed // 3, [0.0, 0.5, 0.97, 1.0][seed % 4]
    data = random_rollout(seed, 2, steps, padding=seed % 3 == 0, ends=[0, 0.1, 0.5][seed // 7])
    pieces = list(episodes(data))
    for k in {1, 2, 3, 7, max(steps - 1, 1), steps, 10**9}:
        target = KStepTD(gamma=gamma, k=k, value_network=None).value_estimate(data)
        for at in pieces:
            assert_close(target[at], k_step_targets(data[at], gamma, k))
    MonteCarlo(gamma=gamma, weights="trajectory")(data)
    for at in pieces:
        reward = column(data[at], "next", "reward")
        to_go = [discounted(reward[t:], gamma) for t in range(len(reward))]
        assert_close(data[at]["value_target"], to_go)
        assert_close(data[at]["advantage"], to_go[:1] * len(reward))


def test_episode_steps_carry_on_from_an_earlier_rollout():
    done, first = torch.tensor([[0, 1, 0, 0], [0, 0, 0, 1]]).bool().T, torch.tensor([2, 0])
    assert episode_step(done, first).T.tolist() == [[2, 3, 0, 1], [0, 1, 2, 3]]
    assert discount_weight(done, 0.5, first)[:, 0].tolist() == [0.25, 0.125, 1, 0.5]


def consistent_rollout(seed):
    """Within an episode, a step's next value is the next step's value."""
    data = random_rollout(seed, 3, 9)
    inside = ~data["next", "done"]
    following = data["state_value"].roll(-1, 1)
    return data.set(("next", "state_value"), following.where(inside, data["next", "state_value"]))


def advantage(kind, data, **options):
    return kind(gamma=0.9, value_network=None, **options)(data.clone())["advantage"]


@pytest.mark.parametrize("lmbda", [0.0, 0.3, 0.95, 1.0])
def test_gae_is_the_weighted_sum_of_k_step_estimators(lmbda):
    data = consistent_rollout(0)
    weights = [(1 - lmbda) * lmbda ** (k - 1) for k in range(1, 9)] + [lmbda**8]
    mixture = sum(w * advantage(KStepTD, data, k=k) for k, w in enumerate(weights, start=1))
    assert_close(advantage(GAE, data, lmbda=lmbda), mixture)


def test_gae_at_lambda_0_is_the_td_residual():
    data = consistent_rollout(1)
    after = data["next"]
    residual = after["reward"] + 0.9 * (after["state_value"] * ~after["terminated"])
    assert_close(advantage(GAE, data, lmbda=0), residual - data["state_value"])


def test_gae_at_lambda_1_is_return_minus_value_on_terminated_episodes():
    data = consistent_rollout(2)
    data["next", "done"][:, -1] = True
    data["next", "terminated"] = data["next", "done"]
    assert_close(advantage(GAE, data, lmbda=1), advantage(MonteCarlo, data, baseline="value"))


@pytest.mark.parametrize("seed", range(3))
def test_gae_equals_torchrl(seed):
    data, options = random_rollout(seed, 3, 17), {"gamma": 0.875, "lmbda": 0.75}
    theirs = TorchRLGAE(value_network=None, vectorized=False, **options)(data.clone())
    ours = GAE(value_network=None, **options)(data)
    for key in ("advantage", "value_target"):
        assert_close(ours[key], theirs[key])


@pytest.mark.parametrize("name", PER_EPISODE)
@pytest.mark.parametrize("terminated", [0, 1])
def test_no_value_leaks_between_episodes(name, terminated):
    values = [1, 1, 100, 100]
    data = literal_rollout(
        observation=values,
        state_value=values,
        state_action_value=values,
        next_state_value=values,
        next_reward=[1, 2, 3, 4],
        next_done=[0, 1, 0, 1],
        next_terminated=[0, terminated, 0, terminated],
    )
    estimator = PER_EPISODE[name]()
    apart = torch.cat([estimator(data[:2].clone()), estimator(data[2:].clone())])
    estimator(data)
    for key in estimator.out_keys:
        assert_close(data[key], apart[key])


@pytest.mark.parametrize("name", ESTIMATORS)
def test_terminated_and_truncated_together_does_not_bootstrap(name):
    data = random_rollout(0, 1, ends=1)
    data["next", "terminated"] = data["next", "truncated"] = data["next", "done"]
    assert_close(ESTIMATORS[name]()(data)["value_target"], data["next", "reward"])


@pytest.mark.parametrize("name", ESTIMATORS)
def test_padding_is_as_if_each_episode_had_its_own_row(name):
    data = random_rollout(3, 3, 14, padding=True)
    pieces = list(episodes(data))
    rows = data.new_zeros(len(pieces), 14)
    for row, at in enumerate(pieces):
        rows[row, : len(data[at])] = data[at]
    estimator = ESTIMATORS[name]()
    estimator(data), estimator(rows)
    for key in estimator.out_keys:
        assert_close(data[key][data[MASK]], rows[key][rows[MASK]])
        assert not data[key][~data[MASK]].any()


def test_the_td_residual_refuses_to_broadcast():
    x = torch.ones(3)
    with pytest.raises(ValueError, match=r"reward \[3\], value \[3, 1\]"):
        td_residual(x, x[:, None], x, x.bool(), 0.9)
