"""An episode that a time limit cuts is bootstrapped once, whatever the estimator."""

import gymnasium as gym
import numpy as np
import pytest
import torch

from pg_plugins import PPO, REINFORCE
from pg_plugins.estimators import GAE

GAMMA, VALUE = 0.5, 4.0


class OneStepEpisodes(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), 1.0, False, True, {}


def trained(algorithm=PPO, **settings):
    """Every state is worth VALUE, throughout."""
    model = algorithm("MlpPolicy", OneStepEpisodes(), 0.0, gamma=GAMMA, **settings)
    torch.nn.init.constant_(model.policy.value_net.bias, VALUE)
    return model.learn(1).rollout_buffer


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("estimator", [None, type("Own", (GAE,), {})])
def test_the_target_has_the_cut_states_value_once(estimator, recompute):
    buffer = trained(n_steps=64, advantage_class=estimator, recompute_advantages=recompute)
    np.testing.assert_allclose([buffer.returns, buffer.rewards], 1 + GAMMA * VALUE)


def test_the_estimators_own_gamma_discounts_it():
    buffer = trained(n_steps=64, advantage_kwargs={"gamma": 0.25})
    np.testing.assert_allclose(buffer.returns, 1 + 0.25 * VALUE)


def test_it_is_added_after_the_reward_is_normalised():
    buffer = trained(n_steps=64, normalize_rewards=True)
    # The reward has no spread, so it is clipped to 10.
    np.testing.assert_allclose(buffer.returns, 10 + GAMMA * VALUE)


def test_monte_carlo_returns_never_have_it():
    np.testing.assert_allclose(trained(REINFORCE).returns, 1)


def test_a_users_estimator_sees_the_envs_rewards_and_flags():
    seen = []

    class Looking(GAE):
        def forward(self, tensordict):
            keys = "reward", "done", "terminated", "state_value"
            seen.append([tensordict["next", key].unique().item() for key in keys])
            return super().forward(tensordict)

    trained(n_steps=64, advantage_class=Looking)
    assert seen == [[1.0, True, False, VALUE]]
