"""`target_kl` as a schedule."""

import pytest
import torch
from stable_baselines3.common.utils import LinearSchedule

from pg_plugins import NPG, TRPO
from pg_plugins.runs.models import constructor_arguments
from pg_plugins.runs.settings import Settings
from tests.tasks import assert_same_weights, build

SHORT = {"n_steps": 32, "batch_size": 32}
both = pytest.mark.parametrize("algorithm", [NPG, TRPO])


@both
def test_each_update_takes_the_size_that_is_due(algorithm):
    annealed = build(algorithm, target_kl=LinearSchedule(0.04, 0.01, 1), **SHORT).learn(96)
    by_hand = build(algorithm, **SHORT)
    for by_hand.target_kl in (0.03, 0.02, 0.01):
        by_hand.learn(32, reset_num_timesteps=False)
    assert_same_weights(annealed, by_hand)
    assert annealed.logger.name_to_value["train/target_kl"] == pytest.approx(0.01)


@both
def test_a_size_of_zero_leaves_the_actor_alone(algorithm):
    model = build(algorithm, target_kl=LinearSchedule(0.04, 0, 1), **SHORT)
    before = model.policy.action_net.weight.clone()
    assert torch.equal(model.learn(32).policy.action_net.weight, before)


@pytest.mark.parametrize("size", [-0.1, float("nan"), float("inf")])
def test_a_bad_size_is_refused_when_it_is_due(size):
    with pytest.raises(ValueError, match="target_kl"):
        build(TRPO, target_kl=lambda _: size, **SHORT).learn(32)


def test_it_is_saved_as_data(tmp_path):
    build(TRPO, target_kl=lambda left: 0.02 * left, **SHORT).save(tmp_path / "model")
    assert TRPO.load(tmp_path / "model").target_kl(0.25) == pytest.approx(0.005)


def test_settings_give_it_as_a_line():
    settings = Settings.from_data({"algo": "trpo", "env": "CartPole-v1", "target_kl": "lin_0.02"})
    assert constructor_arguments(settings)["target_kl"](0.5) == pytest.approx(0.01)
