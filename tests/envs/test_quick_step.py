import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv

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
