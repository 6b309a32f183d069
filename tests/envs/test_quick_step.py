import copy
import pickle

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.vec_env import DummyVecEnv

from pg_plugins import A2C
from pg_plugins.sb3.envs.quick_step import quicken_step
from tests.tasks import Noise


class Reusing(gym.Wrapper):
    """Keeps one info dict, which on odd steps holds a list that it goes on changing."""

    def __init__(self):
        super().__init__(Noise("dict"))
        self.info, self.seen = {}, []

    def step(self, action):
        *outcome, _ = self.env.step(action)
        self.seen.append(len(self.seen))
        self.info.clear()
        self.info["seen"] = self.seen if len(self.seen) % 2 else np.float64(len(self.seen))
        return *outcome, self.info


def test_steps_are_the_stock_ones_and_later_steps_leave_them_alone():
    stock, quick = DummyVecEnv([Reusing] * 2), DummyVecEnv([Reusing] * 2)
    quicken_step(quick)
    histories = []
    for env in (stock, quick):
        env.seed(0)
        histories.append([env.reset(), *(env.step(np.zeros(2, int)) for _ in range(20))])
    np.testing.assert_equal(*histories)
    assert [type(part) for part in histories[0][1]] == [type(part) for part in histories[1][1]]


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_copy_steps_its_own_envs(clone):
    env = DummyVecEnv([Reusing])
    quicken_step(env)
    other = clone(env)
    other.envs = [Reusing()]
    for each in (env, other):
        each.reset()
        each.step(np.zeros(1, int))
    assert env.envs[0].seen == other.envs[0].seen == [0]


def test_a_copied_model_learns_with_the_step_that_protects_final_observations():
    model = copy.deepcopy(A2C("MlpPolicy", "CartPole-v1")).learn(5)
    assert model.env.step_wait.args == (model.env,)


def test_a_later_patch_of_the_class_is_obeyed(monkeypatch):
    env = DummyVecEnv([Reusing])
    quicken_step(env)
    env.reset()
    monkeypatch.setattr(DummyVecEnv, "step_wait", lambda self: "patched")
    assert env.step(np.zeros(1, int)) == "patched"
