"""With one seed, our models draw SB3's random numbers, so whole short runs must agree."""

import inspect

import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike

import pg_plugins
from tests.tasks import ACTIONS, OBSERVATIONS, assert_same_weights, build, weights

SHORT = {"PPO": {"n_steps": 16, "batch_size": 8, "n_epochs": 3}, "A2C": {}}
pytestmark = pytest.mark.filterwarnings("ignore:.*truncated mini-batch")


def compare(name, steps=48, **settings):
    settings = SHORT[name] | settings
    theirs = build(getattr(sb3, name), **settings).learn(steps, log_interval=None)
    ours = build(getattr(pg_plugins, name), **settings)
    start = weights(ours)
    ours.learn(steps, log_interval=None)

    assert (weights(ours) - start).abs().max() > 2e-4
    assert_same_weights(ours, theirs, atol=1e-5)
    assert ours._n_updates == theirs._n_updates
    logs = dict(ours.logger.name_to_value)
    assert logs.pop("train/grad_norm") > 0  # which SB3 does not log
    assert logs == pytest.approx(theirs.logger.name_to_value, 1e-3, 1e-4)
    return ours, theirs


@pytest.mark.parametrize("theirs", [sb3.PPO, sb3.A2C, sb3_contrib.TRPO])
@pytest.mark.parametrize("method", ["__init__", "learn", "predict"])
def test_signatures_are_sb3s(theirs, method):
    def positional(algorithm):
        parameters = inspect.signature(getattr(algorithm, method)).parameters.values()
        named = [p for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        return [(p.name, p.name == "tb_log_name" or p.default) for p in named]

    assert positional(getattr(pg_plugins, theirs.__name__)) == positional(theirs)


@pytest.mark.parametrize("name", SHORT)
@pytest.mark.parametrize("actions", ACTIONS)
def test_every_action_space(name, actions):
    ours, _ = compare(name, actions=actions, ent_coef=0.01, n_envs=2)
    assert set(ours.fast_path.values()) == {"traced", "fused"}


@pytest.mark.parametrize("name", SHORT)
@pytest.mark.parametrize("observations", OBSERVATIONS)
def test_every_observation_space(name, observations):
    ours, _ = compare(name, steps=20, observations=observations)
    assert set(ours.fast_path.values()) == {"traced", "fused"}


@pytest.mark.parametrize("trace", [True, False])
@pytest.mark.parametrize("clip_range_vf", [None, 0.01])
@pytest.mark.parametrize("ent_coef", [0.0, 0.05])
@pytest.mark.parametrize("normalize_advantage", [True, False])
def test_ppo_loss_options(trace, clip_range_vf, ent_coef, normalize_advantage):
    settings = SHORT["PPO"] | {
        "clip_range": 0.02,
        "learning_rate": 3e-3,
        "clip_range_vf": clip_range_vf,
        "ent_coef": ent_coef,
        "normalize_advantage": normalize_advantage,
    }
    theirs = build(sb3.PPO, actions="box", **settings).learn(48)
    ours = build(pg_plugins.PPO, actions="box", trace=trace, **settings).learn(48)
    assert theirs.logger.name_to_value["train/clip_fraction"] > 0
    assert_same_weights(ours, theirs, atol=1e-5)


def test_target_kl_stops_at_the_same_minibatch():
    ours, _ = compare("PPO", target_kl=1e-4, learning_rate=3e-3, n_epochs=10, actions="box")
    assert 3 <= ours._n_updates < 30


@pytest.mark.parametrize("batch_size", [5, 7, 16, 64])
def test_minibatch_remainders(batch_size):
    compare("PPO", batch_size=batch_size)


@pytest.mark.parametrize("name", SHORT)
@pytest.mark.parametrize("squash_output", [False, True])
@pytest.mark.parametrize("sde_sample_freq", [-1, 2])
def test_gsde(name, squash_output, sde_sample_freq):
    policy_kwargs = {"squash_output": squash_output, "log_std_init": -1.5}
    settings = {"use_sde": True, "sde_sample_freq": sde_sample_freq, "ent_coef": 0.01}
    ours, _ = compare(name, actions="box", n_envs=3, policy_kwargs=policy_kwargs, **settings)
    assert set(ours.fast_path.values()) == {"traced", "fused"}


@pytest.mark.parametrize(
    "settings",
    [
        {"use_rms_prop": False},
        {"normalize_advantage": True, "gae_lambda": 0.8},
        {"policy_kwargs": {"optimizer_class": RMSpropTFLike}, "learning_rate": 0.02},
        {"policy_kwargs": {"share_features_extractor": False, "activation_fn": torch.nn.ELU}},
        {"learning_rate": lambda progress: 1e-3 * progress + 1e-4, "max_grad_norm": 100.0},
    ],
)
def test_a2c_options(settings):
    compare("A2C", steps=50, **settings)


def test_optimiser_state_and_rollout_are_sb3s():
    ours, theirs = compare("PPO", n_envs=3)
    states = [model.policy.optimizer.state_dict() for model in (ours, theirs)]
    assert states[0]["param_groups"] == states[1]["param_groups"]
    torch.testing.assert_close(states[0]["state"], states[1]["state"], atol=1e-6, rtol=1e-4)
    for name in ("observations", "actions", "values", "log_probs", "advantages", "returns"):
        flattened = ours.rollout_buffer.swap_and_flatten(getattr(ours.rollout_buffer, name))
        np.testing.assert_allclose(flattened, getattr(theirs.rollout_buffer, name), atol=1e-5)
    np.testing.assert_allclose(ours.rollout_buffer.rewards, theirs.rollout_buffer.rewards, 0, 1e-5)
