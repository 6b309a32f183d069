"""A captured graph never goes stale, and never stands in for a user's code."""

import copy
from functools import partial

import pytest
import torch
from stable_baselines3.common.torch_layers import FlattenExtractor
from tensordict import TensorDict
from torch import nn, optim

from pg_plugins.functional.errors import NotFinite
from pg_plugins.objectives import PolicyGradientLoss
from pg_plugins.optim import GradientStep
from tests.devices.models import assert_close, small, weights
from tests.devices.processes import on_each_device
from tests.features.toys import games

STAGES = ("act", "gradient", "optimizer")


def paths(model):
    return [model.fast_path[stage] for stage in STAGES]


def _replace_weight(model):
    model.policy.value_net.weight.data = model.policy.value_net.weight.data * 2


def _load_optimizer_state(model):
    state = copy.deepcopy(model.policy.optimizer.state_dict())
    for entry in state["state"].values():
        entry["exp_avg"].neg_()
    model.policy.optimizer.load_state_dict(state)


CHANGES = [
    lambda model: vars(model).update(lr_schedule=lambda _: 0.03, clip_range=lambda _: 1e-3),
    lambda model: vars(model).update(ent_coef=1.0, max_grad_norm=1e-3),
    lambda model: vars(model).update(normalize_advantage=False),
    _replace_weight,
    _load_optimizer_state,
    lambda model: model.policy.optimizer.param_groups[0].update(betas=(0.5, 0.9)),
    lambda model: model.policy.mlp_extractor.policy_net.__setitem__(1, nn.ReLU()),
    lambda model: model.policy.action_net.requires_grad_(False),
]


@on_each_device
def test_every_change_takes_effect(device):
    settings = {"learning_rate": 0.01, "batch_size": 8}
    model, plain = (small("PPO", games(), device, trace=x, **settings) for x in (True, False))
    model.learn(16), plain.learn(16)
    for change in CHANGES:
        assert paths(model) == ["captured"] * 3, model.fast_path
        for each in (model, plain):
            change(each)
            each.learn(1, reset_num_timesteps=False)
        assert_close(model, plain, atol=1e-4)
    for each in (model, plain):
        each.loss_module.critic_coeff = torch.tensor(0.5)  # on the CPU
        each.train()
        each.loss_module.critic_coeff = 0.0
        each.train()
    assert_close(model, plain, atol=1e-4)
    assert paths(plain) == ["eager: tracing is turned off"] * 3


class Counting(FlattenExtractor):
    calls = 0

    def forward(self, observations):
        Counting.calls += 1
        return super().forward(observations)


@on_each_device
def test_a_users_code_really_runs(device):
    own = {"features_extractor_class": Counting}
    model = small("PPO", games(), device, n_epochs=1, policy_kwargs=own).learn(8)
    Counting.calls = 0
    model.train(), model.train()
    assert Counting.calls == 4
    assert paths(model) == ["eager: it calls Counting.forward"] * 2 + ["captured"]

    model, calls = small("PPO", games(), device).learn(8), []
    assert paths(model) == ["captured"] * 3, model.fast_path
    model.policy.value_net.weight.register_hook(lambda _: calls.append("gradient"))
    model.policy.optimizer.register_step_post_hook(lambda *_: calls.append("step"))
    model.train()
    assert calls == ["gradient", "step"] * 4


@pytest.mark.parametrize(
    "make",
    [
        partial(optim.AdamW, lr=0.01, weight_decay=0.5, amsgrad=True),
        partial(optim.RMSprop, lr=0.01, momentum=0.5, centered=True),
        partial(optim.SGD, lr=0.1, momentum=0.9, dampening=0.5),
    ],
    ids=lambda make: make.func.__name__,
)
@on_each_device
def test_a_captured_optimizer_steps_as_its_own_does(device, make):
    models = [small("A2C", games(), device) for _ in range(2)]
    shapes = {"observation": (6, 3), "action": (6,), "advantage": (6,), "value_target": (6,)}
    batch = TensorDict({key: torch.rand(shape) for key, shape in shapes.items()}, [6]).to(device)
    for model, trace in zip(models, (False, True), strict=True):
        optimizer = make(model.policy.parameters())
        step = GradientStep(PolicyGradientLoss(model.actor, model.critic), optimizer, trace=trace)
        scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
        for _ in range(5):
            step(batch)
            scheduler.step()
    assert step.status["optimizer"] == "captured"
    assert_close(*models)


@on_each_device
def test_an_overflow_keeps_the_weights_and_the_optimizers_state(device):
    model = small("PPO", games(), device).learn(8)
    before = weights(model), copy.deepcopy(model.policy.optimizer.state_dict()["state"])
    model.rollout_buffer.returns[0, 0] = 1e30
    with pytest.raises(NotFinite, match="The update overflowed: value_error is inf"):
        model.train()
    after = weights(model), model.policy.optimizer.state_dict()["state"]
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert paths(model.learn(8)) == ["captured"] * 3, model.fast_path


@on_each_device
def test_the_kl_limit_stops_an_update_where_it_does_in_plain_torch(device):
    settings = {"learning_rate": 0.02, "target_kl": 0.003, "n_epochs": 9, "batch_size": 8}
    model, plain = (small("PPO", games(), device, trace=x, **settings) for x in (True, False))
    assert_close(model.learn(8), plain.learn(8))
    assert 2 < model._n_updates == plain._n_updates < 9
