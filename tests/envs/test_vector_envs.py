import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import vector as wrappers
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from pg_plugins.sb3.envs import as_vec_env
from tests.envs.toys import (
    ALGORITHMS,
    LENGTHS,
    TRUE_TRANSITIONS,
    Counter,
    NativeCounters,
    counters,
    sync,
    tiny,
    transitions,
)

every_mode = pytest.mark.parametrize("mode", AutoresetMode)
KINDS = {
    "sync": sync,
    "reusing": lambda mode: sync(mode, reuse=True),
    "native": NativeCounters,
    "monitored": lambda mode: SyncVectorEnv(
        [lambda make=make: Monitor(make()) for make in counters()], autoreset_mode=mode
    ),
    "statistics": lambda mode: wrappers.RecordEpisodeStatistics(sync(mode)),
    "stateless wrapper": lambda mode: wrappers.TransformReward(sync(mode), lambda r: r),
    "list of infos": lambda mode: wrappers.DictInfoToList(sync(mode)),
    "async": lambda mode: AsyncVectorEnv(counters(), context="fork", autoreset_mode=mode),
    "async, piped": lambda mode: AsyncVectorEnv(
        counters(), shared_memory=False, context="fork", autoreset_mode=mode
    ),
}


@every_mode
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_vector_env_gives_the_true_transitions(kind, mode):
    venv = as_vec_env(KINDS[kind](mode))
    try:
        assert transitions(venv) == TRUE_TRANSITIONS
    finally:
        venv.close()


@every_mode
def test_an_env_that_can_reset_at_once_has_no_reset_steps(mode):
    assert as_vec_env(sync(mode)).reset_steps is None


def test_reset_steps_are_the_steps_after_a_done_and_pay_nothing():
    venv = as_vec_env(NativeCounters())
    venv.reset()
    dones = np.zeros(3, dtype=bool)
    for _ in range(11):
        before = dones.copy()
        dones[:] = False  # a callback may write to what it is given
        _, rewards, dones, _ = venv.step(np.zeros(3, dtype=int))
        assert venv.reset_steps.tolist() == before.tolist()
        assert (rewards == 0).tolist() == before.tolist()
    assert dones.all()
    venv.reset()
    venv.step(np.zeros(3, dtype=int))
    assert not venv.reset_steps.any()


@every_mode
@pytest.mark.parametrize("kind", ["sync", "native"])
def test_each_env_gets_the_info_of_its_own_step(kind, mode):
    venv = as_vec_env(KINDS[kind](mode))
    venv.reset()
    for step in (1, 2):
        infos = venv.step(np.zeros(3, dtype=int))[3]
        assert [info["step"] for info in infos] == [step] * 3
    assert not any(key.startswith(("_", "final")) for info in infos for key in info)


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.DISABLED])
def test_reset_infos_follow_the_episodes(mode):
    class Announcing(gym.Wrapper):
        def reset(self, **kwargs):
            observation, _ = self.env.reset(**kwargs)
            return observation, {"began": observation[0]}

    makers = [lambda make=make: Announcing(make()) for make in counters()]
    venv = as_vec_env(SyncVectorEnv(makers, autoreset_mode=mode))
    transitions(venv, 4)
    assert venv.reset_infos == [{"began": 3}, {"began": 2}, {"began": 1}]


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.DISABLED])
def test_an_observation_wrapper_applies_to_first_and_final_observations(mode):
    env = wrappers.VectorizeTransformObservation(
        sync(mode),
        gym.wrappers.TransformObservation,
        func=lambda observation: observation * 2,
        observation_space=Counter.observation_space,
    )
    for found, true in zip(transitions(as_vec_env(env)), TRUE_TRANSITIONS, strict=True):
        for end in ("from", "to"):
            assert [step[end] for step in found] == [[2 * x for x in step[end]] for step in true]


@every_mode
def test_seeds_give_the_episodes_of_sb3s_own_vec_env(mode):
    env = gym.make_vec("CartPole-v1", 3, "sync", vector_kwargs={"autoreset_mode": mode})
    ours, theirs = as_vec_env(env), make_vec_env("CartPole-v1", 3)
    ours.seed(7)
    theirs.seed(7)
    assert transitions(ours, 30) == transitions(theirs, 30)


def test_reset_options_reach_the_env_once():
    venv = as_vec_env(gym.make_vec("CartPole-v1", 2))
    venv.set_options({"low": 0.01, "high": 0.01})
    assert venv.reset() == pytest.approx(0.01)
    assert venv.reset() != pytest.approx(0.01)
    venv.set_options([{"low": 0.01}, {"low": 0.02}])
    with pytest.raises(ValueError, match="same reset options"):
        venv.reset()


def test_a_same_step_env_without_final_observations_is_refused():
    env = NativeCounters()
    env.metadata["autoreset_mode"] = AutoresetMode.SAME_STEP
    with pytest.raises(ValueError, match="final_obs"):
        transitions(as_vec_env(env))


@pytest.mark.parametrize("kind", ["sync", "async"])
def test_attributes_and_methods_are_those_of_the_single_envs(kind):
    venv = as_vec_env(KINDS[kind](AutoresetMode.NEXT_STEP))
    try:
        with pytest.raises(AttributeError, match="missing"):
            venv.get_attr("missing")
        with pytest.raises(AttributeError, match="missing"):
            venv.env_method("missing")
        venv.set_attr("length", 9, indices=1)
        assert venv.get_attr("length") == [2, 9, 5]
        assert venv.env_method("lengthen", steps=1) == [3, 10, 6]
    finally:
        venv.close()


def test_a_native_env_is_addressed_as_a_whole():
    env = gym.make_vec("CartPole-v1", 2)
    venv = as_vec_env(wrappers.RecordEpisodeStatistics(env))
    venv.set_attr("gravity", 1.6)
    assert env.gravity == 1.6
    assert venv.get_attr("gravity") == [1.6, 1.6]
    with pytest.raises(ValueError, match="as a whole"):
        venv.set_attr("gravity", 3.7, indices=0)


@every_mode
@pytest.mark.parametrize("kind", ["sync", "native"])
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_training_and_evaluation_see_whole_episodes(algorithm, kind, mode):
    model = tiny(algorithm, KINDS[kind](mode)).learn(30)
    true = {(length * (length + 1) / 2, length) for length in LENGTHS}
    assert {(episode["r"], episode["l"]) for episode in model.ep_info_buffer} == true
    scores = evaluate_policy(model, model.get_env(), 9, return_episode_rewards=True)
    assert sorted(zip(*scores, strict=True)) == sorted([*true] * 3)
