"""The four TorchRL attributes are what trains."""

import io

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.objectives import LossModule
from torchrl.objectives import value as torchrl_value

import pg_plugins
from pg_plugins import PPO
from pg_plugins.estimators import GAE
from pg_plugins.objectives import PPOClipLoss
from tests.tasks import ACTIONS, assert_same_weights, build, weights

SHORT = {"n_steps": 16, "batch_size": 8, "n_epochs": 2}


class ExtraEntropy(PPOClipLoss):
    def __init__(self, *args, bonus, **kwargs):
        super().__init__(*args, **kwargs)
        self.bonus = bonus

    def forward(self, tensordict):
        entropy = self.actor_network.get_dist(tensordict).entropy().mean()
        return super().forward(tensordict).set("loss_bonus", -self.bonus * entropy)


class Learnable(PPOClipLoss):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.level = torch.nn.Parameter(torch.zeros(()))

    def forward(self, tensordict):
        return super().forward(tensordict).set("loss_level", (self.level - 1).square())


class Reversed(GAE):
    def forward(self, tensordict, **kwargs):
        tensordict = super().forward(tensordict, **kwargs)
        return tensordict.set("advantage", -tensordict["advantage"])


@pytest.mark.parametrize("name", pg_plugins.__all__)
def test_every_algorithm_has_the_parts(name):
    model = build(getattr(pg_plugins, name))
    assert isinstance(model.actor, TensorDictModule)
    assert isinstance(model.critic, TensorDictModule)
    assert isinstance(model.advantage_module, torchrl_value.ValueEstimatorBase)
    assert isinstance(model.loss_module, LossModule)
    assert set(model.loss_module.parameters()) == set(model.policy.parameters())


@pytest.mark.parametrize("actions", ACTIONS)
@pytest.mark.parametrize("shape", [(), (4,), (2, 3)])
def test_views_give_the_policys_numbers_in_any_batch_shape(actions, shape):
    model = build(PPO, actions=actions)
    batch = model.critic(model.actor(TensorDict({"observation": torch.rand(*shape, 3)}, shape)))
    rows = batch.reshape(-1)
    values, log_probs, _ = model.policy.evaluate_actions(rows["observation"], rows["action"])
    torch.testing.assert_close(batch["state_value"], values.reshape(*shape, 1))
    torch.testing.assert_close(batch["action_log_prob"], log_probs.reshape(shape))
    distribution = model.actor.get_dist(batch)
    torch.testing.assert_close(distribution.log_prob(batch["action"]), log_probs.reshape(shape))


def test_actor_follows_the_exploration_type():
    model, observations = build(PPO), torch.rand(50, 3)
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        actions, _ = model.actor(observation=observations)
    assert actions.tolist() == model.predict(observations.numpy(), deterministic=True)[0].tolist()


def test_a_users_loss_trains_and_is_traced():
    custom = build(PPO, loss_class=ExtraEntropy, loss_kwargs={"bonus": 0.5}, **SHORT).learn(32)
    assert_same_weights(custom, build(PPO, ent_coef=0.5, **SHORT).learn(32))
    assert custom.fast_path["gradient"] == "traced, with islands: ExtraEntropy.forward"
    assert custom.logger.name_to_value["train/loss_bonus"] < 0


def test_a_losss_own_parameter_is_trained_and_saved():
    model, file = build(PPO, loss_class=Learnable, **SHORT).learn(32), io.BytesIO()
    model.save(file)
    file.seek(0)
    assert PPO.load(file).loss_module.level == model.loss_module.level > 0


def test_a_users_estimator_trains_and_is_traced():
    plain, custom = (build(PPO, advantage_class=c, **SHORT).learn(16) for c in (None, Reversed))
    assert (custom.rollout_buffer.advantages == -plain.rollout_buffer.advantages).all()
    assert not torch.allclose(weights(custom), weights(plain))
    assert custom.fast_path["advantage"] == "traced, with islands: Reversed.forward"


def test_torchrls_own_gae_gives_the_same_run():
    theirs = build(PPO, advantage_class=torchrl_value.GAE, n_envs=2, **SHORT).learn(64)
    assert_same_weights(theirs, build(PPO, n_envs=2, **SHORT).learn(64))


def test_replaced_parts_are_used():
    model = build(PPO, **SHORT).learn(16)
    model.loss_module = PPOClipLoss(model.actor, None)
    critic = model.policy.value_net.weight.clone()
    model.learn(16)
    assert model.policy.value_net.weight.equal(critic)


@pytest.mark.parametrize("settings", [{}, {"actions": "box", "use_sde": True}])
def test_a_shared_extractor_runs_once_for_each_minibatch(settings):
    model, passes = build(PPO, **SHORT, **settings), []
    model.policy.features_extractor.register_forward_hook(
        lambda module, *_: passes.append(module.training) or None
    )
    model.learn(16)
    assert passes.count(True) == 4


@pytest.mark.parametrize("name", ["learning_rate", "critic_learning_rate"])
def test_a_schedule_that_turns_negative_is_refused(name):
    model = build(PPO, **SHORT, **{name: lambda progress: 1e-3 * (progress - 0.5)})
    with pytest.raises(ValueError, match=f"`{name}` must be at least 0"):
        model.learn(48)
