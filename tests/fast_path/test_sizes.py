"""Large batches for `predict`, and the device that a model's size leads to."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector.utils import batch_space

from pg_plugins import PPO
from pg_plugins.compiler import builder
from pg_plugins.sb3 import predictor
from pg_plugins.sb3.devices import is_quicker_on_cpu
from tests.tasks import build


@pytest.mark.parametrize("deterministic", [True, False])
@pytest.mark.parametrize("observations", ["box", "dict", "image"])
def test_a_batch_too_large_for_one_trace_gives_the_policys_actions(
    observations, deterministic, monkeypatch
):
    model = build(PPO, observations, "box")
    space = batch_space(model.observation_space, 301)
    space.seed(0)
    batch = space.sample()
    limit = 40_000 if observations == "image" else 1000
    monkeypatch.setattr(predictor, "_MAX_TRACED_BYTES", limit)
    results = []
    for owner in (model, model.policy):
        torch.manual_seed(0)
        results.append(owner.predict(batch, deterministic=deterministic)[0])
    np.testing.assert_allclose(*results, atol=1e-6)
    assert ("predict" in model.fast_path) == deterministic


def test_auto_keeps_a_small_network_on_the_cpu_beside_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    model = PPO("MlpPolicy", gym.make("CartPole-v1"))
    assert model.device.type == model.rollout_buffer.device.type == "cpu"


@pytest.mark.parametrize(
    ("observations", "settings", "on_cpu"),
    [
        ("box", {}, True),
        ("dict", {"policy_kwargs": {"net_arch": {"pi": [256, 256], "vf": [256]}}}, True),
        ("box", {"policy_kwargs": {"net_arch": [256, 256]}, "batch_size": 512}, False),
        ("image", {}, False),
    ],
)
def test_wide_networks_on_large_batches_and_images_are_not_small(observations, settings, on_cpu):
    assert is_quicker_on_cpu(build(PPO, observations, **settings)) == on_cpu


@pytest.mark.parametrize("deterministic", [True, False])
def test_no_trace_keeps_memory_for_a_long_batch_of_small_observations(deterministic, monkeypatch):
    model = PPO("MlpPolicy", "CartPole-v1")
    monkeypatch.setattr(builder, "MAX_BYTES", 4 * 2**20)
    model.predict(np.zeros(4, np.float32))
    model.predict(np.zeros((20_000, 4), np.float32), deterministic=deterministic)
    assert model.fast_path["predict"] == "traced"


def test_a_split_batch_leaves_the_distribution_of_all_its_rows(monkeypatch):
    model = PPO("MlpPolicy", "CartPole-v1")
    monkeypatch.setattr(predictor, "_MAX_TRACED_BYTES", 1000)
    model.predict(np.zeros((301, 4), np.float32), deterministic=True)
    assert model.policy.action_dist.distribution.probs.shape == (301, 2)


def test_a_batch_is_not_split_once_a_hook_mixes_its_rows(monkeypatch):
    model = PPO("MlpPolicy", "Pendulum-v1", seed=0)
    monkeypatch.setattr(predictor, "_MAX_TRACED_BYTES", 1000)
    batch = np.linspace(-1, 1, 903, dtype=np.float32).reshape(301, 3)
    model.predict(batch[0])
    model.policy.action_net.register_forward_hook(lambda module, inputs, x: x - x.mean(0))
    results = [each.predict(batch, deterministic=True)[0] for each in (model, model.policy)]
    np.testing.assert_allclose(*results, atol=1e-6)
