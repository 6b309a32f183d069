"""A ParallelVecEnv gives what a DummyVecEnv gives."""

from contextlib import closing, contextmanager
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

import pg_plugins
from pg_plugins import ParallelVecEnv
from pg_plugins.sb3.inspection import runs_foreign_code
from tests.parallel.toys import BOX, Echo, Reusing, global_draws

IMAGE = spaces.Box(0, 255, (4, 5, 3), np.uint8)
ACTIONS = [np.arange(5)] * 7


def assert_same(ours, theirs):
    """In type, order and every bit."""
    assert type(ours) is type(theirs)
    if isinstance(ours, dict):
        assert_same(list(ours.items()), list(theirs.items()))
    elif isinstance(ours, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    elif isinstance(ours, np.ndarray | np.generic):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert ours.tobytes() == theirs.tobytes()
    else:
        assert ours == theirs


@contextmanager
def twins(space=BOX, workers=3, **options):
    makers = [partial(Echo, space, length) for length in (2, 3, 4, 5, 3)]
    with closing(ParallelVecEnv(makers, workers, **options)) as ours:
        yield ours, DummyVecEnv(makers)


def history(env, actions=ACTIONS):
    env.seed(3)
    env.set_options([{}, {"a": 1}, {}, {"b": 2}, {}])
    seen = [env.reset(), list(env.unwrapped.reset_infos)]
    for action in actions:
        seen += [env.step(action), list(env.unwrapped.reset_infos)]
    return [*seen, env.reset(), env.unwrapped.reset_infos]


@pytest.mark.parametrize(
    "space",
    [
        IMAGE,
        spaces.Box(-1, 1, (), np.float64),
        spaces.Discrete(5, start=-2),
        spaces.MultiDiscrete([[2, 3], [4, 5]]),
        spaces.Dict([("z", IMAGE), ("a", spaces.MultiBinary(3))]),
        spaces.Tuple([BOX, spaces.Discrete(3)]),
    ],
    ids=lambda space: type(space).__name__,
)
def test_every_space(space):
    with twins(space) as (ours, dummy):
        assert_same(history(ours), history(dummy))


@pytest.mark.parametrize(("workers", "method"), [(1, None), (9, None), (2, "spawn")])
def test_any_number_of_workers_by_fork_or_spawn(workers, method, monkeypatch):
    monkeypatch.setattr(gym, "registry", {})  # The worker would import other tests' envs and torch.
    with twins(workers=workers, start_method=method) as (ours, dummy):
        assert ours.workers == min(workers, 5)
        assert_same(history(ours), history(dummy))


def test_spaces_that_a_dummy_vec_env_refuses():
    inner = spaces.Tuple([spaces.Text(5), spaces.Sequence(BOX), spaces.Graph(BOX, None), BOX])
    space = spaces.Dict(inner=inner)
    with closing(ParallelVecEnv([partial(Echo, space)] * 3, 2)) as env:
        env.seed(0)
        batches = [env.reset(), env.step([0] * 3)[0]]
    for row in range(3):
        single = Echo(space)
        for batch, own in zip(batches, [single.reset(seed=row), single.step(0)], strict=True):
            assert_same(tuple(part[row] for part in batch["inner"]), own[0]["inner"])


def test_actions_arrive_as_they_were_given():
    grid = np.arange(30).reshape(5, 6)
    actions = [grid / 7, grid.astype(">f2"), grid[:, ::2], grid.T[:5] > 3, grid[:, 0].astype("u1")]
    actions += [list(range(5)), tuple("abcde"), np.array(list("abcde")), np.zeros((5, 0))]
    actions += [[{"a": row} for row in grid], np.array([None] * 5), np.ones((5, 40_000))]
    with twins() as (ours, dummy):
        assert_same(history(ours, actions), history(dummy, actions))


def test_attributes_methods_and_pictures():
    def answers(env):
        env.reset()
        env.set_attr("length", 7, [4, 0])
        env.set_attr("fault", lambda: None, 3)
        env.step_async(np.arange(5))
        seen = [env.get_attr("length", at) for at in (None, 3, -1, [], np.array([4, 0, 2, 4]))]
        env.step_wait()
        seen += [env.env_method("add", 2, times=3, indices=[3, 0, 3]), env.get_attr("length")]
        env.set_attr("only_one", 1, 0)
        seen += [env.has_attr(name) for name in ("unpicklable", "only_one", "absent")]
        with pytest.raises(AttributeError, match="only_one"):
            env.get_attr("only_one")
        with pytest.raises(IndexError):
            env.get_attr("length", 5)
        return [*seen, env.env_method("action_masks"), env.get_images(), env.render(), env.metadata]

    with twins() as (ours, dummy):
        assert_same(answers(ours), answers(dummy))


def test_it_knows_the_wrappers():
    class Local(Monitor):
        pass

    with closing(ParallelVecEnv([Echo, Echo, lambda: gym.Wrapper(Local(Echo()))], 2)) as env:
        assert env.env_is_wrapped(Local) == env.env_is_wrapped(Monitor) == [False, False, True]
        assert env.env_is_wrapped(gym.wrappers.TimeLimit, 2) == [False]


def test_under_sb3s_wrappers():
    with twins() as pair:
        assert_same(*(history(VecFrameStack(VecNormalize(env), 2)) for env in pair))


def test_mujoco():
    makers = [partial(gym.make, "Ant-v5", max_episode_steps=4)] * 5
    actions = np.random.default_rng(0).uniform(-1, 1, (6, 5, 8))
    with closing(ParallelVecEnv(makers, 2)) as ours:
        assert_same(history(ours, actions), history(DummyVecEnv(makers), actions))


def test_nothing_is_written_over():
    with closing(ParallelVecEnv([Reusing] * 2, 2)) as env:
        env.reset()
        first, last, _ = (env.step([0, 0]) for _ in range(3))
    assert [part.tolist() for part in first[:3]] == [[[1], [1]], [1, 1], [False, False]]
    assert [part.tolist() for part in last[:3]] == [[[0], [0]], [2, 2], [True, True]]
    assert [info["terminal_observation"].item() for info in last[3]] == [2, 2]
    assert [info["array"].item() for info in last[3]] == [0, 0]


def test_global_generators_repeat_and_differ_between_workers():
    def draws(seed):
        set_random_seed(seed)
        with closing(ParallelVecEnv([Echo] * 3, 3)) as env:
            unseeded = env.env_method("run", global_draws)
            env.seed(seed + 10)
            env.reset()
            return np.array([unseeded, env.env_method("run", global_draws)])

    first, again, other = draws(0), draws(0), draws(1)
    assert first.tolist() == again.tolist()
    assert len(np.unique([first[:, 1:], other[:, 1:]])) == 2 * first[:, 1:].size
    assert not np.isin(first[:, 1:], first[:, 0]).any()


@pytest.mark.parametrize(
    ("algorithm", "task"),
    [
        (pg_plugins.PPO, "Pendulum-v1"),
        (pg_plugins.MaskablePPO, Echo),
        (sb3.PPO, "CartPole-v1"),
        (sb3_contrib.MaskablePPO, Echo),
    ],
)
def test_training_gives_the_same_weights(algorithm, task):
    def train(**options):
        with closing(make_vec_env(task, 3, **options)) as env:
            model = algorithm("MlpPolicy", env, n_steps=16, batch_size=24, n_epochs=1, seed=0)
            model.learn(96)
            assert runs_foreign_code(env) == (task is Echo)
        return model.policy.state_dict(), getattr(model, "fast_path", None)

    ours = train(vec_env_cls=ParallelVecEnv, vec_env_kwargs={"workers": 2})
    dummy = train()
    torch.testing.assert_close(ours[0], dummy[0], rtol=0, atol=0)
    assert ours[1] == dummy[1]
