"""Built-in normalisation: its statistics, and that they travel with the model."""

import io

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation

from pg_plugins import PPO
from tests.sb3.checkpoints.models import STOCK, reloaded
from tests.sb3.contract.export import through_onnx
from tests.sb3.contract.twins import Hooks
from tests.sb3.robustness.models import (
    ROLLOUT,
    Drift,
    assert_identical,
    every_algorithm,
    every_memoryless_algorithm,
    side_by_side,
    tiny,
)


def far_away(observation):
    return np.float32([1000, 0.01]) * observation + np.float32([5000, -3])


def distant_envs():
    return side_by_side(*(TransformObservation(Drift(), far_away, None) for _ in range(2)))


RAW = far_away(np.float32([[0, 1], [2, -1], [-1, 500]]))  # The last one is clipped.


def features(model, observations):
    return model.policy.extract_features(model.policy.obs_to_tensor(observations)[0]).numpy()


def standardised(observations, seen):
    seen = np.array(seen, np.float64)
    return ((observations - seen.mean(0)) / np.sqrt(seen.var(0) + 1e-8)).clip(-10, 10)


@every_memoryless_algorithm
def test_observations_are_standardised_by_all_that_were_acted_on(name):
    model, seen = tiny(name, distant_envs(), normalize_observations=True), []
    model.learn(2 * ROLLOUT, Hooks(lambda hooks: seen.extend(hooks.locals["obs_tensor"].tolist())))
    expected = standardised(RAW, seen)
    np.testing.assert_allclose(features(model, RAW), expected, atol=1e-4)

    loaded, policy = reloaded(model), model.policy
    with torch.no_grad():
        hidden = policy.mlp_extractor.forward_actor(torch.tensor(expected, dtype=torch.float32))
        actions = policy.action_net(hidden).numpy().clip(-1, 1)
    for each in (model, loaded):
        np.testing.assert_allclose(each.predict(RAW, deterministic=True)[0], actions, atol=1e-5)
    assert_identical(features(loaded, RAW), features(model, RAW))


def test_only_the_boxes_of_a_dict_are_standardised():
    space = spaces.Dict(a=spaces.Discrete(2), b=Drift().observation_space)
    env = TransformObservation(Drift(), lambda x: {"a": int(x[0] > 0), "b": far_away(x)}, space)
    model, seen = tiny("PPO", env, "MultiInputPolicy", normalize_observations=True), []
    model.learn(ROLLOUT, Hooks(lambda hooks: seen.extend(hooks.locals["obs_tensor"]["b"].tolist())))
    expected = np.hstack([np.eye(2)[[1, 0, 1]], standardised(RAW, seen)])
    actual = features(model, {"a": np.array([1, 0, 1]), "b": RAW})
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_an_export_and_a_saved_policy_take_raw_observations(tmp_path):
    model = tiny("PPO", distant_envs(), normalize_observations=True).learn(ROLLOUT)
    expected = model.predict(RAW, deterministic=True)[0]
    np.testing.assert_allclose(through_onnx(model.policy, RAW), expected, atol=1e-6)
    model.policy.save(tmp_path / "policy")
    policy = type(model.policy).load(tmp_path / "policy", device="cpu")
    np.testing.assert_allclose(policy.predict(RAW, deterministic=True)[0], expected, atol=1e-6)


def test_a_subclass_with_its_own_train_still_gathers_statistics():
    subclass = type("Subclass", (PPO,), {"train": STOCK[PPO].train})
    model = subclass("MlpPolicy", distant_envs(), n_steps=32, normalize_observations=True, seed=0)
    assert np.abs(features(model.learn(4 * ROLLOUT), RAW[:2])).max() < 5


@every_algorithm
def test_rewards_are_divided_by_the_spread_of_the_return(name):
    def end_early(step, result):
        result[2] = step % 6 == 0

    env = side_by_side(Drift(end_early), Drift(end_early))
    model = tiny(name, env, normalize_rewards=True, gamma=0.9)
    rewards, returns, running, checked = [], [], np.zeros(2), []

    def step(hooks):
        rewards.append(hooks.locals["rewards"].copy())
        running[:] = 0.9 * running + rewards[-1]
        returns.append(running.copy())
        running[hooks.locals["dones"]] = 0

    def end(_):
        expected = np.array(rewards) / np.std(returns)
        np.testing.assert_allclose(model.rollout_buffer.rewards, expected, rtol=1e-4)
        checked.append(rewards.clear())

    model.learn(2 * ROLLOUT, Hooks(step, end=end))
    assert len(checked) >= 2


@pytest.mark.parametrize("name", ["PPO", "A2C", "TRPO"])
@pytest.mark.parametrize(
    "settings",
    [
        {"normalize_observations": True},
        {"variance": "state"},
        {"critic_learning_rate": 0.01},
        {"normalize_rewards": True, "variance": "fixed", "discount_gradient": True},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_stock_sb3_predicts_the_same_or_refuses(name, settings):
    model, file = tiny(name, trace=False, **settings).learn(ROLLOUT), io.BytesIO()
    model.save(file)
    if "normalize_rewards" in settings:
        stock = STOCK[type(model)].load(file)
        assert_identical(*(each.predict(RAW, deterministic=True)[0] for each in (stock, model)))
    else:
        with pytest.raises(ValueError, match=f"needs pg_plugins for {next(iter(settings))}"):
            STOCK[type(model)].load(file)
