import math
import sys

import gymnasium as gym
import optuna
import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from pg_plugins.runs.settings import Settings
from pg_plugins.tuning import RunFailed
from pg_plugins.tuning.plan import StudyPlan
from tests.tuning.toys import Bandit, counted, in_run, load, search, states


def test_the_trials_do_not_depend_on_the_number_of_workers(tmp_path):
    one, many = (
        search(tmp_path / str(n), workers=n, trials=5, sampler="random", pruner="none")
        for n in (1, 4)
    )
    assert states(many) == ["COMPLETE"] * 5
    assert [(t.params, t.value) for t in one.trials] == [(t.params, t.value) for t in many.trials]
    assert one.trials[0].user_attrs["arguments"]["learning_rate"] == 7e-4


def test_a_larger_total_carries_on_with_new_draws(tmp_path):
    before = search(tmp_path, trials=2).trials
    study = search(tmp_path, trials=4)
    assert study.trials[:2] == before
    assert len({trial.params["learning_rate"] for trial in study.trials}) == counted(study) == 4


@pytest.mark.filterwarnings("ignore:Heartbeat of storage")
def test_the_last_trial_goes_to_the_command_that_asked_first(tmp_path, monkeypatch):
    rival, ask = search(tmp_path, trials=1), optuna.Study.ask

    def beaten_to_it(study):
        rival.tell(ask(rival), 0.0)
        return ask(study)

    monkeypatch.setattr(optuna.Study, "ask", beaten_to_it)
    assert states(search(tmp_path, trials=2)) == ["COMPLETE", "COMPLETE", "FAIL"]


def rising():
    """Evaluation env number n pays n at its first evaluation, and 10 n at its second."""
    made = []

    class Rising(Bandit):
        def reset(self, *, seed=None, options=None):
            if seed is not None:
                made.append(seed)
                self.pay = (len(set(made)) // 2) * 10 ** (made.count(seed) - 1) / 4
            return super().reset(seed=seed)

        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, self.pay, *rest

    return Rising


@pytest.mark.parametrize(
    ("keys", "reports"),
    [
        ({"objective": "final"}, [1, 10, (10 + 2) / 2, (10 + 20) / 2]),
        ({"objective": "auc"}, [1, 5.5, (5.5 + 2) / 2, (5.5 + 11) / 2]),
    ],
)
def test_a_trial_scores_the_mean_of_its_seeds(tmp_path, keys, reports):
    [trial] = search(tmp_path, rising(), trials=1, seeds=2, **keys).trials
    assert trial.intermediate_values == dict(enumerate(reports, start=1))
    assert trial.value == reports[-1]


@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
def test_wilcoxon_is_given_one_result_for_each_seed(tmp_path):
    with pytest.warns(UserWarning, match="seeds must be at least 5"):
        [trial] = search(tmp_path, rising(), trials=1, seeds=2, pruner="wilcoxon").trials
    assert trial.intermediate_values == {1: 10, 2: 20}


def test_pruned_trials_count_and_stop_early(tmp_path):
    study = search(tmp_path, trials=2, pruner={"name": "threshold", "lower": 5})
    assert states(study) == ["PRUNED"] * 2
    assert list(study.trials[1].intermediate_values) == [1]


@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
def test_a_sampler_may_run_out(tmp_path):
    keys = {"one_minus_gamma": [0.01], "gae_lambda": [1.0], "learning_rate": [7e-4, 0.1]}
    fixed = {"max_grad_norm": 1, "ent_coef": 0, "policy": "LinearPolicy"}
    fixed |= {f"normalize_{name}": False for name in ("advantage", "rewards", "observations")}
    sampler = optuna.samplers.BruteForceSampler()
    assert counted(search(tmp_path, trials=9, sampler=sampler, space=keys, **fixed)) == 2


@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
@pytest.mark.parametrize(
    ("keys", "package"),
    [
        ({"sampler": "cmaes"}, "cmaes"),
        ({"sampler": optuna.samplers.CmaEsSampler()}, "cmaes"),
        ({"sampler": "gp"}, "scipy"),
        ({"sampler": {"name": "qmc", "scramble": True}}, "scipy"),
        ({"pruner": "wilcoxon"}, "scipy"),
    ],
)
def test_a_missing_package_is_named_before_the_study_starts(tmp_path, monkeypatch, keys, package):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ValueError, match=f"pip install {package}"):
        search(tmp_path, trials=2, **keys)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("part", "step"), [("reward", 20), ("observation", 2)])
def test_a_diverged_trial_is_recorded_and_the_study_goes_on(tmp_path, part, step):
    class BlowsUpOnce(Bandit):
        def step(self, action):
            observation, reward, *rest = super().step(action)
            evaluating = self.np_random_seed != training_seed
            due = self.steps == step and evaluating == (part == "observation")
            if due and not (tmp_path / "done").exists():
                (tmp_path / "done").touch()
                if evaluating:
                    return observation * math.nan, reward, *rest
                return observation, math.nan, *rest
            return observation, reward, *rest

    [training_seed] = StudyPlan(Settings("a2c", "", seed=0), seeds=1).run_seeds("search")
    study = search(tmp_path, BlowsUpOnce, trials=2)
    assert states(study) == ["PRUNED", "COMPLETE"]
    assert "NaN or infinit" in study.trials[0].user_attrs["diverged"]


def test_the_users_value_error_stops_the_study_and_its_trial_is_kept(tmp_path):
    def broken_physics():
        raise ValueError("negative mass")

    factory = in_run(2, tmp_path, broken_physics)
    with pytest.raises(RunFailed, match=r"(?s)in broken_physics.*ValueError: negative mass"):
        search(tmp_path, factory, trials=3)
    assert states(load(tmp_path)) == ["COMPLETE", "FAIL", "WAITING"]
    study = search(tmp_path, factory, trials=3)
    assert counted(study) == 3
    assert study.trials[2].params == study.trials[1].params


def test_the_defaults_come_first_after_their_retries_are_spent(tmp_path, monkeypatch):
    monkeypatch.setattr("pg_plugins.tuning.storage._MAX_RETRIES", 0)
    factory = in_run(1, tmp_path, lambda: 1 / 0)
    with pytest.raises(RunFailed):
        search(tmp_path, factory, trials=1)
    failed, complete = search(tmp_path, factory, trials=1).trials
    assert complete.params == failed.params


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """A folder with a study's storage and its `first` folder, and the keys that made it."""
    folder = tmp_path_factory.mktemp("stored")
    keys = {"factory": None, "trials": 1, "storage": f"sqlite:///{folder}/study.db"}
    search(folder / "first", **keys)
    return folder, keys


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"algo": "ppo", "batch_size": 16}, "algo is 'a2c', not 'ppo'"),
        ({"factory": None, "env": "CartPole-v1"}, "env is 'TuningBandit-v0', not 'CartPole-v1'"),
        ({"factory": lambda: gym.make("CartPole-v1")}, "env is .*CartPole"),
        ({"steps": 64}, "steps is 32, not 64"),
        ({"space": {"ent_coef": [0.0, 1.0]}}, r"space\[ent_coef\] is"),
    ],
)
def test_another_study_is_refused_in_the_folder_and_in_the_storage(stored, change, message):
    folder, keys = stored
    for out, advice in {"first": "--out", "second": "--name"}.items():
        with pytest.raises(ValueError, match=f"{message}.*{advice}"):
            search(folder / out, **keys | change)
    assert states(load(folder)) == ["COMPLETE"]


@pytest.mark.parametrize("name", ["model.zip", "study.yaml"])
def test_the_users_files_are_not_overwritten(tmp_path, name):
    (tmp_path / name).write_text("algo: a2c")
    with pytest.raises(ValueError, match=f"{name} would be overwritten"):
        search(tmp_path)


def test_a_studys_folder_is_not_overwritten_by_another_study_or_after_train(tmp_path):
    search(tmp_path, trials=1)
    (tmp_path / "model.zip").write_text("precious")
    for other in ({"name": "other"}, {"storage": f"sqlite:///{tmp_path}/other.db"}):
        with pytest.raises(ValueError, match="would be overwritten by a new study"):
            search(tmp_path, trials=1, **other)
    (tmp_path / "settings.yaml").write_text("seed: 0")
    with pytest.raises(ValueError, match=r"model\.zip would be overwritten"):
        search(tmp_path, trials=1)


@pytest.mark.parametrize(
    "factory",
    [
        lambda: gym.wrappers.NormalizeObservation(Bandit()),
        lambda: VecNormalize(make_vec_env(Bandit)),
    ],
)
def test_statistics_that_the_model_would_lose_are_refused(tmp_path, factory):
    with pytest.raises(ValueError, match="normalize_observations"):
        search(tmp_path, factory)
