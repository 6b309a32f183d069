from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict
from torchrl import data
from torchrl.envs import (
    EnvBase,
    GymEnv,
    GymWrapper,
    PendulumEnv,
    RewardSum,
    SerialEnv,
    StepCounter,
)

from pg_plugins import PPO
from pg_plugins.sb3.envs import as_vec_env
from tests.envs.toys import (
    ALGORITHMS,
    LENGTHS,
    TRUE_TRANSITIONS,
    Counter,
    counter_transitions,
    sync,
    tiny,
    transitions,
)


class Specs(EnvBase):
    """Observes samples of any spec, never ends, and keeps the actions that it is sent."""

    def __init__(self, action, observation=None, batch_size=(), rewards=1):
        super().__init__(batch_size=batch_size)
        observation = data.Unbounded(2) if observation is None else observation
        self.observation_spec_unbatched = data.Composite(observation=observation)
        self.action_spec_unbatched = action
        self.reward_spec_unbatched = data.Unbounded(rewards)
        self.actions = []

    def _reset(self, state):
        return self.observation_spec.rand()

    def _step(self, state):
        self.actions.append(state["action"].clone())
        outcome = TensorDict(reward=self.reward_spec.one(), batch_size=self.batch_size)
        return outcome.update(self.observation_spec.rand()).update(self.full_done_spec.zero())

    def _set_seed(self, seed):
        pass


def counter(length, reuse=False):
    env = GymWrapper(Counter(length, reuse))
    env.unwrapped.state[0] = 0  # building the wrapper may reset the env
    return env


@pytest.mark.parametrize("reuse", [False, True])
def test_a_single_env_gives_the_true_transitions(reuse):
    assert transitions(as_vec_env(counter(3, reuse))) == [counter_transitions(3)]


def test_a_batch_resets_only_the_envs_that_end():
    env = SerialEnv(3, [partial(counter, length) for length in LENGTHS])
    assert transitions(as_vec_env(env)) == TRUE_TRANSITIONS


def test_a_wrapped_vector_env_gives_the_true_transitions():
    vector = sync("SameStep")
    env = GymWrapper(vector)
    for single in vector.envs:
        single.state[0] = 0
    assert transitions(as_vec_env(env)) == TRUE_TRANSITIONS


def test_a_step_counter_truncates_and_is_not_observed():
    env = counter(5).append_transform(StepCounter(2)).append_transform(RewardSum())
    venv = as_vec_env(env)
    assert venv.observation_space.shape == (2,)
    (steps,) = transitions(venv, 4)
    assert [step["to"] for step in steps] == [[1, 1], [1, 2], [2, 1], [2, 2]]
    assert [step["truncated"] for step in steps] == [False, True] * 2


def test_the_seed_decides_the_episodes():
    def run(seed):
        venv = as_vec_env(GymEnv("CartPole-v1"))
        venv.seed(seed)
        return transitions(venv)

    assert run(7) == run(7) != run(8)


SPECS = {
    "categorical": (data.Categorical(3), spaces.Discrete(3)),
    "categorical column": (data.Categorical(3, (1,)), spaces.Discrete(3)),
    "categorical pair": (data.Categorical(3, (2,)), spaces.MultiDiscrete([3, 3])),
    "multi-categorical": (data.MultiCategorical([2, 3]), spaces.MultiDiscrete([2, 3])),
    "one-hot": (data.OneHot(3), spaces.Discrete(3)),
    "multi-one-hot": (data.MultiOneHot([2, 3]), spaces.MultiDiscrete([2, 3])),
    "binary": (data.Binary(3), spaces.MultiBinary(3)),
    "bounded": (data.Bounded(-1, 2, (2,)), spaces.Box(-1, 2, (2,))),
    "scalar": (data.Bounded(-1, 2, ()), spaces.Box(-1, 2, ())),
    "unbounded": (
        data.Unbounded(2, dtype=torch.float64),
        spaces.Box(-np.inf, np.inf, (2,), np.float64),
    ),
}


@pytest.mark.parametrize("batch_size", [(), (2, 2)])
@pytest.mark.parametrize("name", SPECS)
def test_each_kind_of_spec_can_be_observed_and_acted_in(name, batch_size):
    spec, space = SPECS[name]
    env = Specs(spec.clone(), spec.clone(), batch_size)
    model = tiny(PPO, env).learn(12)
    assert model.get_env().action_space == space
    assert len(env.actions) == 12
    assert all(env.action_spec.is_in(action) for action in env.actions)


def test_a_one_hot_action_is_given_as_its_index():
    env = Specs(data.MultiOneHot([2, 3]))
    venv = as_vec_env(env)
    venv.reset()
    venv.step(np.array([[1, 2]]))
    assert env.actions[0].tolist() == [0, 1, 0, 0, 1]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_torchrls_own_pendulum_trains(algorithm):
    env = PendulumEnv().append_transform(StepCounter(4))
    model = tiny(algorithm, env, "MultiInputPolicy").learn(12)
    assert [episode["l"] for episode in model.ep_info_buffer] == [4] * 3
    assert {"th", "thdot", "params/g"} <= set(model.observation_space)


def test_several_rewards_are_refused():
    with pytest.raises(ValueError, match="one scalar reward"):
        as_vec_env(Specs(data.Categorical(2), rewards=2))
