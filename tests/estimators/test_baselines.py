"""Baselines from the batch itself, and the score norms that weight them."""

import copy

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl.modules import IndependentNormal, OneHotCategorical, ProbabilisticActor

from pg_plugins.estimators import MonteCarlo, score_norms
from pg_plugins.functional import baselines
from tests.estimators.rollouts import (
    assert_close,
    column,
    episodes,
    literal_rollout,
    random_rollout,
)
from tests.mdp import MASK


def baseline_of(data, **options):
    returns = MonteCarlo(gamma=0.9, **options | {"baseline": None})(data.clone())["advantage"]
    return returns - MonteCarlo(gamma=0.9, **options)(data.clone())["advantage"]


def one_step_episodes(**columns):
    return literal_rollout(next_done=[1] * len(columns["next_reward"]), **columns)


def weighted_mean(samples):
    return sum(w * x for x, w, _ in samples) / sum(w for _, w, _ in samples)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("baseline", ["mean", "optimal"])
def test_against_loops(seed, baseline):
    data = MonteCarlo(gamma=0.9)(random_rollout(seed, 1 + seed, 15, padding=seed % 2))
    if baseline == "mean":
        data["score_norm"].fill_(1)
    pieces, actual = list(episodes(data)), baseline_of(data, baseline=baseline)
    steps = [
        list(
            zip(
                column(data[at], "advantage"),
                column(data[at], "score_norm"),
                data[at]["observation"].tolist(),
                strict=True,
            )
        )
        for at in pieces
    ]
    for at, own in zip(pieces, steps, strict=True):
        pooled, expected = 0, []
        for t, (_, _, state) in enumerate(own):
            others = [other[t] for other in steps if other is not own and len(other) > t]
            pooled = weighted_mean(others) if others else pooled
            alike = [step for step in others if step[2] == state and baseline == "optimal"]
            local = weighted_mean(alike) if alike else 0
            expected.append((len(alike) * local + pooled) / (len(alike) + 1))
        assert_close(actual[at], expected)


def test_optimal_on_paper():
    data = one_step_episodes(observation=[0, 0, 1], score_norm=[1, 3, 1], next_reward=[4, 8, 12])
    assert_close(baseline_of(data, baseline="optimal"), [(8 + 9) / 2, (4 + 8) / 2, 7])


def test_a_huge_score_norm_does_not_drown_the_others_in_float32():
    data = one_step_episodes(
        observation=[0, 1, 2], score_norm=[1e6, 1e-12, 3e-12], next_reward=[100, 4, 8]
    ).apply(lambda x: x.float() if x.is_floating_point() else x)
    assert baseline_of(data, baseline="optimal")[0].item() == pytest.approx(7)


@pytest.mark.parametrize("baseline", ["mean", "optimal"])
def test_an_episode_alone_has_no_baseline(baseline):
    assert not baseline_of(random_rollout(0, 5, ends=0), baseline=baseline).any()


def test_zero_score_norms_give_no_baseline():
    data = random_rollout(0, 3, 5)
    data["score_norm"].zero_()
    assert not baseline_of(data, baseline="optimal").any()


def test_the_mean_trajectory_baseline_counts_each_episode_once():
    data = literal_rollout(next_reward=[3, 0, 0, 6, 9], next_done=[0, 0, 1, 1, 1])
    assert_close(baseline_of(data, baseline="mean", weights="trajectory"), [7.5] * 3 + [6, 4.5])


@pytest.mark.parametrize("baseline", ["mean", "optimal"])
def test_agents_do_not_serve_as_each_others_baseline(baseline):
    first, second = random_rollout(0, 3, 6), random_rollout(1, 3, 6)
    second["observation"] = first["observation"]
    both = first.apply(lambda *xs: torch.stack(xs, dim=2), second)
    expected = torch.stack([baseline_of(data, baseline=baseline) for data in (first, second)], 2)
    assert_close(baseline_of(both, baseline=baseline), expected)


def test_states_may_be_nested_and_of_any_type():
    data = random_rollout(0, 8, 6)
    expected, seen = baseline_of(data, baseline="optimal"), data.pop("observation")
    data["observation", "cell"] = seen[..., 0].long()
    data["observation", "camera", "image"] = seen[..., 1, None, None].expand(8, 6, 20, 20).byte()
    assert_close(baseline_of(data, baseline="optimal"), expected)


def test_fingerprints_tell_one_hot_states_apart():
    codes = baselines.fingerprint([torch.eye(1000).repeat(2, 1)])
    assert len(codes.unique()) == 1000
    assert torch.equal(codes[:1000], codes[1000:])


def categorical_actor():
    shared = nn.Linear(4, 4)
    tied = nn.Linear(4, 4)
    tied.weight = shared.weight
    network = nn.Sequential(nn.Linear(2, 4), shared, nn.Tanh(), shared, tied, nn.Linear(4, 3))
    network[0].requires_grad_(False)
    module = TensorDictModule(network, [("seen", "position")], ["logits"])
    return ProbabilisticActor(module, ["logits"], distribution_class=OneHotCategorical)


def gaussian_actor():
    network = nn.Sequential(nn.Linear(2, 5), nn.Tanh(), nn.Linear(5, 4), NormalParamExtractor())
    module = TensorDictModule(network, [("seen", "position")], ["loc", "scale"])
    return ProbabilisticActor(module, ["loc", "scale"], distribution_class=IndependentNormal)


@pytest.mark.parametrize("make", [categorical_actor, gaussian_actor])
@pytest.mark.parametrize("budget", [1, 200, 10**6])
def test_score_norms_equal_one_backward_pass_a_step(make, budget, monkeypatch):
    monkeypatch.setattr(baselines, "GRADIENT_BUDGET", budget)
    torch.manual_seed(0)
    actor = make().double()
    data = TensorDict({("seen", "position"): torch.randn(2, 4, 2).double()}, [2, 4])
    data["action"] = actor.get_dist(data.copy()).sample()
    trainable, expected = [p for p in actor.parameters() if p.requires_grad], []
    for step in data.reshape(-1):
        score = torch.autograd.grad(actor.get_dist(step).log_prob(step["action"]), trainable)
        expected.append(sum(part.square().sum().item() for part in score))
    data[MASK] = torch.arange(8).reshape(2, 4) < 7
    data["seen", "position"][-1, -1] = torch.nan
    norms = score_norms(actor, data)
    assert norms.shape == (2, 4, 1)
    assert not norms.requires_grad
    assert {p for p in actor.parameters() if p.requires_grad} == set(trainable)
    assert_close(norms, [*expected[:-1], 0])


class Stateful(nn.Module):
    """One-hot encodes its input, keeps its last output, and may branch on data."""

    def __init__(self, branches):
        super().__init__()
        self.logits, self.unused = nn.Parameter(torch.zeros(3, 2)), nn.Linear(1, 1)
        self.branches, self.calls = branches, 0

    def forward(self, state):
        self.calls += 1
        scale = 2 if self.branches and state.item() == 1 else 1
        self.last = (scale * nn.functional.one_hot(state, 3).float() @ self.logits).log_softmax(-1)
        return self.last[:, 0]


@pytest.mark.parametrize(("branches", "expected"), [(False, [0.5] * 3), (True, [0.5, 2, 0.5])])
def test_score_norms_of_any_module(branches, expected):
    module = Stateful(branches)
    with torch.no_grad():
        norms = baselines.squared_score_norms(module, module, torch.arange(3).repeat(10))
    assert norms.tolist() == pytest.approx(expected * 10)
    assert (module.calls > 30) == branches
    assert copy.deepcopy(module).logits.grad is None


def test_a_frozen_policy_has_no_score():
    module = nn.Linear(1, 1).requires_grad_(False)
    with pytest.raises(ValueError, match="no trainable parameter"):
        baselines.squared_score_norms(module, module, torch.ones(2, 1))
