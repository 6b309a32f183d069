"""Custom policies, extractors and optimisers, compilation and export."""

import numpy as np
import pytest
import torch
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from torch import nn

from pg_plugins import A2C, PPO
from tests.sb3.contract.export import through_onnx
from tests.sb3.contract.extractors import with_layer
from tests.sb3.contract.twins import (
    ROLLOUT,
    STOCK,
    Hooks,
    assert_close,
    assert_traced,
    same_weights,
    tiny,
)

POLICY_KWARGS = {
    "networks": {"net_arch": {"pi": [4, 4], "vf": []}, "activation_fn": nn.ELU, "ortho_init": 0},
    "dropout": with_layer(lambda: nn.Dropout(0.3)),
    "batch norm": with_layer(lambda: nn.BatchNorm1d(6)),
    "two extractors": with_layer(lambda: nn.LayerNorm(6)) | {"share_features_extractor": False},
    "AdamW": {"optimizer_class": torch.optim.AdamW, "optimizer_kwargs": {"amsgrad": True}},
    "own optimiser": {"optimizer_class": RMSpropTFLike},
}


@pytest.mark.parametrize("name", POLICY_KWARGS)
def test_policy_kwargs(name):
    ours, _ = same_weights(lambda c: tiny(c, policy_kwargs=POLICY_KWARGS[name]).learn(2 * ROLLOUT))
    island = "Extractor" if "features_extractor_class" in POLICY_KWARGS[name] else None
    assert_traced(ours, ["optimizer"] if name == "own optimiser" else [], island)


def test_a2c_with_batch_norm():
    options = POLICY_KWARGS["batch norm"]
    same_weights(lambda cls: tiny(cls, policy_kwargs=options).learn(2 * ROLLOUT), A2C)


@pytest.mark.parametrize(
    ("cls", "frequency", "options"),
    [
        (PPO, 4, {"log_std_init": -1}),
        (PPO, -1, {"log_std_init": -2, "squash_output": True, "use_expln": True}),
        (A2C, -1, {"full_std": False}),
    ],
)
def test_state_dependent_exploration(cls, frequency, options):
    def script(cls):
        model = tiny(cls, policy_kwargs=options, use_sde=True, sde_sample_freq=frequency)
        return model.learn(2 * ROLLOUT)

    assert_traced(same_weights(script, cls)[0])


class Biased(ActorCriticPolicy):
    """What it does and reports while acting is not what `evaluate_actions` would say."""

    def forward(self, obs, deterministic=False):
        actions, values, log_probs = super().forward(obs, deterministic)
        return actions + 0.1, values - 1, log_probs


class Counting(ActorCriticPolicy):
    calls = 0

    def forward(self, obs, deterministic=False):
        self.calls += 1
        return super().forward(obs, deterministic=self.calls % 3 == 0)


class WithoutEntropy(ActorCriticPolicy):
    def evaluate_actions(self, obs, actions):
        values, log_probs, _ = super().evaluate_actions(obs, actions)
        return 2 * values, log_probs, None


@pytest.mark.parametrize("policy", [Biased, WithoutEntropy])
def test_subclasses(policy):
    ours, _ = same_weights(lambda cls: tiny(cls, policy=policy, ent_coef=0.1).learn(2 * ROLLOUT))
    assert_traced(ours, island=policy.__name__)


def test_a_policy_with_python_state():
    ours, theirs = same_weights(lambda cls: tiny(cls, policy=Counting).learn(2 * ROLLOUT))
    assert ours.policy.calls == theirs.policy.calls == 32
    assert ours.fast_path["act"] == "traced, with islands: Counting.forward"


def test_hooks_fire_as_often():
    def script(cls):
        model = tiny(cls).learn(ROLLOUT)
        model.calls = []
        model.policy.action_net.register_forward_hook(lambda *_: model.calls.append("forward"))
        model.policy.log_std.register_hook(lambda grad: model.calls.append("backward") or -grad)
        return model.learn(ROLLOUT)

    ours, theirs = same_weights(script)
    assert ours.calls == theirs.calls


def test_cloning_behaviour_with_another_optimiser_between_updates():
    def script(cls):
        model = tiny(cls)
        optimizer = torch.optim.Adam(model.policy.parameters(), 0.01)

        def imitate(_):
            optimizer.zero_grad(set_to_none=False)
            values, log_probs, _ = model.policy.evaluate_actions(torch.eye(3), torch.ones(3, 1))
            (values.mean() - log_probs.mean()).backward()
            optimizer.step()

        return model.learn(3 * ROLLOUT, Hooks(start=imitate))

    assert_traced(same_weights(script)[0])


def test_gradients_can_be_read_after_an_update():
    models = same_weights(lambda cls: tiny(cls).learn(2 * ROLLOUT))
    assert_close(*([p.grad for p in model.policy.parameters()] for model in models))


def test_a_compiled_policy_trains_and_is_saved(tmp_path, monkeypatch):
    # torch.compile turns validation off for the process: have it put back afterwards.
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)

    def script(cls):
        model = tiny(cls)
        model.policy = torch.compile(model.policy, backend="eager")
        return model.learn(2 * ROLLOUT)

    ours = script(PPO)
    assert_traced(ours)
    expected = tiny(STOCK[PPO]).learn(2 * ROLLOUT).policy.state_dict()
    assert_close(ours.policy._orig_mod.state_dict(), expected)
    ours.save(tmp_path / "model")
    for cls in (PPO, STOCK[PPO]):
        assert_close(cls.load(tmp_path / "model").policy.state_dict(), expected)


def test_onnx_export():
    model = tiny(PPO).learn(2 * ROLLOUT)
    observations = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)
    expected = model.predict(observations, deterministic=True)[0]
    assert_close(through_onnx(model.policy, observations), expected)
    assert_close(model.predict(observations, deterministic=True)[0], expected)
    assert_traced(model.learn(ROLLOUT))
