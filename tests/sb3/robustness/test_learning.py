"""Envs and data that break other libraries."""

import math

import numpy as np
import pytest
import torch
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import nn

from pg_plugins.sb3.policies.simple import LinearPolicy
from tests.sb3.contract.extractors import with_layer
from tests.sb3.contract.twins import Hooks
from tests.sb3.robustness.models import (
    ROLLOUT,
    Drift,
    assert_finite,
    assert_identical,
    every_algorithm,
    every_memoryless_algorithm,
    side_by_side,
    tiny,
    weights,
)


@every_algorithm
def test_a_number_that_is_not_finite_is_named_and_training_can_go_on(name):
    env = Drift()
    model = tiny(name, side_by_side(Drift(), env), normalize_rewards=True).learn(ROLLOUT)
    before = weights(model)
    for quantity, place, step, value in [
        ("reward", 1, 3, math.nan),
        ("reward", 1, 16, -math.inf),
        ("observation", 0, 3, np.array([0, math.inf], np.float32)),
        ("final observation", 0, 8, np.array([math.nan, 0], np.float32)),
    ]:

        def spoil(now, result, place=place, step=step, value=value):
            if now == step:
                result[place] = value

        env.edit, env.steps = spoil, 0
        with pytest.raises(ValueError, match=rf"The {quantity} .* env 1 at step {2 * step}\b"):
            model.learn(ROLLOUT)
        assert_identical(weights(model), before)
    env.edit = None
    assert_finite(model.learn(ROLLOUT, reset_num_timesteps=False))
    with pytest.raises(ValueError, match="observation"):
        model.predict(np.array([0, math.nan]))


@every_algorithm
def test_an_update_that_overflows_keeps_the_last_good_weights(name):
    env = Drift()
    model = tiny(name, side_by_side(Drift(), env)).learn(ROLLOUT)
    before = weights(model)
    env.edit = lambda _, result: result.__setitem__(1, 1e30)
    with pytest.raises(ValueError, match=r"overflow|objective"):
        model.learn(ROLLOUT)
    assert_identical(weights(model), before)

    env.edit, model.lr_schedule = None, lambda _: 1e30
    with pytest.raises(ValueError, match=r"overflow.*learning rate"):
        model.learn(ROLLOUT)
    assert_identical(weights(model), before)

    model.lr_schedule = lambda _: 1e-3
    assert_finite(model.learn(ROLLOUT))


@pytest.mark.parametrize("name", ["PPO", "NPG", "TRPO"])
def test_a_last_minibatch_of_one(name):
    with pytest.warns(UserWarning, match="mini-batch of size 1"):
        assert_finite(tiny(name, batch_size=31).learn(ROLLOUT))


@pytest.mark.parametrize("name", ["A2C", "ActorCritic", "REINFORCE"])
def test_a_whole_batch_of_one(name):
    size = {"n_episodes" if name == "REINFORCE" else "n_steps": 1}
    env = Drift(lambda _, result: result.__setitem__(2, True))
    assert_finite(tiny(name, env, **size).learn(3))


@every_algorithm
def test_with_no_reward_and_no_value_there_is_no_step(name):
    model = tiny(name, Drift(lambda _, result: result.__setitem__(1, 0.0)), normalize_rewards=True)
    nn.init.zeros_(model.policy.value_net.weight)
    before = weights(model)
    assert_identical(weights(model.learn(ROLLOUT)), before)


def test_a_failed_line_search_rolls_back():
    model = tiny("TRPO", target_kl=1e3, line_search_max_iter=1, n_critic_updates=0)
    before = weights(model)
    model.learn(ROLLOUT)
    assert model.logger.name_to_value["train/is_line_search_success"] == 0
    assert_identical(weights(model), before)


class TwoSteps(Drift):
    """Episodes of two steps with rewards of 1. States are 1, 1, 2 and then 100, 100, 200.

    It writes every observation into the same array.
    """

    def __init__(self, terminated, truncated):
        super().__init__()
        self.ending, self.level, self.point = (terminated, truncated), 100, np.zeros(2, np.float32)

    def reset(self, *, seed=None, options=None):
        self.level, self.time = 101 - self.level, 0
        self.point[0] = self.level
        return self.point, {}

    def step(self, action):
        self.time += 1
        self.point[0] = self.level * self.time
        return self.point, 1.0, *(self.ending if self.time == 2 else (False, False)), {}


@every_memoryless_algorithm
@pytest.mark.parametrize("ending", [(True, False), (True, True), (False, True)], ids=str)
def test_each_episode_has_its_own_returns(name, ending):
    lam = {} if name in ("REINFORCE", "ActorCritic") else {"gae_lambda": 1.0}
    model = tiny(name, TwoSteps(*ending), LinearPolicy, {"net_arch": []}, gamma=0.5, **lam)
    model.policy.value_net.weight.data = torch.tensor([[1.0, 0.0]])  # V is the state.
    _, callback = model._setup_learn(16)
    model.collect_rollouts(model.env, callback, model.rollout_buffer, model.n_steps)

    bootstraps = not ending[0] and name != "REINFORCE"
    returns = np.array([2, 2, 51.5, 101] if bootstraps else [1.5, 1, 1.5, 1])
    np.testing.assert_allclose(model.rollout_buffer.returns[:4, 0], returns, atol=1e-4)
    advantages = returns - [1, 1, 100, 100]
    np.testing.assert_allclose(model.rollout_buffer.advantages[:4, 0], advantages, atol=1e-4)


class Columns(ActorCriticPolicy):
    def evaluate_actions(self, obs, actions):
        values, log_probs, entropy = super().evaluate_actions(obs, actions)
        return values, log_probs[:, None], entropy


@every_memoryless_algorithm
def test_log_probabilities_in_a_column_do_not_broadcast(name):
    usual, column = (tiny(name, policy=p, trace=False) for p in ("MlpPolicy", Columns))
    torch.testing.assert_close(weights(column.learn(ROLLOUT)), weights(usual.learn(ROLLOUT)))


class Memoryless(nn.LSTM):
    def forward(self, features):
        return super().forward(features[None])[0][0]


@every_algorithm
def test_a_critic_with_dropout_and_an_lstm(name):
    options = with_layer(lambda: nn.Sequential(nn.Dropout(0.2), Memoryless(6, 6)))
    model = tiny(name, policy_kwargs=options | {"share_features_extractor": False})
    before = weights(model)
    assert_finite(model.learn(ROLLOUT))
    key = "vf_features_extractor.net.1.1.weight_ih_l0"
    assert not torch.equal(weights(model)[key], before[key])


@every_memoryless_algorithm
def test_saturated_actions_have_exact_log_probabilities(name):
    model = tiny(name, use_sde=True, policy_kwargs={"squash_output": True})
    nn.init.constant_(model.policy.action_net.bias, 30)

    def check(_):
        buffer = model.rollout_buffer
        assert (buffer.actions == 1).all()
        with torch.no_grad():
            dist = model.policy.get_distribution(torch.from_numpy(buffer.observations[3]))
            before_tanh = (dist.distribution.mean + dist.get_noise(dist._latent_sde)).double()
        exact = dist.distribution.log_prob(before_tanh) + 2 * before_tanh.cosh().log()
        np.testing.assert_allclose(buffer.log_probs[3], exact.sum(1), rtol=1e-4)

    assert_finite(model.learn(ROLLOUT, Hooks(end=check)))


@pytest.mark.parametrize("deterministic", [False, True])
def test_predict_refuses_an_observation_that_overflows_inside_the_policy(deterministic):
    model = tiny("PPO")
    with pytest.raises(ValueError, match="observation or a weight is too large"):
        model.predict(np.full(2, 1e300), deterministic=deterministic)
