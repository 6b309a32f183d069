import copy
import functools
import io
import pickle
import runpy
import sys

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.vec_env import DummyVecEnv, dummy_vec_env

from pg_plugins import A2C
from pg_plugins.evaluation import evaluate_policy
from pg_plugins.sb3.envs.quick_step import quicken_step
from pg_plugins.tuning.callbacks import CurveCallback
from tests.sb3.envs.toys import ALGORITHMS, Counter, tiny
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
    assert model.env.step_wait.__self__ is model.env
    assert "step_wait" in vars(model.env)


def test_a_later_patch_of_the_class_is_obeyed(monkeypatch):
    env = DummyVecEnv([Reusing])
    quicken_step(env)
    env.reset()
    monkeypatch.setattr(DummyVecEnv, "step_wait", lambda self: "patched")
    assert env.step(np.zeros(1, int)) == "patched"


class Spy(Counter):
    """Reuses its array, and notes the function from which its VecEnv steps it."""

    def __init__(self):
        super().__init__(reuse=True)
        self.callers = set()

    def step(self, action):
        frame = sys._getframe()
        while not frame.f_code.co_name.endswith("step_wait"):
            frame = frame.f_back
        self.callers.add(frame.f_code.co_qualname)
        return super().step(action)


STOCK, QUICK = {"DummyVecEnv.step_wait"}, {"_step_wait"}


def callers(env):
    spy = env.envs[0].unwrapped
    found, spy.callers = spy.callers, set()
    return found


def final_step(env):
    """The step count in an episode's final observation, which the reset sets to 0."""
    env.reset()
    return [env.step(np.zeros(1, int)) for _ in range(3)][-1][3][0]["terminal_observation"][1]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_an_untraced_model_takes_sb3s_step_on_an_env_that_had_the_quick_one(algorithm):
    env = DummyVecEnv([Spy])
    model = tiny(algorithm, env)
    quicken_step(env)
    model.learn(12)
    assert callers(env) == STOCK


@pytest.mark.parametrize("way", ["built", "loaded", "set", "assigned"])
def test_every_way_to_turn_tracing_off_turns_the_quick_step_off(way):
    env = DummyVecEnv([Spy])
    model = A2C("MlpPolicy", env, seed=0)
    assert (final_step(env), callers(env)) == (3, QUICK)
    if way == "built":
        A2C("MlpPolicy", env, trace=False)
    elif way == "loaded":
        model.save(file := io.BytesIO())
        file.seek(0)
        A2C.load(file, env, trace=False)
    elif way == "set":
        tiny(A2C, Spy()).set_env(env)
    else:
        model.trace = False
        model.learn(5)
    assert (final_step(env), callers(env)) == (3, STOCK)
    assert final_step(other := copy.deepcopy(env)) == 3
    assert callers(other) == STOCK
    model.trace = True
    model.learn(5)
    assert callers(env) == QUICK


@pytest.mark.parametrize(("trace", "expected"), [(True, QUICK), (False, STOCK)])
def test_evaluation_takes_the_step_of_its_model(trace, expected):
    model, env = tiny(A2C, Counter(), trace=trace), DummyVecEnv([Spy])
    quicken_step(env, not trace)
    evaluate_policy(model, env, 1, warn=False)
    assert callers(env) == expected
    model.learn(12, CurveCallback(env, 1, 1))
    assert callers(env) == expected


@pytest.mark.parametrize("early", [False, True])
@pytest.mark.parametrize(
    ("place", "name"),
    [
        *(
            (place, name)
            for place in ("class", "subclass", "object")
            for name in ("step_wait", "_save_obs", "_obs_from_buf")
        ),
        ("module", "dict_to_obs"),
        ("module", "deepcopy"),
    ],
)
def test_a_patch_of_anything_in_sb3s_step_runs(monkeypatch, place, name, early):
    kind = type("Own", (DummyVecEnv,), {})
    env, calls = kind([Spy]), []
    owner = {"class": DummyVecEnv, "subclass": kind, "object": env, "module": dummy_vec_env}[place]
    env.reset()
    if not early:
        quicken_step(env)
    original = getattr(owner, name)

    @functools.wraps(original)
    def patch(*args):
        calls.append(name)
        return original(*args)

    monkeypatch.setattr(owner, name, patch)
    if early:
        quicken_step(env)
    env.step(np.zeros(1, int))
    assert len(calls) == (2 if name == "deepcopy" else 1)
    assert (final_step(env), callers(env)) == (3, STOCK)


@pytest.mark.parametrize("name", ["step_wait", "_save_obs", "_obs_from_buf"])
def test_a_patch_from_before_the_import_runs(monkeypatch, name):
    original = getattr(DummyVecEnv, name)
    monkeypatch.setattr(DummyVecEnv, name, functools.wraps(original)(lambda *a: original(*a)))
    imported_now = runpy.run_path(sys.modules[quicken_step.__module__].__file__)
    imported_now["quicken_step"](env := DummyVecEnv([Spy]))
    assert (final_step(env), callers(env)) == (3, STOCK)


def test_a_later_patch_of_a_protected_envs_class_runs(monkeypatch):
    quicken_step(env := DummyVecEnv([Counter]), quick=False)
    monkeypatch.setattr(Counter, "step", lambda self, action: (self.state, 7, False, False, {}))
    assert env.step(np.zeros(1, int))[1] == [7]
