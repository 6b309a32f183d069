"""An actor and a critic that see different parts of an observation."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict

from tests.sb3.policies.toys import OBSERVATIONS, ROLLOUT, Game, games, tiny

every_policy = pytest.mark.parametrize(
    "policy", ["MultiInputPolicy", "LinearPolicy", "MultiInputLstmPolicy", "MultiInputGruPolicy"]
)


@every_policy
@pytest.mark.parametrize("normalize", [False, True])
def test_each_network_depends_on_its_own_keys_alone(policy, normalize):
    settings = {"actor_keys": ["seen"], "critic_keys": ["secret"]}
    model = tiny("A2C", games("box", "dict"), policy, normalize_observations=normalize, **settings)
    model.learn(ROLLOUT)

    inputs = [torch.rand(4, size, requires_grad=True) for size in (3, 2)]
    batch = TensorDict({"observation": dict(zip(("seen", "secret"), inputs, strict=True))}, [4])
    outputs = model.actor.get_dist(batch).mean, model.critic(batch)["state_value"]
    for output, expected in zip(outputs, ([True, False], [False, True]), strict=True):
        slopes = torch.autograd.grad(output.sum(), inputs, materialize_grads=True)
        assert [bool(slope.any()) for slope in slopes] == expected
    trained = {p for group in model.policy.optimizer.param_groups for p in group["params"]}
    assert trained == set(model.policy.parameters())


@every_policy
@pytest.mark.parametrize("observations", ["dict", "nested"])
def test_predict_needs_only_the_actors_keys(policy, observations):
    env = games("box", observations)
    model = tiny("A2C", env, policy, actor_keys=["seen"], normalize_observations=True)
    model.learn(ROLLOUT)
    one, _ = Game("box", observations).reset(seed=0)
    for seen in (one, repeated(one, 2), repeated(one, 300)):
        expected = model.predict(seen, deterministic=True)
        for rest in ({}, {"secret": seen["secret"] * np.nan}):
            actual = model.predict({"seen": seen["seen"]} | rest, deterministic=True)
            torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    with pytest.raises(ValueError, match="seen"):
        model.predict({"secret": one["secret"]})


def repeated(value, count):
    if isinstance(value, dict):
        return {key: repeated(part, count) for key, part in value.items()}
    return np.stack([value] * count)


def test_parts_of_a_tuple_are_chosen_by_index():
    env = Game("box", "dict")
    space = spaces.Tuple([env.observation_space[key] for key in ("seen", "secret")])
    env = gym.wrappers.TransformObservation(env, lambda x: (x["seen"], x["secret"]), space)
    model, seen = tiny("A2C", env, actor_keys=[0]).learn(ROLLOUT), np.ones(3, np.float32)
    actions = [model.predict((seen, x), deterministic=True)[0] for x in (None, np.ones(2))]
    np.testing.assert_array_equal(*actions)


def test_an_actor_with_a_camera_and_a_critic_with_the_state():
    env = Game("dict", "dict")
    env.observation_space = spaces.Dict(camera=OBSERVATIONS["image"], state=OBSERVATIONS["box"])
    settings = {"actor_keys": ["camera"], "critic_keys": ["state"], "use_masking": True}
    sizes = {"features_extractor_kwargs": {"cnn_output_dim": 4}}
    model = tiny("A2C", env, "MultiInputGruPolicy", sizes, **settings).learn(1)
    assert (model.policy.lstm_actor.input_size, model.policy.lstm_critic.input_size) == (4, 3)
    action, _ = model.predict({"camera": env.reset()[0]["camera"]}, action_masks=[0, 0, 1])
    assert action["tool"] == 3
