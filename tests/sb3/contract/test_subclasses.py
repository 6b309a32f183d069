"""Subclasses that replace half of the algorithm, custom buffers and hand-written loops."""

import pytest
import torch
from gymnasium.spaces import Box
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from pg_plugins import PPO
from pg_plugins.sb3.base import Algorithm
from tests.sb3.contract.twins import ROLLOUT, STOCK, Hooks, assert_traced, same_weights, tiny


@pytest.mark.parametrize("cls", STOCK)
def test_their_train_on_our_rollouts(cls):
    def script(base):
        subclass = type("Subclass", (base,), {"train": STOCK[cls].train})
        return tiny(subclass).learn(3 * ROLLOUT)

    assert same_weights(script, cls)[0].fast_path == {"act": "traced", "advantage": "traced"}


@pytest.mark.parametrize("cls", STOCK)
def test_our_train_on_their_rollouts(cls):
    def script(base):
        methods = {"collect_rollouts": OnPolicyAlgorithm.collect_rollouts}
        return tiny(type("Subclass", (base,), methods)).learn(3 * ROLLOUT)

    assert same_weights(script, cls)[0].fast_path == {"gradient": "traced", "optimizer": "fused"}


def test_a_subclass_with_a_setting_and_an_auxiliary_phase(tmp_path):
    def script(base):
        class Auxiliary(base):
            def __init__(self, *args, weight=0.0, **kwargs):
                super().__init__(*args, **kwargs)
                self.weight = weight

            def train(self):
                super().train()
                for batch in self.rollout_buffer.get(16):
                    self.policy.optimizer.zero_grad()
                    errors = self.policy.predict_values(batch.observations)[:, 0] - batch.returns
                    (self.weight * errors.abs().mean()).backward()
                    self.policy.optimizer.step()
                super().train()

        model = tiny(Auxiliary, weight=0.3).learn(2 * ROLLOUT)
        model.save(tmp_path / "model")
        assert Auxiliary.load(tmp_path / "model").weight == 0.3
        return model

    assert_traced(same_weights(script)[0])


@pytest.mark.parametrize("cls", STOCK)
def test_a_loop_written_by_hand(cls):
    def script(cls):
        model = tiny(cls)
        _, callback = model._setup_learn(3 * ROLLOUT, None)
        for _ in range(3):
            assert model.collect_rollouts(model.env, callback, model.rollout_buffer, model.n_steps)
            model.train()
        return model

    assert_traced(same_weights(script, cls)[0])


def test_a_buffer_filled_by_hand():
    def script(cls):
        model = tiny(cls).learn(ROLLOUT)
        buffer, generator = model.rollout_buffer, torch.Generator().manual_seed(0)
        buffer.reset()
        while not buffer.full:
            observations = torch.randn(2, 3, generator=generator)
            with torch.no_grad():
                actions, values, log_probs = model.policy(observations, deterministic=True)
            rewards = observations[:, 0].numpy()
            step = observations.numpy(), actions.numpy() + 1, rewards, rewards > 1
            buffer.add(*step, values, log_probs)
        buffer.compute_returns_and_advantage(values, rewards > 1)
        model.train()
        return model

    assert_traced(same_weights(script)[0])


class Shaping(RolloutBuffer):
    def add(self, obs, action, reward, *rest):
        super().add(obs, action, reward + 10 * action[:, 0], *rest)


class Centring(RolloutBuffer):
    def compute_returns_and_advantage(self, last_values, dones):
        self.rewards -= self.rewards.mean()
        super().compute_returns_and_advantage(last_values, dones)


class Flipping(RolloutBuffer):
    def _get_samples(self, *args):
        samples = super()._get_samples(*args)
        return samples._replace(advantages=-samples.advantages)


@pytest.mark.parametrize("buffer", [Shaping, Centring, Flipping])
def test_custom_buffers(buffer):
    ours, _ = same_weights(lambda cls: tiny(cls, rollout_buffer_class=buffer).learn(2 * ROLLOUT))
    assert ours.fast_path["act"] == ours.fast_path["gradient"] == "traced"


class ShortSighted(RolloutBuffer):
    def __init__(self, *args, gamma, **kwargs):
        super().__init__(*args, gamma=0.5, **kwargs)


def test_a_buffers_own_gamma_counts():
    same_weights(lambda cls: tiny(cls, rollout_buffer_class=ShortSighted).learn(2 * ROLLOUT))


def test_a_later_base_class_sets_up_too():
    class Later(OnPolicyAlgorithm):
        def _setup_model(self):
            super()._setup_model()
            self.was_set_up = True

    assert tiny(type("Both", (PPO, Later), {})).was_set_up


def test_arguments_pass_through_a_wrapped_constructor(monkeypatch):
    construct = Algorithm.__init__
    monkeypatch.setattr(Algorithm, "__init__", lambda *args, **kwargs: construct(*args, **kwargs))
    assert tiny(PPO, gamma=0.5).gamma == 0.5


def test_actions_are_clipped_to_the_models_space():
    def script(cls):
        model = tiny(cls)
        model.action_space = Box(-0.1, 0.1, (1,))
        return model.learn(2 * ROLLOUT)

    same_weights(script)


def test_an_add_that_is_patched_at_the_rollouts_start_runs():
    def script(cls):
        model = tiny(cls)
        buffer, add = model.rollout_buffer, model.rollout_buffer.add

        def patch(_):
            buffer.add = lambda obs, action, reward, *rest: add(obs, action, -reward, *rest)

        return model.learn(2 * ROLLOUT, Hooks(start=patch))

    same_weights(script)
