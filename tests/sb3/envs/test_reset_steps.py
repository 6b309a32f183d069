"""SB3's wrappers over an env that spends a step on each reset."""

import pickle

import numpy as np
import pytest
from gymnasium import make_vec, spaces
from gymnasium.wrappers import vector as wrappers
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecMonitor, VecNormalize

from pg_plugins import A2C
from pg_plugins.sb3.envs import as_vec_env
from tests.sb3.envs.toys import (
    ALGORITHMS,
    FIXED_STEPS,
    LENGTHS,
    Counter,
    NativeCounters,
    counters,
    tiny,
    transitions,
)

pytestmark = pytest.mark.filterwarnings("ignore:The environment is already wrapped")
ACTIONS = np.zeros(3, dtype=int)


class CallsSuper(VecMonitor):
    def step_wait(self):
        return super().step_wait()


def fixed_normaliser(venv):
    venv = VecNormalize(venv, training=False)
    venv.obs_rms.mean += 0.5
    return venv


def in_a_dict(env):
    single = spaces.Dict(x=Counter.observation_space)
    return wrappers.TransformObservation(env, lambda x: {"x": x}, single_observation_space=single)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda venv: VecFrameStack(venv, 3),
        lambda venv: VecFrameStack(venv, 3, "first"),
        lambda venv: VecFrameStack(fixed_normaliser(venv), 3),
        lambda venv: fixed_normaliser(VecFrameStack(venv, 3)),
        lambda venv: VecFrameStack(VecFrameStack(venv, 2), 2),
        lambda venv: venv,
    ],
)
@pytest.mark.parametrize("monitor", [VecMonitor, CallsSuper])
def test_stacks_and_episodes_equal_those_over_sb3s_own_vec_env(wrap, monitor):
    ours, theirs = as_vec_env(NativeCounters()), DummyVecEnv(counters())
    assert transitions(monitor(wrap(ours))) == transitions(monitor(wrap(theirs)))


def test_a_stack_of_dicts_starts_each_episode_empty():
    venv = VecFrameStack(as_vec_env(in_a_dict(NativeCounters())), 2)
    venv.reset()
    for _ in range(3):
        observations = venv.step(ACTIONS)[0]
    assert observations["x"][0].tolist() == [0, 0, 2, 0]


def true_samples(steps, gamma):
    """The observations that start a transition and the discounted returns, after `steps` steps."""
    observations, returns = [], []
    for length in LENGTHS:
        for time in range(steps + 1):
            episode, step = divmod(time, length + 1)
            if step < length:
                observations.append((episode + 1, step))
            if step > 0:
                returns.append(sum(gamma ** (step - k) * k for k in range(1, step + 1)))
    return np.array(observations), np.array(returns)


def assert_moments(moments, samples):
    assert moments.count == pytest.approx(len(samples), abs=1e-3)
    assert moments.mean == pytest.approx(samples.mean(0), rel=1e-4)
    assert moments.var == pytest.approx(samples.var(0), rel=1e-4)


@pytest.mark.parametrize("as_dict", [False, True])
def test_normalisation_counts_transitions_only(as_dict):
    env = NativeCounters()
    venv = VecNormalize(as_vec_env(in_a_dict(env) if as_dict else env), gamma=0.5)
    venv.reset()
    for _ in range(14):  # at step 11 all three end together
        venv.step(ACTIONS)
    observations, returns = true_samples(14, gamma=0.5)
    assert_moments(venv.obs_rms["x"] if as_dict else venv.obs_rms, observations)
    assert_moments(venv.ret_rms, returns)


@pytest.mark.parametrize("algorithm", FIXED_STEPS)
def test_normalisation_counts_transitions_only_in_training(algorithm):
    venv = VecNormalize(as_vec_env(NativeCounters()), gamma=0.5)
    steps = []
    tiny(algorithm, venv).learn(20, callback=lambda *_: steps.append(1) or True)
    observations, returns = true_samples(len(steps), gamma=0.5)
    assert_moments(venv.obs_rms, observations)
    assert_moments(venv.ret_rms, returns)


@pytest.mark.parametrize("settings", [{}, {"training": False}, {"norm_obs": False}])
def test_a_saved_normaliser_is_stock_sb3s(settings):
    venv = VecNormalize(as_vec_env(NativeCounters()), **settings)
    venv.reset()
    for _ in range(4):
        venv.step(ACTIONS)
        assert b"pg_plugins" not in pickle.dumps(venv)


class OddEndings(NativeCounters):
    """Shows `shown` on terminating. Only the reset step that follows starts from there."""

    def __init__(self, shown):
        super().__init__()
        self.shown, self.transitions = shown, 0

    def step(self, actions):
        self.transitions += np.count_nonzero(self.state[:, 1] != LENGTHS)
        state, rewards, terminated, truncated, info = super().step(actions)
        return (
            np.where(terminated[:, None], self.shown, state),
            rewards,
            terminated,
            truncated,
            info,
        )


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_reset_steps_reach_no_loss_and_no_step_count(algorithm):
    envs = [OddEndings(np.float32(shown)) for shown in (0, 50)]
    first, second = (tiny(algorithm, env, trace=True).learn(40) for env in envs)
    np.testing.assert_allclose(
        first.policy.parameters_to_vector(), second.policy.parameters_to_vector(), atol=1e-6
    )
    if algorithm in FIXED_STEPS:
        assert first.num_timesteps == envs[0].transitions


def test_a_rollout_of_reset_steps_alone_leaves_the_built_in_statistics_as_they_are():
    env = make_vec("CartPole-v1", vectorization_mode="vector_entry_point", max_episode_steps=3)
    model = tiny(A2C, env, n_steps=1, normalize_observations=True).learn(9)
    (part,) = model.policy.features_extractor.normalizer.parts
    assert part.count == 9
    assert part.mean.isfinite().all()
