"""Every algorithm and every kind of policy learns on an accelerator as it does on the CPU."""

import itertools

import numpy as np
import pytest
import stable_baselines3
import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl.modules import ProbabilisticActor, TanhNormal, ValueOperator

from tests.devices.models import assert_close, reloaded, small, weights
from tests.devices.processes import STAND_IN, isolated, needs_cuda, on_each_device
from tests.devices.stand_in import mps_rules
from tests.sb3.policies.toys import SMALL, games

_FEW_FEATURES = {"features_extractor_kwargs": {"features_dim": 8}}
# The policy, the env's actions and observations, and further settings.
KINDS = {
    "mlp": ("MlpPolicy", "discrete", "box", {}),
    "cnn": ("CnnPolicy", "multi", "image", {"policy_kwargs": _FEW_FEATURES}),
    "dict": ("MultiInputPolicy", "dict", "dict", {"normalize_observations": True}),
    "lstm": ("MlpLstmPolicy", "box", "box", {}),
    "gru": ("MlpGruPolicy", "binary", "box", {}),
    "gsde": ("MlpPolicy", "box", "box", {"use_sde": True, "sde_sample_freq": 2}),
    "masks": ("MlpPolicy", "discrete", "box", {"use_masking": True}),
    "table": ("TabularPolicy", "discrete", "table", {"policy_kwargs": {"net_arch": []}}),
    "beta": ("MlpPolicy", "box", "discrete", {"distribution": "beta"}),
}
# The stand-in is slow, so it runs each algorithm and each kind, and a card runs every pair.
SOME = [
    *(("PPO", "gsde"), ("A2C", "cnn"), ("A2C", "beta"), ("ActorCritic", "gru")),
    *(("REINFORCE", "dict"), ("NPG", "table"), ("TRPO", "lstm")),
    *(("MaskablePPO", "masks"), ("RecurrentPPO", "lstm")),
]
EVERY = sorted({*itertools.product(SMALL, KINDS), *SOME})


def build(algorithm, kind, device, **more):
    policy, actions, observations, settings = KINDS[kind]
    return small(algorithm, games(actions, observations), device, policy, **settings | more)


def learn(model, rollouts):
    for _ in range(rollouts):
        model.learn(1, reset_num_timesteps=False)
    return model


@pytest.mark.parametrize(
    ("device", "algorithm", "kind"),
    [(STAND_IN, *pair) for pair in SOME]
    + [pytest.param("cuda", *pair, marks=needs_cuda) for pair in EVERY],
)
@isolated
def test_it_learns_and_predicts_as_on_the_cpu(device, algorithm, kind):
    rollouts = 2 if device == STAND_IN else 5
    model, plain = (learn(build(algorithm, kind, device, trace=x), rollouts) for x in (True, False))
    assert_close(model, plain, atol=2e-4)

    on_cpu, before = reloaded(model, device="cpu"), weights(model)
    on_cpu.set_logger(model.logger)
    on_cpu.rollout_buffer, on_cpu._rollout = model.rollout_buffer, model._rollout
    model.train()
    on_cpu.train()
    assert_close(model, on_cpu, atol=2e-4)
    assert any(not x.equal(before[name]) for name, x in weights(model).items())

    seen = model.env.reset()
    actions = [each.predict(seen, deterministic=True)[0] for each in (model, on_cpu)]
    flat = [[np.hstack(list(x.values())) for x in a] if kind == "dict" else a for a in actions]
    np.testing.assert_allclose(*flat, atol=1e-3)


@on_each_device
def test_a_saved_model_goes_on_learning_anywhere(device):
    model = learn(build("PPO", "mlp", device), 2)
    for kind, place in itertools.product((None, stable_baselines3.PPO), ("cpu", device)):
        loaded = learn(reloaded(model, games(), kind, device=place), 1)
        assert {float(state["step"]) for state in loaded.policy.optimizer.state.values()} == {12}
    assert learn(reloaded(build("PPO", "mlp", "cpu"), games()), 1).num_timesteps == 8


@on_each_device
def test_a_torchrl_actor_learns_as_in_plain_torch(device):
    def trained(trace):
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(3, 4), NormalParamExtractor())
        module = TensorDictModule(net, ["observation"], ["loc", "scale"])
        actor = ProbabilisticActor(module, ["loc", "scale"], distribution_class=TanhNormal)
        networks = {"actor": actor, "critic": ValueOperator(nn.Linear(3, 1))}
        settings = {"policy_kwargs": networks, "trace": trace}
        return learn(small("A2C", games("box"), device, "TorchRLPolicy", **settings), 3)

    assert_close(trained(True), trained(False))


@isolated
def test_a_device_without_double_precision():
    with mps_rules():
        model = learn(build("PPO", "dict", STAND_IN, normalize_rewards=True), 2)
    assert model.policy.device.type == STAND_IN
    assert_close(model, learn(build("PPO", "dict", STAND_IN, normalize_rewards=True), 2))


@on_each_device
def test_predict_follows_a_policy_that_is_moved(device):
    model = build("PPO", "gsde", device)
    seen = model.env.reset()
    expected, _ = model.predict(seen, deterministic=True)
    for place in ("cpu", device):
        model.policy.to(place).reset_noise()
        np.testing.assert_allclose(model.predict(seen, deterministic=True)[0], expected, atol=1e-6)


@on_each_device
def test_the_accelerator_as_the_default_device(device):
    with torch.device(device):
        model = build("TRPO", "mlp", device, discount_gradient=True, normalize_rewards=True)
        before = weights(model)["action_net.weight"]
        assert learn(model, 2).predict(model.env.reset())[0].shape == (2,)
    assert not weights(model)["action_net.weight"].equal(before)


@on_each_device
def test_trpo_with_a_frozen_critic(device):
    model = build("TRPO", "mlp", device)
    for critic in (model.policy.mlp_extractor.value_net, model.policy.value_net):
        critic.requires_grad_(False)
    before, after = weights(model), weights(learn(model, 2))
    assert [name for name in before if after[name].equal(before[name])] == [
        name for name in before if "value_net" in name
    ]
