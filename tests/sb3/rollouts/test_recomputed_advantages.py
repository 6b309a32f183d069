"""PPO's `recompute_advantages`, against generalised advantage estimation done step by step."""

import numpy as np
import pytest
import torch
from stable_baselines3.common.callbacks import BaseCallback

from pg_plugins import PPO
from tests.sb3.contract.twins import Hooks
from tests.tasks import assert_same_weights, build

SETTINGS = {"n_steps": 16, "batch_size": 16, "n_envs": 2, "gamma": 0.9, "gae_lambda": 0.8}


class Transitions(BaseCallback):
    def _on_training_start(self):
        self.steps = []

    def _on_step(self):
        step = self.locals
        following = [
            info.get("terminal_observation", observation)
            for info, observation in zip(step["infos"], step["new_obs"], strict=True)
        ]
        cut = np.array([info["TimeLimit.truncated"] for info in step["infos"]])
        seen = self.model._last_obs, np.array(following), step["rewards"].copy()
        self.steps.append((*seen, step["dones"], step["dones"] & ~cut))
        return True


def test_the_second_epoch_uses_the_critic_that_the_first_left():
    settings = SETTINGS | {"learning_rate": 0.05}
    after_one = build(PPO, n_epochs=1, **settings).learn(32)
    model, seen = build(PPO, n_epochs=2, recompute_advantages=True, **settings), Transitions()
    model.learn(32, seen)

    def value(observations):
        return after_one.policy.predict_values(torch.tensor(observations)).detach().numpy()[:, 0]

    advantage, expected = 0, []
    for observation, following, reward, done, terminated in reversed(seen.steps):
        error = reward + 0.9 * value(following) * ~terminated - value(observation)
        advantage = error + 0.9 * 0.8 * ~done * advantage
        expected.insert(0, (advantage, advantage + value(observation)))
    assert any((done & ~terminated).any() for *_, done, terminated in seen.steps)

    buffer, first = model.rollout_buffer, after_one.rollout_buffer
    found = np.stack([buffer.advantages, buffer.returns], 1)
    np.testing.assert_allclose(found, expected, atol=1e-5)
    assert not np.allclose(buffer.advantages, first.advantages, atol=0.01)
    np.testing.assert_array_equal([buffer.values, buffer.rewards], [first.values, first.rewards])


@pytest.mark.parametrize("observations", ["box", "dict"])
def test_it_changes_nothing_while_the_critic_stands_still(observations):
    settings = SETTINGS | {"vf_coef": 0, "normalize_rewards": True}
    models = [
        build(PPO, observations, recompute_advantages=on, **settings).learn(96)
        for on in (False, True)
    ]
    assert_same_weights(*models)


def test_it_goes_with_memory():
    model = PPO(
        "MlpGruPolicy",
        "CartPole-v1",
        n_steps=64,
        n_epochs=2,
        recompute_advantages=True,
        policy_kwargs={"lstm_hidden_size": 4},
        learning_rate=0,
    )
    seen = []
    model.learn(64, Hooks(end=lambda _: seen.append(model.rollout_buffer.advantages)))
    assert model.rollout_buffer.advantages is not seen[0]
    np.testing.assert_allclose(model.rollout_buffer.advantages, seen[0], atol=1e-5)
