"""A traced model and one with `trace=False` must stay together, whatever is done to both."""

import copy
import random
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from threadpoolctl import threadpool_info, threadpool_limits
from torch import nn

import pg_plugins
from pg_plugins import PPO
from tests.tasks import ACTIONS, GENERAL, OBSERVATIONS, assert_same_weights, build, weights

SHORT = {"n_steps": 16, "batch_size": 8, "n_epochs": 2, "learning_rate": 1e-3}


@pytest.mark.parametrize("seed", range(36))
def test_random_policies_spaces_and_settings(seed):
    draw = random.Random(seed).choice
    name = GENERAL[seed % len(GENERAL)]
    settings = {
        "observations": draw([name for name in OBSERVATIONS if name != "image"]),
        "actions": draw(list(ACTIONS)),
        "n_envs": draw([1, 2, 3]),
        "ent_coef": draw([0.0, 0.02]),
        "gamma": draw([0.9, 1.0]),
        "discount_gradient": draw([False, True]),
        "normalize_advantage": draw([False, True]),
        "normalize_observations": draw([False, True]),
        "normalize_rewards": draw([False, True]),
        "policy_kwargs": {
            "net_arch": draw([[], [5], [7, 6], {"pi": [4], "vf": [3, 3]}]),
            "activation_fn": draw([nn.Tanh, nn.ReLU, nn.ELU, nn.SiLU, nn.LeakyReLU, nn.GELU]),
            "share_features_extractor": draw([False, True]),
        },
    }
    if settings["actions"] == "box":
        settings |= draw([{}, {"use_sde": True}, {"variance": "state"}, {"variance": "fixed"}])
    if name != "REINFORCE":
        settings["n_steps"] = draw([5, 12])
    if name in ("PPO", "NPG", "TRPO"):
        settings["batch_size"] = draw([4, 7])
    if name == "PPO":
        settings |= draw([{}, {"clip_range_vf": 0.1}, {"kl_penalty": 0.5}])
    if name in ("NPG", "TRPO"):  # more steps on so few rows would magnify the rounding
        settings["cg_max_steps"] = 3

    algorithm = getattr(pg_plugins, name)
    is_uneven = settings.get("n_steps", 0) * settings["n_envs"] % settings.get("batch_size", 1)
    with pytest.warns(match="truncated mini-batch") if is_uneven else nullcontext():
        traced, eager = (build(algorithm, trace=x, **settings).learn(40) for x in (True, False))
    assert set(traced.fast_path.values()) == {"traced", "fused"}
    assert set(eager.fast_path.values()) == {"eager: tracing is turned off"}
    assert_same_weights(traced, eager, atol=1e-4)
    observation = traced.observation_space.sample()
    actions = [model.predict(observation, deterministic=True)[0] for model in (traced, eager)]
    np.testing.assert_allclose(*actions, atol=1e-3)


def new_head(model):
    model.policy.action_net = copy.deepcopy(model.policy.action_net)
    model.policy.action_net.bias.data += 0.5
    model.policy.optimizer.add_param_group({"params": list(model.policy.action_net.parameters())})


def new_policy(model):
    model.policy = model.policy_class(
        model.observation_space, model.action_space, model.lr_schedule, net_arch=[3]
    )


def new_storage(model):
    model.policy.load_from_vector(0.5 * model.policy.parameters_to_vector())


def load_state(model):
    state = copy.deepcopy(model.get_parameters())
    for entry in state["policy.optimizer"]["state"].values():
        entry["exp_avg"].add_(0.1)
    model.set_parameters(state)


def first_state(model):
    return model.policy.optimizer.state[model.policy.log_std]


def setter(path, value):
    def change(model):
        *owners, name = path.split(".")
        for owner in owners:
            model = getattr(model, owner)
        setattr(model, name, value(model) if callable(value) else value)

    return change


CHANGES = {
    "ent_coef from 0": setter("ent_coef", 0.5),
    "vf_coef": setter("vf_coef", 0.0),
    "gamma": setter("gamma", 0.5),
    "the buffer's lambda": setter("rollout_buffer.gae_lambda", 0.1),
    "clip_range": setter("clip_range", lambda _: lambda progress: 1e-4),
    "clip_range_vf from None": setter("clip_range_vf", lambda _: lambda progress: 1e-4),
    "lr_schedule": setter("lr_schedule", lambda _: lambda progress: 1e-2),
    "max_grad_norm": setter("max_grad_norm", 1e-4),
    "normalize_advantage": setter("normalize_advantage", False),
    "n_epochs": setter("n_epochs", 3),
    "batch_size": setter("batch_size", 5),
    "a coefficient of the loss": setter("loss_module.entropy_coeff", 0.5),
    "a write through .data": lambda model: model.policy.log_std.data.fill_(-1.0),
    "new storage": new_storage,
    "a new parameter": setter("policy.log_std", lambda _: nn.Parameter(torch.full((2,), -1.0))),
    "a new activation": setter("policy.mlp_extractor.policy_net.1", lambda _: nn.ReLU()),
    "a new head": new_head,
    "a new policy": new_policy,
    "a new optimiser": setter(
        "policy.optimizer", lambda p: torch.optim.SGD(p.parameters(), 1, 0.9)
    ),
    "an unknown optimiser": setter("policy.optimizer", lambda p: torch.optim.NAdam(p.parameters())),
    "an optimiser setting": lambda m: m.policy.optimizer.param_groups[0].update(weight_decay=1.0),
    "loaded optimiser state": load_state,
    "cleared optimiser state": lambda model: model.policy.optimizer.state.clear(),
    "one edited moment": lambda model: first_state(model)["exp_avg"].add_(1.0),
    "one replaced moment": lambda model: first_state(model).update(exp_avg=torch.ones(2)),
    "one edited step count": lambda model: first_state(model)["step"].zero_(),
    "an optimiser hook": lambda model: model.policy.optimizer.register_step_post_hook(
        lambda *_: model.policy.log_std.data.mul_(0.5).sub_(0.1)
    ),
    "a frozen layer": lambda model: model.policy.mlp_extractor.policy_net.requires_grad_(False),
    "a forward hook": lambda m: m.policy.action_net.register_forward_hook(lambda _, x, y: y + 0.3),
    "a gradient hook": lambda model: model.policy.log_std.register_hook(lambda grad: -grad),
    "a patched forward": setter("policy.features_extractor.forward", lambda _: lambda x: 2 * x),
}


class Changing(BaseCallback):
    def __init__(self, change, at):
        super().__init__()
        self.change, self.at = change, at

    def _on_step(self):
        if self.n_calls == self.at:
            self.change(self.model)
        return True


@pytest.fixture(scope="module")
def unchanged():
    return build(PPO, actions="box", **SHORT).learn(48)


@pytest.mark.parametrize("when", ["between calls", "in mid-rollout"])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_acts_at_the_next_use(change, when, unchanged):
    models, actions, observation = [], [], np.full(3, 0.5, np.float32)
    for trace in (True, False):
        model = build(PPO, actions="box", trace=trace, **SHORT).learn(16)
        model.predict(observation, deterministic=True)
        if when == "between calls":
            change(model)
        callback = Changing(change, at=5) if when == "in mid-rollout" else None
        models.append(model.learn(32, callback, reset_num_timesteps=False))
        actions.append(model.predict(observation, deterministic=True)[0])
    assert_same_weights(*models, atol=1e-5)
    np.testing.assert_allclose(*actions, atol=1e-5)
    before, after = weights(unchanged), weights(models[0])
    assert before.shape != after.shape or (before - after).abs().max() > 5e-5


class Counting(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 3)
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x * (1 + self.calls % 3)


class Branching(Counting):
    def forward(self, x):
        return x if x.sum() > 0 else -2 * x


class Noisy(Counting):
    def __init__(self, space):
        super().__init__(space)
        self.layers = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(0.3))

    def forward(self, x):
        return self.layers(x)


@pytest.mark.parametrize("extractor", [Counting, Branching, Noisy])
def test_an_extractor_is_a_named_island(extractor):
    path = f"traced, with islands: features_extractor ({extractor.__name__}.forward)"
    settings = SHORT | {"policy_kwargs": {"features_extractor_class": extractor}}
    traced, eager = (build(PPO, trace=x, **settings).learn(48) for x in (True, False))
    assert_same_weights(traced, eager, atol=1e-5)
    assert traced.policy.features_extractor.calls == eager.policy.features_extractor.calls
    expected = {"act": path, "advantage": "traced", "gradient": path, "optimizer": "fused"}
    assert traced.fast_path == expected


@pytest.mark.parametrize("actions", ACTIONS)
def test_a_callback_that_only_watches_changes_no_bit(actions):
    watched = build(PPO, actions=actions, **SHORT).learn(48, Changing(None, at=0))
    assert weights(watched).equal(weights(build(PPO, actions=actions, **SHORT).learn(48)))


def test_a_callback_can_read_the_latest_distribution():
    def check(step, _):
        distribution = step["self"].policy.action_dist.distribution
        seen.append(distribution.log_prob(torch.from_numpy(step["actions"])) - step["log_probs"])
        return True

    seen = []
    build(PPO, **SHORT).learn(32, check)
    torch.testing.assert_close(torch.cat(seen), torch.zeros(32))


def test_small_updates_use_one_thread_and_restore_the_users_setting():
    def threads():
        blas = {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}
        return {torch.get_num_threads(), *blas}

    model, inside, outside = PPO("MlpPolicy", "CartPole-v1", n_steps=64, n_epochs=1), [], []
    model.policy.optimizer.register_step_pre_hook(lambda *_: inside.append(threads()))
    torch.set_num_threads(2)
    try:
        with threadpool_limits(2, "blas"):
            model.learn(64, lambda *_: outside.append(torch.get_num_threads()) or True)
            assert threads() == {2}
    finally:
        torch.set_num_threads(1)
    assert inside == [{1}]
    assert set(outside) == {2}


def test_predict_follows_a_critics_layers_into_the_actor():
    model, observation = build(PPO, actions="box"), np.full(3, 0.5, np.float32)
    layers = model.policy.mlp_extractor
    for change in (
        lambda: None,
        lambda: setattr(layers, "policy_net", layers.value_net),
        lambda: layers.value_net.__setitem__(1, nn.ReLU()),
    ):
        change()
        ours, theirs = (
            x.predict(observation, deterministic=True)[0] for x in (model, model.policy)
        )
        np.testing.assert_allclose(ours, theirs, atol=1e-7)
