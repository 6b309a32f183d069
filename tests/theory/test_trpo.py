"""NPG and TRPO on neural policies."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib
import torch
from gymnasium import spaces
from stable_baselines3.common.distributions import kl_divergence
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn
from torch.testing import assert_close

from pg_plugins import NPG, TRPO
from tests.objectives.actors import weights
from tests.theory.toys import Dial, Signpost

SMALL = {"n_steps": 64, "batch_size": 32, "seed": 0}


class Shared(BaseFeaturesExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space, 8)
        self.layers = nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Tanh())

    def forward(self, observation):
        return self.layers(observation)


class Switches(Signpost):
    def __init__(self, space):
        super().__init__()
        self.action_space = space

    def pay(self, action):
        return float(np.sum(action == self.sign))


@pytest.mark.parametrize(
    ("env", "options", "policy"),
    [
        (Signpost(), {}, {}),
        (Switches(spaces.MultiDiscrete([2, 3])), {}, {}),
        (Switches(spaces.MultiBinary(3)), {}, {}),
        (Dial(), {}, {}),
        (Dial(), {"variance": "state"}, {}),
        (Dial(), {"use_sde": True}, {}),
        (Dial(), {"use_sde": True}, {"squash_output": True}),
    ],
)
def test_the_kl_bound_holds_after_the_critics_update_of_a_shared_extractor(env, options, policy):
    policy = policy | {"features_extractor_class": Shared, "net_arch": [8]}
    model = TRPO("MlpPolicy", env, 0.05, policy_kwargs=policy, **options, **SMALL)
    old = type(model.policy)(**model.policy._get_constructor_parameters() | policy).eval()
    for _ in range(2):
        old.load_state_dict(model.policy.state_dict())
        model.learn(1, reset_num_timesteps=False)
        seen, new = torch.tensor(model.rollout_buffer.observations).view(64, 2), model.policy.eval()
        kl = kl_divergence(old.get_distribution(seen), new.get_distribution(seen)).sum() / 64
        logged = model.logger.name_to_value["train/kl_divergence_loss"]
        assert 0 < kl <= 0.01
        assert logged == pytest.approx(kl.item(), rel=1e-2)
        for name in ("features_extractor", "value_net"):
            assert not torch.equal(weights(getattr(old, name)), weights(getattr(new, name)))


@pytest.mark.parametrize("algorithm", [NPG, TRPO])
def test_frozen_layers_stay(algorithm):
    model = algorithm("MlpPolicy", Dial(), **SMALL).learn(1)
    layers = model.policy.mlp_extractor
    frozen = nn.ModuleList([layers.policy_net[0], layers.value_net[0]]).requires_grad_(False)
    before = weights(frozen), weights(model.policy.action_net), weights(model.policy.value_net)
    model.learn(1)
    after = weights(frozen), weights(model.policy.action_net), weights(model.policy.value_net)
    assert list(map(torch.equal, before, after)) == [True, False, False]


@pytest.mark.parametrize("algorithm", [NPG, TRPO])
def test_no_reward_and_no_value_take_no_step(algorithm):
    env = gym.wrappers.TransformReward(Signpost(), lambda _: 0.0)
    model = algorithm("MlpPolicy", env, **SMALL)
    nn.init.zeros_(model.policy.value_net.weight)
    before = weights(model.policy)
    assert torch.equal(weights(model.learn(1).policy), before)


def test_a_failed_search_leaves_the_actor_and_still_fits_the_critic():
    options = {"target_kl": 1e4, "line_search_max_iter": 1}
    model = TRPO("MlpPolicy", Dial(), **options, **SMALL)
    actor, critic = weights(model.policy.action_net), weights(model.policy.value_net)
    assert model.learn(1).logger.name_to_value["train/is_line_search_success"] == 0
    assert torch.equal(weights(model.policy.action_net), actor)
    assert not torch.equal(weights(model.policy.value_net), critic)


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_the_update_is_sb3_contribs(env, monkeypatch):
    # One minibatch, so that the order of the steps does not matter.
    options = {"n_steps": 128, "batch_size": 128, "seed": 0, "cg_max_steps": 50}
    ours = TRPO("MlpPolicy", env, **options)
    theirs = sb3_contrib.TRPO("MlpPolicy", env, **options)
    theirs.policy.load_state_dict(ours.policy.state_dict())
    theirs.set_logger(Logger(None, []))
    before = weights(ours.policy)
    theirs.rollout_buffer = copy.deepcopy(ours.learn(1).rollout_buffer)
    monkeypatch.setattr(torch, "randn_like", torch.zeros_like)  # its solver starts from noise
    theirs.train()
    assert_close(weights(ours.policy) - before, weights(theirs.policy) - before, rtol=0, atol=2e-5)
    for name in ("policy_objective", "value_loss", "is_line_search_success", "n_updates"):
        logged = (model.logger.name_to_value[f"train/{name}"] for model in (ours, theirs))
        assert next(logged) == pytest.approx(next(logged), rel=1e-3)
