"""A change during a run acts at its next use."""

import copy

import pytest
import torch
from stable_baselines3.common.buffers import RolloutBuffer
from torch import nn

from pg_plugins import A2C, PPO
from tests.sb3.contract.twins import ROLLOUT, Hooks, assert_traced, same_weights, tiny


def setting(**values):
    return lambda model: vars(model).update(values)


def write_log_std(model):
    model.policy.log_std.data.fill_(-1)


def replace_log_std(model):
    model.policy.log_std.data = torch.full((1,), -1.0)


def new_optimizer(model):
    model.policy.optimizer = torch.optim.SGD(model.policy.parameters(), 0.1, momentum=0.9)


def tune_optimizer(model):
    model.policy.optimizer.param_groups[0].update(weight_decay=0.5, betas=(0.5, 0.9))


def forget_momentum(model):
    model.policy.optimizer.state.clear()


def new_head(model):
    model.policy.action_net = nn.Linear(8, 1)
    model.policy.optimizer.add_param_group({"params": model.policy.action_net.parameters()})


def new_activation(model):
    model.policy.mlp_extractor.policy_net[1] = nn.ReLU()


def freeze(model):
    model.policy.mlp_extractor.requires_grad_(False)


def new_policy(model):
    spaces = model.observation_space, model.action_space
    model.policy = model.policy_class(*spaces, model.lr_schedule, net_arch=[4])


def shrink_weights(model):
    vector = nn.utils.parameters_to_vector(model.policy.parameters())
    nn.utils.vector_to_parameters(0.5 * vector.detach(), model.policy.parameters())


def discount_less(model):
    model.gamma = model.rollout_buffer.gamma = model.rollout_buffer.gae_lambda = 0.5


def changing(change, cls=PPO):
    """Makes the change in the middle of the second of three rollouts."""

    def step(hooks):
        if hooks.num_timesteps == ROLLOUT + 10:
            change(hooks.model)

    return same_weights(lambda cls: tiny(cls).learn(3 * ROLLOUT, Hooks(step)), cls)[0]


CHANGES = [
    pytest.param(setting(ent_coef=0.5, vf_coef=0.01, max_grad_norm=5.0), id="coefficients"),
    pytest.param(setting(clip_range=lambda _: 1e-3, lr_schedule=lambda _: 0.01), id="schedules"),
    pytest.param(setting(n_epochs=3, batch_size=12), id="minibatches"),
    pytest.param(setting(clip_range_vf=lambda _: 1e-3, normalize_advantage=False), id="switches"),
    pytest.param(setting(target_kl=1e-6), id="target_kl"),
    *(write_log_std, replace_log_std, new_optimizer, tune_optimizer, forget_momentum, new_head),
    *(new_activation, freeze, new_policy, shrink_weights, discount_less),
]


@pytest.mark.parametrize("change", CHANGES)
def test_ppo(change):
    assert_traced(changing(change))


@pytest.mark.parametrize("change", [CHANGES[0], freeze])
def test_a2c(change):
    assert_traced(changing(change, A2C))


@pytest.mark.parametrize("change", [*CHANGES[:2], discount_less, new_policy])
def test_a_change_before_the_first_rollout(change):
    def script(cls):
        model = tiny(cls)
        change(model)
        model.set_random_seed(1)
        return model.learn(ROLLOUT)

    assert_traced(same_weights(script)[0])


def test_annealing_at_every_step_stays_on_the_fast_path():
    def anneal(hooks):
        hooks.model.ent_coef = 10 / hooks.num_timesteps
        hooks.model.policy.log_std.data.fill_(-hooks.num_timesteps / 100)

    assert_traced(same_weights(lambda cls: tiny(cls).learn(4 * ROLLOUT, Hooks(anneal)))[0])


def test_frozen_layers_stay_still_and_thaw():
    def script(cls):
        model = tiny(cls).learn(ROLLOUT)
        layers = model.policy.mlp_extractor.requires_grad_(False)
        before = copy.deepcopy(layers.state_dict())
        model.learn(ROLLOUT)
        torch.testing.assert_close(layers.state_dict(), before, rtol=0, atol=0)
        layers.requires_grad_(True)
        return model.learn(2 * ROLLOUT)

    assert_traced(same_weights(script)[0])


def test_longer_rollouts_between_runs():
    def script(cls):
        model = tiny(cls).learn(ROLLOUT)
        model.n_steps, spaces = 24, (model.observation_space, model.action_space)
        model.rollout_buffer = RolloutBuffer(24, *spaces, "cpu", gae_lambda=0.5, n_envs=2)
        return model.learn(96)

    assert_traced(same_weights(script)[0])
