"""The learners on tensordicts, against loops written out in plain torch."""

import copy

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torch.nn.utils import parameters_to_vector
from torchrl.modules import ProbabilisticActor, ValueOperator

from pg_plugins.objectives import PPOClipLoss, TRPOLoss
from pg_plugins.optim import GradientStep, TrustRegionStep
from pg_plugins.training import Learner, NaturalLearner, Rollout
from pg_plugins.training.rollout import MASK


def problem(kind=PPOClipLoss, shape=(3, 7)):
    """A loss whose actor and critic share a layer, and a rollout of that actor's."""
    torch.manual_seed(0)
    trunk = nn.Sequential(nn.Linear(4, 8), nn.Tanh())
    logits = TensorDictModule(nn.Sequential(trunk, nn.Linear(8, 3)), ["observation"], ["logits"])
    actor = ProbabilisticActor(
        logits, ["logits"], distribution_class=torch.distributions.Categorical, return_log_prob=True
    )
    numbers = {name: torch.randn(*shape, 1) for name in ("advantage", "value_target")}
    data = TensorDict({"observation": torch.randn(*shape, 4), **numbers}, shape)
    with torch.no_grad():
        actor(data)
    critic = ValueOperator(nn.Sequential(trunk, nn.Linear(8, 1)))
    return kind(actor, critic, normalize_advantage=True), data


def learner_of(loss, rate=0.1):
    return Learner(GradientStep(loss, torch.optim.SGD(loss.parameters(), rate), max_grad_norm=0.5))


def weights(module):
    return parameters_to_vector(module.parameters()).detach()


def by_hand(loss, data, n_epochs, batch_size):
    """Returns the mean loss."""
    optimizer, rows, totals = torch.optim.SGD(loss.parameters(), 0.1), data.reshape(-1), []
    counts = rows.get(MASK, torch.ones(len(rows), dtype=torch.bool))
    for _ in range(n_epochs):
        order = torch.randperm(len(rows))
        for batch in order[counts[order]].split(batch_size or len(rows)):
            totals.append(sum(x for name, x in loss(rows[batch]).items() if "loss_" in name))
            optimizer.zero_grad()
            totals[-1].backward()
            nn.utils.clip_grad_norm_(loss.parameters(), 0.5)
            optimizer.step()
    return torch.stack(totals).mean().item()


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("batch_size", [None, 6, 100])
@pytest.mark.parametrize("shape", [(21,), (3, 7)])
def test_it_takes_the_steps_of_a_plain_loop(shape, batch_size, masked):
    loss, data = problem(shape=shape)
    if masked:
        data[MASK] = (torch.arange(21) % 5 > 0).reshape(shape)
        data["advantage"][~data[MASK]] = torch.nan
    twin, learner = copy.deepcopy(loss), learner_of(loss)
    torch.manual_seed(1)
    statistics = learner.update(data, 3, batch_size)
    torch.manual_seed(1)
    assert statistics["loss"] == pytest.approx(by_hand(twin, data, 3, batch_size), abs=1e-5)
    torch.testing.assert_close(weights(loss), weights(twin))
    assert learner.status["gradient"] == "traced"


def test_it_stops_before_the_step_that_is_too_far():
    loss, data = problem()
    twin, statistics = copy.deepcopy(loss), learner_of(loss).update(data, 50, target_kl=1e-3)
    kls = [stats["kl_approx"] for (stats,) in statistics.epochs]
    assert statistics.stopped_early
    assert max(kls[:-1]) <= 1.5e-3 < kls[-1]
    by_hand(twin, data, len(kls) - 1, None)
    torch.testing.assert_close(weights(loss), weights(twin))


def test_a_rollout_that_is_renewed_between_epochs_is_used():
    loss, data = problem()
    twin, other = copy.deepcopy(loss), data.clone().set("advantage", -data["advantage"])
    learner_of(loss).update(data, 2, between_epochs=lambda: other)
    for each in (data, other):
        by_hand(twin, each, 1, None)
    torch.testing.assert_close(weights(loss), weights(twin))


def test_an_overflow_undoes_all_epochs():
    loss, data = problem()
    before, bad = weights(loss), data.clone().set("value_target", data["value_target"] * 1e30)
    with pytest.raises(ValueError, match="overflowed"):
        learner_of(loss).update(data, 3, between_epochs=lambda: bad)
    assert weights(loss).equal(before)


def test_bad_input_is_refused():
    loss, data = problem()
    with pytest.raises(KeyError, match="run an estimator"):
        learner_of(loss).update(data.exclude("advantage"))
    with pytest.raises(ValueError, match="batch_size >= 1"):
        learner_of(loss).update(data, 1, 0)


def test_what_is_missing_or_misshapen_is_named():
    loss, data = problem(TRPOLoss)
    with pytest.raises(KeyError, match="needs a loss that returns 'kl_approx'"):
        learner_of(loss).update(data, target_kl=0.1)
    rollout = Rollout.of(data)
    rollout.entries["weight"] = np.ones((1, 21))
    with pytest.raises(ValueError, match=r"'weight' has shape \(1, 21\)"):
        learner_of(loss).update(rollout)


def test_a_rollout_is_its_entries_end_to_end():
    rollout = Rollout({"x": np.arange(6).reshape(3, 2)}, np.arange(6).reshape(3, 2) != 4)
    assert rollout.rows()["x"].tolist() == [0, 1, 2, 3, 4, 5]
    assert sorted(rollout.counted(rollout.shuffled_rows())) == [0, 1, 2, 3, 5]


def test_the_critics_epochs_leave_the_actor_where_its_step_put_it():
    loss, data = problem(TRPOLoss)
    twin, head = copy.deepcopy(loss), loss.critic_network.module[1]
    before, optimizer = weights(head), torch.optim.SGD(loss.parameters(), 0.1)
    learner = NaturalLearner(
        TrustRegionStep(loss), GradientStep(loss, optimizer, terms=["loss_critic"])
    )
    assert learner.update(data, 3, 7)["stepped"] == TrustRegionStep(twin)(data)["stepped"] == 1
    torch.testing.assert_close(
        weights(loss.actor_network), weights(twin.actor_network), atol=1e-4, rtol=0
    )
    assert not weights(head).equal(before)
