"""The arguments are Stable-Baselines3's, and so is what each of them does."""

from inspect import signature

import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib
import torch
from gymnasium import spaces
from stable_baselines3.common import envs
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

import pg_plugins
from pg_plugins import A2C, PPO, TRPO, MaskablePPO, RecurrentPPO
from tests.sb3.contract.twins import ROLLOUT, STOCK, Hooks, assert_traced, same_weights, tiny


def positional(function):
    arguments = signature(function).parameters.values()
    return [(a.name, a.default) for a in arguments if a.kind is a.POSITIONAL_OR_KEYWORD]


CONTRIB = {cls: getattr(sb3_contrib, cls.__name__) for cls in (TRPO, MaskablePPO, RecurrentPPO)}


@pytest.mark.parametrize(("ours", "theirs"), (STOCK | CONTRIB).items())
def test_names_order_and_defaults(ours, theirs):
    for method in ("__init__", "save", "load", "predict", "set_parameters", "set_env", "learn"):
        mine, stock = (positional(getattr(cls, method)) for cls in (ours, theirs))
        # The default name of a run is tested through the folder that it gives.
        mine, stock = ([(n, n == "tb_log_name" or d) for n, d in x] for x in (mine, stock))
        assert mine == stock


@pytest.mark.parametrize("name", pg_plugins.ALGORITHMS.values())
def test_every_algorithm_is_on_policy(name):
    assert issubclass(getattr(pg_plugins, name), OnPolicyAlgorithm)


@pytest.mark.parametrize("cls", STOCK)
def test_an_env_id_with_default_networks(cls):
    def script(cls):
        short = {"n_steps": 64, "n_epochs": 2} if cls.__name__ == "PPO" else {}
        return cls("MlpPolicy", "CartPole-v1", seed=1, device="cpu", **short).learn(64)

    ours, theirs = same_weights(script, cls)
    assert_traced(ours)
    assert ours.policy.optimizer.defaults == theirs.policy.optimizer.defaults


class Noise(gym.Env):
    """Random observations, and a reward that depends on the action."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(1000)))
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action.astype(self.action_space.dtype))
        ends = self.np_random.random(2) < 0.1
        return self.observation_space.sample(), float(np.sum(action)), *ends.tolist(), {}


@pytest.mark.parametrize(
    ("policy", "observations", "actions"),
    [
        ("MlpPolicy", spaces.Discrete(4), spaces.MultiDiscrete([2, 3])),
        ("MlpPolicy", spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(3)),
        ("MlpPolicy", spaces.Box(-1, 1, (2, 2), np.float64), spaces.Box(-1, 1, (2, 3))),
        ("CnnPolicy", spaces.Box(0, 255, (36, 36, 1), np.uint8), spaces.Discrete(3)),
        (
            "MultiInputPolicy",
            spaces.Dict(a=spaces.Box(-1, 1, (2,)), b=spaces.Discrete(3), c=spaces.MultiBinary(2)),
            spaces.Discrete(2),
        ),
    ],
    ids=["multi-discrete", "multi-binary", "matrix", "image", "dict"],
)
def test_policies_and_spaces(policy, observations, actions):
    def script(cls):
        small = {"features_extractor_kwargs": {"features_dim": 4}} if policy == "CnnPolicy" else {}
        env = Noise(observations, actions)
        return tiny(cls, env, policy, small, ent_coef=0.1, learning_rate=3e-4).learn(32)

    ours, theirs = same_weights(script)
    assert_traced(ours, but=["act", "gradient"] if policy == "CnnPolicy" else [])
    observation = observations.sample()
    mine, stock = (model.predict(observation, deterministic=True)[0] for model in (ours, theirs))
    np.testing.assert_allclose(mine, stock, atol=1e-5, strict=True)


def test_a_dict_of_an_image_and_a_vector():
    def script(cls):
        small = {"features_extractor_kwargs": {"cnn_output_dim": 4}}
        env = envs.SimpleMultiObsEnv(random_start=False)
        return tiny(cls, env, "MultiInputPolicy", small, learning_rate=1e-4).learn(16)

    np.random.seed(0)
    first = np.random.get_state()
    same_weights(lambda cls: np.random.set_state(first) or script(cls))


@pytest.mark.parametrize(
    ("cls", "settings"),
    [
        (PPO, {"clip_range": 0.01, "clip_range_vf": 0.01, "ent_coef": -0.1, "vf_coef": 0.1}),
        (PPO, {"normalize_advantage": False, "gamma": 0.5, "gae_lambda": 0.3, "max_grad_norm": 9}),
        (PPO, {"learning_rate": lambda p: 0.01 * p, "clip_range": lambda p: 0.02 * p}),
        (A2C, {"normalize_advantage": True, "gae_lambda": 0.5, "ent_coef": 0.1}),
        (A2C, {"use_rms_prop": False}),
    ],
)
def test_settings(cls, settings):
    ours, _ = same_weights(lambda cls: tiny(cls, **settings).learn(3 * ROLLOUT), cls)
    assert_traced(ours)


def test_a_minibatch_of_one_is_not_normalised():
    def script(cls):
        with pytest.warns(UserWarning, match="truncated mini-batch of size 1"):
            return tiny(cls, batch_size=31).learn(2 * ROLLOUT)

    assert_traced(same_weights(script)[0])


def test_the_kl_stop_comes_before_the_step():
    ours, theirs = same_weights(lambda c: tiny(c, n_epochs=9, target_kl=1e-4).learn(2 * ROLLOUT))
    assert ours._n_updates == theirs._n_updates < 18


def test_unclipped_actions_are_stored():
    stored = []
    model = tiny(PPO, policy_kwargs={"log_std_init": 2})
    model.learn(ROLLOUT, Hooks(end=lambda hooks: stored.append(model.rollout_buffer.actions)))
    assert np.abs(stored[0]).max() > model.action_space.high[0]


def test_sampled_predictions_follow_the_global_seed():
    observations = np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32)
    actions = []
    for cls in (PPO, STOCK[PPO]):
        model = tiny(cls)
        torch.manual_seed(3)
        actions.append([model.predict(observations)[0] for _ in range(3)])
    np.testing.assert_allclose(*actions, atol=1e-6, strict=True)
