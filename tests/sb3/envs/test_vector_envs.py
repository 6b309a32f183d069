import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.wrappers import vector as wrappers
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from pg_plugins.sb3.envs import as_vec_env
from tests.sb3.envs.toys import (
    ALGORITHMS,
    LENGTHS,
    TRUE_TRANSITIONS,
    Counter,
    NativeCounters,
    Pool,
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


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_wrapper_that_writes_into_the_actions_changes_nothing_that_is_learnt(algorithm):
    swap = {"func": lambda action: 1 - action, "action_space": gym.spaces.Discrete(2)}
    single = gym.wrappers.TransformAction
    each = gym.make_vec("CartPole-v1", 2, "sync", wrappers=[lambda env: single(env, **swap)])
    whole = gym.make_vec("CartPole-v1", 2, "sync")
    whole = wrappers.VectorizeTransformAction(whole, single, **swap)
    expected, found = (tiny(algorithm, env).learn(12).rollout_buffer for env in (each, whole))
    np.testing.assert_array_equal(found.actions, expected.actions)
    np.testing.assert_array_equal(found.observations, expected.observations)


@every_mode
def test_what_a_step_returned_outlasts_the_envs_arrays(mode):
    class Thrifty(NativeCounters):
        def reset(self, **options):
            self.rewards[:] = 0
            return super().reset(**options)

        def step(self, actions):
            state, self.rewards[:], *ends, info = super().step(actions)
            if "final_obs" in info:
                self.finals[:], info["final_obs"] = info["final_obs"], list(self.finals)
            return state, self.rewards, *ends, info | {"state": state}

    env = Thrifty(mode)
    env.rewards, env.finals = np.zeros(3), np.zeros((3, 2))
    venv = as_vec_env(env)
    venv.reset()
    first, second, *_ = (venv.step(np.zeros(3, dtype=int)) for _ in range(4))
    assert first[3][0]["state"].tolist() == [1, 1]
    assert second[1].tolist() == [2, 2, 2]
    assert second[3][0]["terminal_observation"].tolist() == [1, 2]


@every_mode
@pytest.mark.parametrize("written", AutoresetMode)
@pytest.mark.parametrize("kind", ["sync", "native", "wrapped"])
def test_another_envs_mode_in_shared_metadata_is_not_believed(monkeypatch, kind, mode, written):
    env = sync(mode) if kind == "sync" else NativeCounters(mode)
    del env.metadata
    monkeypatch.setattr(VectorEnv, "metadata", {"autoreset_mode": written})
    env = wrappers.TransformReward(env, lambda r: r) if kind == "wrapped" else env
    assert transitions(as_vec_env(env)) == TRUE_TRANSITIONS


@pytest.mark.parametrize("written", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_an_env_with_no_record_of_its_mode_shows_it_when_an_episode_ends(
    monkeypatch, mode, written
):
    env = type("Silent", (NativeCounters,), {"mode": mode})(mode)
    del env.metadata, env.mode
    monkeypatch.setattr(VectorEnv, "metadata", {"autoreset_mode": written})
    assert transitions(as_vec_env(env)) == TRUE_TRANSITIONS


def test_a_wrapper_may_change_the_mode():
    class ResetsAtOnce(VectorWrapper):
        def step(self, actions):
            final, rewards, terminated, truncated, info = self.env.step(actions)
            first, over = final, terminated | truncated
            if over.any():
                first, _ = self.env.reset(options={"reset_mask": over})
            return first, rewards, terminated, truncated, info | {"final_obs": final}

    env = ResetsAtOnce(sync(AutoresetMode.DISABLED))
    env.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
    assert transitions(as_vec_env(env)) == TRUE_TRANSITIONS


def test_a_batch_that_is_also_an_env_is_taken_as_a_batch():
    venv = as_vec_env(Pool())
    assert transitions(venv) == TRUE_TRANSITIONS
    with pytest.raises(ValueError, match="Pool can only be addressed as a whole"):
        venv.set_attr("mode", None, indices=0)


def test_the_seeds_of_a_vector_env_fit_a_signed_32_bit_int(monkeypatch):
    venv = as_vec_env(NativeCounters())
    assert venv.seed(2**31 - 3) == [2**31 - 3, 2**31 - 2, 2**31 - 1]
    assert venv.seed(2**31 - 2) == [0, 1, 2]
    monkeypatch.setattr(np.random, "randint", lambda *_, **__: 2**32 - 10)
    assert venv.seed() == [2**31 - 8, 2**31 - 7, 2**31 - 6]
