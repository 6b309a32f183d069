"""The losses and steps among TorchRL's own parts, with no Stable-Baselines3 object."""

import copy

import pytest
import torch
from tensordict.nn import TensorDictModule
from torch.testing import assert_close
from torchrl.collectors import Collector
from torchrl.envs import GymWrapper
from torchrl.objectives import ValueEstimators
from torchrl.objectives import value as stock

from pg_plugins.estimators import GAE, KStepTD, MonteCarlo, QMinusV
from pg_plugins.functional import surrogates
from pg_plugins.objectives import PolicyGradientLoss, PPOClipLoss, PPOPenaltyLoss, TRPOLoss
from pg_plugins.optim import GradientStep, TrustRegionStep
from tests.mdp import MASK
from tests.objectives.actors import (
    FEATURES,
    KINDS,
    gradient,
    make_actor,
    make_batch,
    make_critic,
    perturb,
    weights,
)
from tests.theory.toys import Signpost

LOSSES = [PolicyGradientLoss, TRPOLoss, PPOClipLoss, PPOPenaltyLoss]


def off_policy_batch(actor, shape=(12,)):
    batch = PPOPenaltyLoss(actor).remember(make_batch(actor, shape))
    perturb(actor, 0.1)
    return batch


def rollout(actor):
    batch = make_batch(actor, [2, 6]).exclude("advantage", "value_target")
    done = torch.rand(2, 6, 1) < 0.3
    outcome = {"reward": torch.randn(2, 6, 1), "done": done, "terminated": done.clone()}
    return batch.update({"next": outcome | {"observation": torch.randn(2, 6, FEATURES)}})


@pytest.mark.parametrize("kind", LOSSES)
@pytest.mark.parametrize("distribution", ["categorical", "composite"])
def test_in_keys_are_all_that_is_read_and_out_keys_all_that_is_written(kind, distribution):
    actor, critic = make_actor(distribution), make_critic()
    loss = kind(actor, critic, clip_value=0.1)
    batch = critic(off_policy_batch(actor)).select(*loss.in_keys)
    before = batch.clone()
    out = loss(batch)
    assert sorted(out.keys()) == sorted(loss.out_keys)
    assert all(x.requires_grad == name.startswith("loss_") for name, x in out.items())
    assert_close(batch.to_dict(), before.to_dict())
    for key in set(loss.in_keys) - {"params"}:  # TorchRL lists that one, though the actor writes it
        with pytest.raises((KeyError, TypeError)):
            loss(batch.exclude(key))


@pytest.mark.parametrize("kind", LOSSES)
@pytest.mark.parametrize("distribution", KINDS)
def test_any_batch_shape(kind, distribution):
    actor = make_actor(distribution)
    loss = kind(actor, make_critic(), reduction="none")
    batch = off_policy_batch(actor)
    flat = loss(batch)
    assert_close(loss(batch.reshape(2, 3, 2)).reshape(12).to_dict(), flat.to_dict())
    assert_close(loss(batch[5]).to_dict(), flat[5].to_dict())


@pytest.mark.parametrize("kind", LOSSES)
def test_nested_keys_reach_the_loss_and_its_estimator(kind):
    actor, critic = make_actor("normal"), make_critic()
    plain = kind(actor, critic).make_value_estimator(KStepTD, gamma=0.9, k=2)
    batch = PPOPenaltyLoss(actor).remember(rollout(actor)).set(MASK, torch.rand(2, 6) < 0.7)

    nested_actor = make_actor("normal", observation=("a", "seen"), out_keys=[("a", "move")])
    nested_critic = make_critic(observation=("a", "seen"), out_keys=[("a", "v")])
    nested = kind(nested_actor, nested_critic)
    nested.set_keys(value=("a", "v"), advantage=("a", "gain"), value_target=("a", "y"))
    nested.make_value_estimator(KStepTD, gamma=0.9, k=2).load_state_dict(plain.state_dict())
    nested.set_keys(reward=("a", "pay"), mask=("a", "real"))
    moved = batch.clone()
    for old, new in [
        ("observation", ("a", "seen")),
        ("action", ("a", "move")),
        ("action_log_prob", ("a", "move_log_prob")),
        (MASK, ("a", "real")),
        (("next", "observation"), ("next", "a", "seen")),
        (("next", "reward"), ("next", "a", "pay")),
    ]:
        moved.rename_key_(old, new)
    assert_close(nested(moved).to_dict(), plain(batch).to_dict())
    assert {("a", "move"), ("a", "gain"), ("a", "y")} <= set(nested.in_keys)


@pytest.mark.parametrize(
    ("choice", "settings", "same"),
    [
        (None, {"lmbda": 0.5}, GAE),
        (ValueEstimators.GAE, {"lmbda": 0.5}, GAE),
        (stock.GAE, {"lmbda": 0.5}, GAE),
        (GAE, {"lmbda": 0.5}, GAE),
        (ValueEstimators.TD0, {}, lambda **given: KStepTD(k=1, **given)),
        (KStepTD, {"k": 3}, KStepTD),
        (MonteCarlo, {"baseline": "value"}, MonteCarlo),
    ],
)
def test_make_value_estimator(choice, settings, same):
    actor, critic = make_actor("categorical"), make_critic()
    batch, estimator = rollout(actor), same(gamma=0.8, value_network=critic, **settings)
    expected = TRPOLoss(actor, critic)(estimator(batch.clone()))
    for chosen in (
        TRPOLoss(actor, critic).make_value_estimator(choice, gamma=0.8, **settings),
        TRPOLoss(actor, critic).make_value_estimator(estimator),
    ):
        assert_close(chosen(batch).to_dict(), expected.to_dict())
        assert_close(
            gradient(chosen(batch), critic),
            gradient(TRPOLoss(actor, critic)(estimator(batch.clone())), critic),
        )


def test_a_q_network_gives_the_advantage_and_is_fitted_beside_v():
    actor, critic = make_actor("categorical"), make_critic()
    q = TensorDictModule(lambda action: 2.0 * action[..., None], ["action"], ["state_action_value"])
    loss = TRPOLoss(actor, critic, q_network=q).make_value_estimator(QMinusV, gamma=0)
    batch = rollout(actor)
    out, known = loss(batch), q(critic(batch.clone()))
    q, v, y = known["state_action_value"], known["state_value"], batch["next", "reward"]
    assert_close(out["loss_objective"], (v - q).mean())
    assert_close(out["value_error"], ((v - y) ** 2 + (q - y) ** 2).mean())


@pytest.mark.parametrize(
    ("distribution", "key", "shape"),
    [
        ("categorical", "advantage", [12, 12]),
        ("categorical", "value_target", [12, 2]),
        ("categorical", "step_weight", [12, 1, 1]),
        ("categorical", "action", [12, 1]),
        ("normal", "action", [12, 1]),
        ("tanh", "action", [12]),
    ],
)
def test_a_shape_that_would_broadcast_is_an_error(distribution, key, shape):
    actor = make_actor(distribution)
    with pytest.raises(ValueError, match=rf"{key}.*shape"):
        PPOClipLoss(actor, make_critic())(make_batch(actor).set(key, torch.zeros(shape)))


@pytest.mark.parametrize("name", ["score_objective", "ratio_objective", "squared_error"])
def test_the_functions_refuse_a_column_against_a_row(name):
    with pytest.raises(ValueError, match=r"\[4\].*\[4, 1\]"):
        getattr(surrogates, name)(torch.zeros(4), torch.zeros(4, 1))


def test_mistakes_are_named():
    actor = make_actor("categorical")
    with pytest.raises(TypeError, match="entropy_coef"):
        PPOClipLoss(actor, entropy_coef=0.1)
    with pytest.raises(ValueError, match="reduction"):
        PPOClipLoss(actor, reduction="average")
    with pytest.raises(KeyError, match="remember"):
        PPOPenaltyLoss(actor)(make_batch(actor))


@pytest.mark.parametrize(
    ("kind", "distribution"),
    [(kind, name) for kind in (PPOClipLoss, PPOPenaltyLoss) for name in KINDS],
)
def test_one_call_gives_the_traced_update(kind, distribution):
    actor = make_actor(distribution)
    batches = [off_policy_batch(actor, [3, 4]) for _ in range(4)]
    loss = kind(actor, make_critic(), normalize_advantage=True)
    twin = copy.deepcopy(loss)
    step = GradientStep(loss, torch.optim.SGD(loss.parameters(), lr=0.05))
    for index, batch in enumerate(batches):
        loss.entropy_coeff = twin.entropy_coeff = 0.1 * index
        step(batch)
        moved = weights(twin) - 0.05 * gradient(twin(batch), twin)
        torch.nn.utils.vector_to_parameters(moved, twin.parameters())
    assert_close(weights(loss), weights(twin))
    islands = ", with islands: module.3 (GearAndPush.forward)" * (distribution == "composite")
    assert step.status["gradient"] == f"traced{islands}"


@pytest.mark.parametrize("method", ["ppo", "trpo"])
def test_a_loop_around_torchrls_collector_learns(method):
    env = GymWrapper(Signpost(FEATURES, 4))
    actor, critic = make_actor("one_hot"), make_critic()
    loss = (PPOClipLoss if method == "ppo" else TRPOLoss)(actor, critic, normalize_advantage=True)
    loss.make_value_estimator(KStepTD, gamma=0.5, k=1)
    step = GradientStep(loss, torch.optim.Adam(loss.parameters(), lr=0.1))
    step = step if method == "ppo" else TrustRegionStep(loss, max_kl=0.2, cg_damping=0.01)
    env.set_seed(0)
    collector = Collector(
        env, actor, frames_per_batch=50, total_frames=750, auto_register_policy_transforms=True
    )
    rewards = []
    for batch in collector:
        step(batch)
        rewards.append(batch["next", "reward"].mean())
    collector.shutdown()
    assert rewards[0] < 0.5 < 0.8 < rewards[-1]
