"""Studies on envs that are unlike Gymnasium's own."""

from types import SimpleNamespace

import numpy as np
import optuna
import pytest

from pg_plugins import A2C
from pg_plugins.runs.settings import Settings
from pg_plugins.tuning import PruningCallback, tune
from pg_plugins.tuning.plan import StudyPlan
from tests.sb3.envs.toys import Pool
from tests.tuning.toys import TINY, Bandit, search

POOL_RETURN = (3 + 6 + 15) / 3  # The mean of one episode from each of its envs.
LATE = TINY | {"trials": 1, "seed": 292}  # Its seeds start just short of 2**31.


def test_a_study_scores_whole_episodes_of_an_envpool_env(tmp_path):
    assert search(tmp_path, Pool, trials=1, episodes=3).best_value == POOL_RETURN


def test_the_callback_scores_whole_episodes_of_an_envpool_env():
    callback = PruningCallback(optuna.create_study().ask(), Pool(), evaluations=2, episodes=3)
    A2C("MlpPolicy", Pool(), seed=0, trace=False).learn(30, callback)
    assert callback.curve == [POOL_RETURN] * 2


def test_a_single_env_may_have_a_spec_of_another_kind(tmp_path):
    class Odd(Bandit):
        spec = SimpleNamespace(config={})

    assert search(tmp_path, Odd, trials=1).user_attrs["identity"]["env"] == "<Odd>"


class Narrow(Bandit):
    def reset(self, *, seed=None, options=None):
        assert seed is None or 0 <= seed < 2**31
        return super().reset(seed=seed)


@pytest.mark.usefixtures("no_report")
def test_every_seed_of_a_study_fits_a_signed_32_bit_int(tmp_path):
    plan = StudyPlan(
        Settings("a2c", "", seed=292), seeds=1000, finalist_seeds=1000, test_seeds=1000
    )
    assert max(plan.wide_seeds("test")) >= 2**31
    seeds = sorted(seed for stage in ("search", "final", "test") for seed in plan.run_seeds(stage))
    assert seeds[-1] + 2**15 <= 2**31
    assert min(np.diff(seeds)) >= 2**15 - 1
    assert tune("a2c", Narrow, out=tmp_path, progress=False, **LATE).best_model.num_timesteps == 32


@pytest.mark.usefixtures("no_report")
def test_a_stored_study_keeps_the_wide_seeds_of_its_finished_runs(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(StudyPlan, "run_seeds", StudyPlan.wide_seeds)
        stored = tune("a2c", Bandit, out=tmp_path, progress=False, **LATE)
    runs = stored.study.user_attrs
    resumed = tune("a2c", Bandit, out=tmp_path, progress=False, **LATE)
    assert resumed.study.user_attrs == runs
    assert resumed.best_settings.seed == stored.best_settings.seed >= 2**31
