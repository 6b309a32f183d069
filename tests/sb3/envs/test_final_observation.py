"""Envs that write every observation into one array."""

import copy
import pickle
from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack, VecMonitor

from pg_plugins import PPO
from pg_plugins.sb3.envs import as_vec_env
from tests.sb3.envs.toys import (
    ALGORITHMS,
    TRUE_TRANSITIONS,
    Counter,
    counters,
    sync,
    tiny,
    transitions,
)

ENVS = {
    "single": lambda reuse: Counter(reuse=reuse),
    "dummy": lambda reuse: DummyVecEnv(counters(reuse)),
    "stacked": lambda reuse: VecFrameStack(DummyVecEnv(counters(reuse)), 2),
    "same step": lambda reuse: sync(AutoresetMode.SAME_STEP, reuse),
}


@pytest.mark.parametrize("kind", ENVS)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_reusing_the_array_changes_nothing_that_is_learnt(algorithm, kind):
    reusing, copying = (tiny(algorithm, ENVS[kind](reuse)).learn(24) for reuse in (True, False))
    np.testing.assert_array_equal(reusing.rollout_buffer.returns, copying.rollout_buffer.returns)
    np.testing.assert_array_equal(
        reusing.policy.parameters_to_vector(), copying.policy.parameters_to_vector()
    )


def test_a_dummy_vec_env_keeps_its_envs_and_can_be_copied():
    venv = DummyVecEnv(counters(reuse=True))
    envs = list(venv.envs)
    tiny(PPO, venv)
    assert venv.envs == envs
    assert venv.envs[1:] == envs[1:]
    assert transitions(VecMonitor(copy.deepcopy(venv))) == TRUE_TRANSITIONS


def test_the_workers_of_a_subproc_vec_env_are_protected():
    with closing(SubprocVecEnv(counters(reuse=True), "fork")) as venv:
        tiny(PPO, VecMonitor(venv))
        assert transitions(VecMonitor(venv)) == TRUE_TRANSITIONS
    tiny(PPO, venv)  # A closed one still serves to build or load a model.


class InOneArray(gym.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.array = np.zeros_like(env.observation_space.low)

    def observation(self, observation):
        self.array[:] = observation
        return self.array


def test_a_workers_outermost_wrapper_is_protected_and_this_process_is_left_alone():
    makers = [lambda make=make: InOneArray(gym.Wrapper(make())) for make in counters()]
    before = dir(gym.Env)
    with closing(SubprocVecEnv(makers, "fork")) as venv:
        tiny(PPO, venv)
        assert transitions(VecMonitor(venv)) == TRUE_TRANSITIONS
    assert dir(gym.Env) == before


def test_the_workers_of_an_async_vector_env_are_protected():
    env = AsyncVectorEnv(counters(True), context="fork", autoreset_mode=AutoresetMode.SAME_STEP)
    with closing(env):
        assert transitions(as_vec_env(env)) == TRUE_TRANSITIONS


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_a_copy_of_a_protected_env_steps_by_itself(clone):
    env = as_vec_env(sync(AutoresetMode.SAME_STEP, reuse=True)).env.envs[0]
    assert clone(env).step(0)[0].tolist() == [0, 1]
    assert env.state.tolist() == [0, 0]
