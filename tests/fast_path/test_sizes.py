"""Large batches for `predict`, and the device that a model's size leads to."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector.utils import batch_space

from pg_plugins import PPO
from pg_plugins.sb3 import predicting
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
    monkeypatch.setattr(predicting, "_MAX_TRACED_BYTES", limit)
    results = []
    for predictor in (model, model.policy):
        torch.manual_seed(0)
        results.append(predictor.predict(batch, deterministic=deterministic)[0])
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
