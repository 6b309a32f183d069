import itertools

import gymnasium as gym
import optuna
import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from pg_plugins import A2C
from pg_plugins.runs.settings import Settings
from pg_plugins.tuning import PruningCallback, callbacks
from pg_plugins.tuning.callbacks import CurveCallback
from pg_plugins.tuning.envs import Envs
from tests.tuning.toys import Bandit


class CountsUpdates(CurveCallback):
    def _mean_return(self):
        return self.model._n_updates


@pytest.mark.parametrize(
    ("steps", "n_steps", "updates"),
    [(100, 10, [2, 5, 7, 10]), (100, 60, [0, 0, 1, 2]), (1, 10, [0, 0, 0, 1])],
)
def test_a_point_scores_the_policy_that_its_steps_had_paid_for(steps, n_steps, updates):
    callback = CountsUpdates(Bandit(), evaluations=4)
    A2C("MlpPolicy", Bandit(), n_steps=n_steps).learn(steps, callback)
    assert callback.curve == updates


def test_a_curve_against_time_counts_training_alone(monkeypatch):
    ticks, now = itertools.count(1), [0]

    def tick(env):
        now[0] = next(ticks)

    monkeypatch.setattr(callbacks, "time", type("Clock", (), {"perf_counter": lambda: now[0]}))
    callback = CurveCallback(Bandit(on_step=tick), evaluations=4, episodes=5, seconds=40)
    model = A2C("MlpPolicy", Bandit(on_step=tick)).learn(1000, callback)
    assert (model.num_timesteps, len(callback.curve)) == (40, 4)


def test_evaluation_does_not_change_training():
    def weights(callback):
        model = A2C("MlpPolicy", "CartPole-v1", seed=0, normalize_observations=True)
        return model.learn(100, callback).policy.parameters_to_vector()

    assert (weights(CurveCallback(make_vec_env("CartPole-v1", 2))) == weights(None)).all()


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(("episodes", "lengths"), [(3, [1, 2, 3]), (18, 2 * [*range(1, 10)])])
def test_an_evaluation_simulates_its_episodes_and_no_more(nested, episodes, lengths):
    steps = []

    class AsLongAsItsSeed(Bandit):
        def reset(self, **options):
            self.steps = 0
            return super().reset(**options)

        def step(self, action):
            steps.append(action)
            return super().step(action)[0], 1.0, self.steps == self.np_random_seed, False, {}

    def factory():
        space = gym.spaces.Dict(a=gym.spaces.Dict(b=Bandit.observation_space))
        env = AsLongAsItsSeed()
        nest = gym.wrappers.TransformObservation(env, lambda x: {"a": {"b": x}}, space)
        return nest if nested else env

    model = A2C("MultiInputPolicy" if nested else "MlpPolicy", factory())
    with Envs(Settings("a2c", ""), factory).for_evaluation(episodes) as env:
        callback = CurveCallback(env, episodes=episodes, seed=1)
        callback.init_callback(model)
        assert [callback._mean_return() for _ in range(2)] == 2 * [sum(lengths) / episodes]
    assert len(steps) == 2 * sum(lengths)


def test_vec_normalize_is_copied_and_frozen():
    env, own = (VecNormalize(make_vec_env("CartPole-v1")) for _ in range(2))
    A2C("MlpPolicy", env, seed=0).learn(50, CurveCallback(own, 2, 2))
    assert own.obs_rms.count == env.obs_rms.count == pytest.approx(51, abs=0.01)


@pytest.mark.parametrize(("lower", "state", "steps"), [(5, "PRUNED", [1]), (0, "COMPLETE", [1, 2])])
def test_pruning_in_the_users_own_objective(lower, state, steps):
    def objective(trial):
        callback = PruningCallback(trial, Bandit(), evaluations=2)
        A2C("MlpPolicy", Bandit()).learn(20, callback)
        return callback.curve[-1]

    study = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(lower=lower))
    study.optimize(objective, 1)
    assert (study.trials[0].state.name, list(study.trials[0].intermediate_values)) == (state, steps)


def test_the_callback_takes_a_gymnasium_vector_env_as_it_takes_a_vec_env():
    def curve(env):
        callback = PruningCallback(optuna.create_study().ask(), env, evaluations=2, episodes=2)
        A2C("MlpPolicy", "CartPole-v1", seed=0).learn(20, callback)
        return callback.curve

    vector = gym.make_vec("CartPole-v1", 2, vectorization_mode="sync")
    assert curve(vector) == curve(make_vec_env("CartPole-v1", 2))
