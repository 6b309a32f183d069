"""Users' buffers, callbacks, envs and threads see and change what they do on SB3."""

import functools
import itertools
import sys
import threading

import numpy as np
import psutil
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.distributions import CategoricalDistribution
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from torch import nn

from pg_plugins.tracing import Traced
from tests.fast_path.toys import (
    STEPS,
    TORQUES,
    Toy,
    assert_follows_sb3,
    build,
    some_observations,
    weights,
)
from tests.sb3.contract.twins import Hooks


def test_stored_actions_edited_under_a_squashed_policy():
    """A callback relabels the buffer's actions under a squashed policy: the update uses them."""

    def relabel(callback):
        callback.model.rollout_buffer.actions *= 0.5

    def run(callback):
        agent = build(Toy(action_space=TORQUES), network={"squash_output": True}, use_sde=True)
        return weights(agent.learn(STEPS, callback))

    assert np.abs(run(Hooks(end=relabel)) - run(Hooks())).max() > 1e-3


def test_gradient_kept_after_learn():
    """The user keeps a parameter's `.grad` and trains on: the kept tensor stays as it was."""
    agent = build().learn(STEPS)
    kept = agent.policy.action_net.weight.grad
    before = kept.clone()
    agent.learn(STEPS)
    assert torch.equal(kept, before)


def test_distribution_kept_by_a_callback():
    """A callback keeps each step's distribution: later it still gives that step's log-prob."""
    steps = []

    def keep(callback):
        action, log_prob = torch.tensor(callback.locals["actions"]), callback.locals["log_probs"]
        steps.append((callback.model.policy.action_dist.distribution, action, log_prob.item()))

    build().learn(STEPS, Hooks(step=keep))
    later = [distribution.log_prob(action).item() for distribution, action, _ in steps]
    np.testing.assert_allclose(later, [log_prob for *_, log_prob in steps], atol=1e-5)


def normalised_integers():
    return VecNormalize(DummyVecEnv([lambda: Toy(spaces.Box(0, 20, (4,), np.int64))]))


def action_edited_in_place():
    class Shifting(Toy):
        def step(self, action):
            action[0] = min(action[0], 1)
            return super().step(action)

    return Shifting(action_space=spaces.MultiDiscrete([4, 4]))


@pytest.mark.parametrize("make_env", [normalised_integers, action_edited_in_place])
def test_storage_that_differs_from_what_the_policy_saw(make_env):
    """The buffer's rows differ from what the policy saw: values and log-probs are from acting."""

    def run(kind):
        agent = build(make_env(), algorithm=kind, network={"ortho_init": False}).learn(STEPS)
        return [agent.rollout_buffer.values.ravel(), agent.rollout_buffer.log_probs.ravel()]

    assert_follows_sb3(run)


def test_buffer_with_its_own_to_torch():
    """A buffer overrides `to_torch` to clip what it hands out: the update gets clipped data."""

    class Clipping(RolloutBuffer):
        def to_torch(self, array, copy=True):
            return super().to_torch(array, copy).clamp(-3, 3)

    def run(kind):
        return weights(build(algorithm=kind, rollout_buffer_class=Clipping).learn(STEPS))

    assert_follows_sb3(run)


def test_done_and_idx_in_locals():
    """A callback reads `done` and `idx` from `locals`: from the second step, they are there."""
    seen = []
    watch = Hooks(step=lambda c: seen.append((c.locals.get("idx"), c.locals.get("done"))))
    build().learn(STEPS, watch)
    assert seen[1:] == [(0, step % 16 == 0) for step in range(1, STEPS)]


def test_predict_on_many_batch_sizes():
    """`predict` gets images in 40 batch sizes: memory stays near what the largest one needs."""

    class Small(BaseFeaturesExtractor):
        def __init__(self, observation_space):
            super().__init__(observation_space, 16)
            self.layers = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU())

        def forward(self, x):
            return self.layers(x).mean((2, 3))

    space = spaces.Box(0, 255, (3, 32, 32), np.uint8)
    agent, images = build(Toy(space), Small), np.stack(some_observations(space, 200))
    agent.predict(images, deterministic=True)
    before = psutil.Process().memory_info().rss
    for size in range(160, 200):
        agent.predict(images[:size], deterministic=True)
    assert psutil.Process().memory_info().rss - before < 300 * 2**20


@pytest.mark.parametrize("trace", [True, False])
def test_predict_from_another_thread(trace):
    """Another thread calls `predict` while `learn` runs: `learn` finishes."""
    agent, threads = build(trace=trace), []
    observation = some_observations()[0]
    agent.predict(observation, deterministic=True)

    moments = CategoricalDistribution.log_prob.__code__, Traced.unchecked.__code__

    def switch_threads(frame, event, _):
        # Makes the race repeatable: the other thread runs just as a log-probability is wanted, or
        # as a replay is about to start.
        is_due = event == "call" and frame.f_code in moments
        if is_due and not any(thread.is_alive() for thread in threads):
            arguments = observation, None, None, True
            threads.append(threading.Thread(target=agent.predict, args=arguments))
            threads[-1].start()
            threads[-1].join(0.01)  # It may be waiting for a lock that this thread holds.

    sys.setprofile(switch_threads)
    try:
        agent.learn(2 * STEPS)
    finally:
        sys.setprofile(None)
        for thread in threads:
            thread.join()
    assert agent.num_timesteps == 2 * STEPS
    assert threads
    np.testing.assert_array_equal(weights(agent), weights(build(trace=trace).learn(2 * STEPS)))


@pytest.mark.parametrize("at", [1, 9, STEPS, STEPS + 9])
@pytest.mark.parametrize(
    "change",
    [
        lambda policy: policy.value_net.bias.data.add_(1),
        lambda policy: policy.load_from_vector(policy.parameters_to_vector() / 2),
        lambda policy: policy.mlp_extractor.policy_net.__setitem__(1, nn.ReLU()),
    ],
    ids=["in place", "new memory", "a layer"],
)
def test_an_env_that_changes_the_policy_in_mid_rollout(change, at):
    def run(kind):
        class Meddling(Toy):
            def step(self, action):
                if len(self.taken) + 1 == at:
                    change(agent.policy)
                return super().step(action)

        agent = build(Meddling(), algorithm=kind)
        buffer = agent.learn(2 * STEPS).rollout_buffer
        return np.concatenate([buffer.values.ravel(), buffer.log_probs.ravel(), weights(agent)])

    assert_follows_sb3(run)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (nn.utils, "clip_grad_norm_"),
        (torch.optim.Adam, "step"),
        (torch.optim.Adam, "zero_grad"),
        (RolloutBuffer, "add"),
        (RolloutBuffer, "_get_samples"),
        (RolloutBuffer, "compute_returns_and_advantage"),
        (CategoricalDistribution, "log_prob"),
        (torch.distributions.Categorical, "entropy"),
        (ActorCriticPolicy, "predict_values"),
    ],
)
def test_a_patched_library_function_runs_as_often_as_on_sb3(owner, name, monkeypatch):
    original, calls = getattr(owner, name), []

    @functools.wraps(original)
    def counted(*args, **kwargs):
        calls.append(None)
        return original(*args, **kwargs)

    def run(kind):
        agent = build(algorithm=kind).learn(STEPS)
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, counted)
            calls.clear()
            return [*weights(agent.learn(2 * STEPS)), len(calls)]

    assert_follows_sb3(run)
    assert calls


def test_a_kept_distribution_is_one_of_torchs_own():
    kept = []
    build().learn(STEPS, Hooks(lambda c: kept.append(c.model.policy.action_dist.distribution)))
    assert isinstance(kept[0], torch.distributions.Categorical)
    assert torch.distributions.kl_divergence(kept[0], kept[1]) > 0


def test_an_optimiser_of_the_heads_alone_clips_as_on_sb3():
    def run(kind):
        policy = (agent := build(algorithm=kind)).policy
        heads = [*policy.action_net.parameters(), *policy.value_net.parameters()]
        policy.optimizer = torch.optim.Adam(heads)
        return weights(agent.learn(2 * STEPS))

    assert_follows_sb3(run)


def test_a_parameter_outside_the_policy_is_not_clipped():
    def run(kind):
        agent = build(algorithm=kind, network={"optimizer_class": torch.optim.SGD})
        gain = nn.Parameter(torch.ones(()))
        agent.policy.value_net.register_forward_hook(lambda _, x, value: value * gain)
        agent.policy.optimizer.add_param_group({"params": [gain]})
        return [*weights(agent.learn(STEPS)), gain.item()]

    assert_follows_sb3(run)


def test_the_gradient_after_an_early_stop_is_the_last_one_applied():
    def run(kind):
        agent = build(algorithm=kind, target_kl=1e-7).learn(STEPS)
        assert agent._n_updates == 1
        return agent.policy.action_net.weight.grad

    assert_follows_sb3(run)


def test_a_users_error_in_an_update_leaves_the_steps_before_it():
    def run(kind):
        def fail(*_):
            if next(calls) == STEPS + 2:
                raise ValueError("the user's own")

        agent, calls = build(algorithm=kind), itertools.count()
        agent.policy.action_net.register_forward_hook(fail)
        with pytest.raises(ValueError, match="the user's own"):
            agent.learn(STEPS)
        return weights(agent)

    assert_follows_sb3(run)
