"""Batched sequences against a loop over single steps."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import SyncVectorEnv
from stable_baselines3.common.torch_layers import FlattenExtractor
from torch import nn

from pg_plugins.evaluation import evaluate_policy
from pg_plugins.functional.sequences import Sequences
from pg_plugins.sb3.policies.memory import PairedGRU
from pg_plugins.sb3.rollouts.old_policy import for_each_step
from tests.sb3.policies.toys import ROLLOUT, SMALL, Game, assert_same_weights, games, tiny

close = torch.testing.assert_close
both = pytest.mark.parametrize("policy", ["MlpLstmPolicy", "MlpGruPolicy"])


@pytest.mark.parametrize("seed", range(12))
def test_sequences_against_a_loop(seed):
    torch.manual_seed(seed)
    layer = (nn.LSTM, PairedGRU)[seed % 2](2, 3, 2).double()
    count = (1, 7, 60, 250)[seed % 4 if seed < 8 else 3]
    index = (1 + (torch.rand(count) < 0.05)).cumsum(0)  # with gaps
    is_init = torch.rand(count) < torch.linspace(-0.5, 1, count) * torch.rand(())
    inputs = torch.randn(count, 2).double().requires_grad_()
    states = torch.randn(2, 2, count, 3).double()

    outputs, state = [], None
    for row in range(count):
        if row == 0 or is_init[row] or index[row] != index[row - 1] + 1:
            state = tuple(states[:, :, row : row + 1].contiguous())
        output, state = layer(inputs[row][None, None], state)
        outputs.append(output[0, 0])
    order = torch.randperm(count)
    expected = torch.stack(outputs)[order]
    sequences = Sequences(index[order], is_init[order])
    actual = sequences.run(lambda *x: layer(*x)[0], inputs[order], tuple(states[:, :, order]))

    close(actual, expected)
    direction, leaves = torch.randn_like(actual), [inputs, *layer.parameters()]
    close(*(torch.autograd.grad(x, leaves, direction) for x in (actual, expected)))


@pytest.mark.parametrize("lengths", [[2000] + [2] * 1000, list(range(1, 100)), [5] * 400])
def test_padding_is_in_proportion(lengths):
    is_init, sizes = torch.cat([torch.arange(n) == 0 for n in lengths]), []

    def layer(steps, _):
        sizes.append(steps.numel())
        return steps.cumsum(0)

    counted = Sequences(torch.arange(len(is_init)), is_init).run(
        layer, torch.ones(len(is_init), 1), ()
    )
    close(counted[:, 0], torch.cat([1.0 + torch.arange(n) for n in lengths]))
    assert len(sizes) <= 5
    assert sum(sizes) <= 1.5 * sum(lengths) + 128 * len(sizes)


class Normalizing(FlattenExtractor):
    def __init__(self, space):
        super().__init__(space)
        self.flatten = nn.BatchNorm1d(3, momentum=1.0)


@pytest.mark.parametrize("name", ["PPO", "A2C", "REINFORCE"])
def test_batch_statistics_are_those_of_real_steps(name):
    whole = {"batch_size": ROLLOUT} if name == "PPO" else {}
    model = tiny(name, games(), "MlpLstmPolicy", {"features_extractor_class": Normalizing}, **whole)
    rollout = model.learn(1)._rollout
    seen = torch.from_numpy(rollout.rows()["observation"][rollout.counted(np.arange(rollout.size))])
    norm = model.policy.features_extractor.flatten
    close((norm.running_mean, norm.running_var), (seen.mean(0), seen.var(0)))


@pytest.mark.parametrize("name", SMALL)
@both
def test_traced_equals_eager(name, policy):
    traced, eager = (
        tiny(name, games("tuple"), policy, {"n_lstm_layers": 2}, use_masking=True, trace=trace)
        for trace in (True, False)
    )
    for model in (traced, eager):
        model.learn(2 * ROLLOUT)
    assert traced.fast_path["act"] == "traced"
    close(traced.rollout_buffer.actions, eager.rollout_buffer.actions, rtol=0, atol=2e-3)
    assert_same_weights(traced, eager, atol=2e-3 if name in ("NPG", "TRPO") else 2e-5)


@both
def test_predict_carries_and_resets_each_envs_state(policy):
    model = tiny("PPO", games("box"), policy, {"n_lstm_layers": 2})
    net, generator = model.policy, np.random.default_rng(0)
    seen = generator.normal(size=(6, 2, 3)).astype(np.float32)
    starts = np.zeros((6, 2), bool)
    starts[3, 1], state = True, None
    for step in range(6):
        action, state = model.predict(seen[step], state, starts[step], deterministic=True)
    assert model.fast_path["predict"] == "traced"
    for env, begin in enumerate((0, 3)):
        with torch.no_grad():
            outputs, _ = net.lstm_actor(
                torch.tensor(seen[begin:, [env]]), (torch.zeros(2, 1, 6),) * 2
            )
            mean = net.action_net(net.mlp_extractor.forward_actor(outputs[-1, 0]))
        close(state[0][-1, env], outputs[-1, 0].numpy())
        close(action[env, 0], mean[0].numpy()[()])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"state": (np.zeros((1, 2, 6)),) * 2}, "Expected a `state`"),
        ({"episode_start": [True, False]}, "Expected 1 `episode_start`"),
    ],
)
def test_memory_of_another_size(arguments, message):
    with pytest.raises(ValueError, match=message):
        tiny("PPO", games(), "MlpLstmPolicy").predict(np.zeros(3, np.float32), **arguments)


def with_reset_steps(envs):
    return gym.vector.VectorWrapper(SyncVectorEnv(envs))


def test_a_step_spent_on_a_reset_leaves_no_memory_in_evaluation():
    model, returns = tiny("PPO", games("box"), "MlpLstmPolicy"), []
    model.policy.action_net.weight.data *= 100
    for vector in (SyncVectorEnv, with_reset_steps):
        env = vector([partial(Game, "box")])
        env.reset(seed=0)
        returns.append(evaluate_policy(model, env, 5, return_episode_rewards=True))
    assert returns[0] == returns[1]


def test_a_step_spent_on_a_reset_leaves_no_memory_in_training():
    model = tiny("A2C", with_reset_steps([Game] * 2), "MlpLstmPolicy", learning_rate=0.0).learn(1)
    buffer, counted, net = model.rollout_buffer, model._rollout.mask, model.policy
    steps, envs = np.nonzero(~counted[:-1])
    seen, blank = torch.tensor(buffer.observations[steps + 1, envs]), torch.zeros(1, len(envs), 6)
    expected = net.predict_values(seen, (blank, blank), torch.zeros(len(envs))).detach()
    assert len(steps) > 2
    close(buffer.values[steps + 1, envs], expected.flatten().numpy())


@torch.no_grad()
def stepwise(model):
    """The parts of the policy's distribution at each step of the rollout, from blank memory."""
    buffer, state, steps = model.rollout_buffer, (torch.zeros(1, 2, 6),) * 2, []
    for step in zip(buffer.observations, buffer.episode_starts, buffer.action_masks, strict=True):
        seen, starts, masks = map(torch.tensor, step)
        heads, state = model.policy.get_distribution(seen, state, starts, action_masks=masks)
        steps.append(heads.distributions)
    return steps


def true_kl(old, new):
    pairs = [zip(p, q, strict=True) for p, q in zip(old, new, strict=True)]
    kls = [sum(torch.distributions.kl_divergence(*pair) for pair in step) for step in pairs]
    return torch.stack(kls).mean().item()


def kl_of_an_update(name, policy, **settings):
    def build():
        return tiny(name, games("dict"), policy, use_masking=True, **settings)

    model, before = build().learn(ROLLOUT), build()
    before.rollout_buffer = model.rollout_buffer
    return model, true_kl(stepwise(before), stepwise(model))


@both
@pytest.mark.parametrize("distribution", ["gaussian", "beta"])
def test_trpo_keeps_to_its_bound(policy, distribution):
    model, kl = kl_of_an_update("TRPO", policy, target_kl=0.02, distribution=distribution)
    assert 0.002 < kl <= 0.02
    assert model.logger.name_to_value["train/kl_divergence_loss"] == pytest.approx(kl, 1e-3)


@both
def test_the_kl_penalty_adapts_to_the_true_kl(policy):
    settings = {"kl_penalty": 1.0, "learning_rate": 0.02}
    _, kl = kl_of_an_update("PPO", policy, **settings)
    for ratio, weight in [(1.51, 2), (1.49, 1), (1 / 1.49, 1), (1 / 1.51, 0.5)]:
        model, _ = kl_of_an_update("PPO", policy, kl_penalty_target=kl / ratio, **settings)
        assert model.kl_penalty == weight


def test_the_kl_penalty_sees_whole_sequences_in_a_long_rollout():
    """With no change of weights, the policy is no distance from itself."""
    settings = {"n_steps": 520, "batch_size": 1040, "n_epochs": 1, "learning_rate": 0.0}
    model = tiny("PPO", games(), "MlpLstmPolicy", kl_penalty=1.0, **settings)
    model.policy.action_net.weight.data *= 1000
    model.learn(1)
    kl = for_each_step(model.loss_module.kl, model._rollout, model.policy, trace=True)
    assert np.abs(kl).max() < 1e-5


@both
def test_discrete_observations(policy):
    model = tiny("A2C", games("binary", "discrete"), policy).learn(ROLLOUT)
    action, state = model.predict(np.int64(4))
    assert (action.shape, state[0].shape) == ((3,), (1, 1, 6))
