"""An update reads its statistics late on an accelerator, and still stops and rolls back rightly."""

import copy

import pytest
import torch

from pg_plugins.functional.errors import NotFinite
from tests.devices.models import assert_close, small, weights
from tests.devices.processes import on_each_device
from tests.sb3.policies.toys import games


@on_each_device
def test_an_overflow_keeps_the_weights_and_the_optimizers_state(device):
    model = small("PPO", games(), device).learn(8)
    before = weights(model), copy.deepcopy(model.policy.optimizer.state_dict()["state"])
    model.rollout_buffer.returns[0, 0] = 1e30
    with pytest.raises(NotFinite, match="The update overflowed: value_error is inf"):
        model.train()
    after = weights(model), model.policy.optimizer.state_dict()["state"]
    torch.testing.assert_close(after, before, rtol=0, atol=0)


@on_each_device
def test_the_kl_limit_stops_an_update_where_it_does_in_plain_torch(device):
    settings = {"learning_rate": 0.02, "target_kl": 0.003, "n_epochs": 9, "batch_size": 8}
    model, plain = (small("PPO", games(), device, trace=x, **settings) for x in (True, False))
    assert_close(model.learn(8), plain.learn(8))
    assert 2 < model._n_updates == plain._n_updates < 9
