from contextlib import closing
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
    ParallelEnv,
    PendulumEnv,
    RewardSum,
    SerialEnv,
    StepCounter,
    TransformedEnv,
    VecNormV2,
)

from pg_plugins import PPO
from pg_plugins.sb3.envs import as_vec_env
from tests.sb3.envs.toys import (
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


class SelfResetting(EnvBase):
    """Observes its step count. The step that is cut off at `length` shows the next episode's 0."""

    def __init__(self, length=3, dtype=torch.float32):
        super().__init__(batch_size=np.shape(length))
        self.length, self.kind = torch.tensor(length)[..., None], dtype
        self.observation_spec_unbatched = data.Composite(observation=data.Unbounded(1, dtype=dtype))
        self.action_spec_unbatched = data.Categorical(2)
        self.reward_spec_unbatched = data.Unbounded(1)
        flags = {key: data.Binary(1, dtype=torch.bool) for key in ("terminated", "truncated")}
        self.done_spec_unbatched = data.Composite(flags)

    def _reset(self, state):
        self.time = torch.zeros_like(self.length)
        return TensorDict(observation=self.time.to(self.kind), batch_size=self.batch_size)

    def _step(self, state):
        self.time = (self.time + 1) % self.length
        cut = self.time == 0
        flags = {"done": cut, "truncated": cut.clone(), "terminated": torch.zeros_like(cut)}
        outcome = {"observation": self.time.to(self.kind), "reward": torch.ones(cut.shape)}
        return TensorDict(outcome | flags, self.batch_size)

    def _set_seed(self, seed):
        pass


def resetting(*args, **kwargs):
    return SelfResetting(*args, auto_reset=True, **kwargs)


def natively(lengths):
    env = SelfResetting(lengths)
    env._torchrl_native_autoreset = True  # as TorchRL's wrappers of Isaac Lab and mjlab set it
    return env


def blanked(length):
    """Marks its final observations with NaN, as TorchRL does for a simulator that gives none."""

    def blank(state):
        return state.set("observation", state["observation"].masked_fill(state["done"], torch.nan))

    return SelfResetting(length).append_transform(blank)


counting = partial(resetting, dtype=torch.int64)  # Its mark for a lost observation is -1.
SELF_RESETTING = {
    "floats": (resetting, [3]),
    "integers": (counting, [3]),
    "unmarked": (lambda: resetting(auto_reset_replace=False), [3]),
    "batched": (lambda: resetting([2, 3]), [2, 3]),
    "transformed": (lambda: TransformedEnv(counting([2, 3]), StepCounter()), [2, 3]),
    "serial": (lambda: SerialEnv(2, [partial(counting, 2), partial(counting, 3)]), [2, 3]),
    "parallel": (lambda: ParallelEnv(2, counting, mp_start_method="fork"), [3, 3]),
    "native": (lambda: natively([2, 3]), [2, 3]),
    "blanked": (lambda: blanked(3), [3]),
}


@pytest.mark.parametrize("kind", SELF_RESETTING)
def test_the_last_observation_seen_stands_in_for_a_lost_final_one(kind):
    make, lengths = SELF_RESETTING[kind]
    with closing(as_vec_env(make())) as venv:
        found = transitions(venv, 6)
    true = {2: [(0, 1), (1, 1)] * 3, 3: [(0, 1), (1, 2), (2, 2)] * 2}
    for steps, length in zip(found, lengths, strict=True):
        assert [(*step["from"], *step["to"]) for step in steps] == true[length]
        assert [s["episode"] for s in steps if s["truncated"]] == [(length, length)] * (6 // length)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_an_env_that_resets_itself_trains_under_running_statistics(algorithm):
    env = resetting().append_transform(VecNormV2(in_keys=["observation"]))
    model = tiny(algorithm, env).learn(9)
    assert {(episode["r"], episode["l"]) for episode in model.ep_info_buffer} == {(3, 3)}
    assert np.isfinite(model.policy.parameters_to_vector()).all()
