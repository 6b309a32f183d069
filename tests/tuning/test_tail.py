"""The objective `tail`, and what a verdict says of single seeds. Values are worked out on paper."""

import math

import gymnasium as gym
import pytest

from pg_plugins import A2C
from pg_plugins.reports.statistics import lower_tail
from pg_plugins.runs.settings import Settings
from pg_plugins.runs.yaml_data import read_yaml
from pg_plugins.tuning import tune
from pg_plugins.tuning.envs import Envs
from pg_plugins.tuning.plan import StudyPlan
from pg_plugins.tuning.tasks import Tasks
from pg_plugins.tuning.verdict import Dependability
from tests.tuning.toys import TINY, Bandit, search, states

STEADY, ERRATIC = 0.99, 0.9  # Values of gamma. The second is better on most seeds.
FINALS = {
    "search": {STEADY: [5, 6, 4, 7, 8], ERRATIC: [9, 9, 1, 9, 3]},
    "final": {STEADY: [5, 6, 4, 7, 8], ERRATIC: [9, 0, 9, 9, 8]},
    "test": {STEADY: [8, 2, 6, 5, 7], ERRATIC: [9, 9, 9, 9, 9]},
}
FIXED = {"learning_rate": 0.1, "gae_lambda": 1, "max_grad_norm": 1, "ent_coef": 0}
FIXED |= {f"normalize_{name}": False for name in ("advantage", "rewards", "observations")}
STUDY = TINY | FIXED | {"policy": "LinearPolicy", "space": {"gamma": [STEADY, ERRATIC]}}
STUDY |= {"objective": "tail", "seeds": 5, "finalists": 2, "finalist_seeds": 5, "test_seeds": 5}
STUDY |= {"trials": 2, "sampler": "bruteforce", "pruner": "none"}

pytestmark = pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")


def plan(**keys):
    return StudyPlan.from_settings(Settings.from_data({"algo": "a2c", "env": ""} | keys))


@pytest.fixture
def known_curves(monkeypatch):
    """Each run's curve starts at -50 and ends as `FINALS` says."""
    seeds = {stage: plan(**STUDY).run_seeds(stage) for stage in FINALS}
    model = A2C("MlpPolicy", Bandit())

    def looked_up(self, settings, on_point=None):
        [stage] = (stage for stage in seeds if settings.seed in seeds[stage])
        curve = [-50, FINALS[stage][settings.arguments["gamma"]][seeds[stage].index(settings.seed)]]
        for length in (1, 2) if on_point else ():
            on_point(curve[:length])
        return model, curve

    monkeypatch.setattr(Tasks, "_train", looked_up)


@pytest.mark.parametrize(
    ("scores", "tail"),
    [([7], 7), ([9, 2, 5, 4], 2), ([9, 2, 5, 4, 8], 3), ([500] * 9 + [20, 500, 200], 240)],
)
def test_the_tail_is_the_mean_of_the_worst_quarter(scores, tail):
    assert lower_tail(scores) == tail


@pytest.mark.usefixtures("known_curves", "no_figures")
def test_the_steady_settings_win_and_the_verdict_shows_their_worst_seed(tmp_path):
    result = tune("a2c", Bandit, out=tmp_path, solved_at=6, progress=False, **STUDY)
    steady, erratic = result.study.trials
    assert steady.intermediate_values == {1: 5, 2: 5, 3: 4, 4: 4, 5: 4.5}
    assert erratic.intermediate_values == {1: 9, 2: 9, 3: 1, 4: 1, 5: 2}
    assert (steady.value, erratic.value, result.best_arguments["gamma"]) == (4.5, 2, STEADY)

    saved = read_yaml(result.folder.verdict)
    assert (saved["tuned"]["value"], saved["solved_at"]) == (3.5, 6)
    assert saved["dependability"]["tuned"] == {"worst": 2, "solved": 3}
    assert "Solved (6 or more)\n  tuned     2            3 of 5\n" in str(result.verdict)
    html = result.folder.report.read_text()
    assert "<td>2</td><td>3 of 5</td>" in html
    assert "<td>0</td><td>4.5</td><td>4.5</td></tr><tr><td>1</td><td>2</td><td>4</td>" in html


@pytest.mark.usefixtures("known_curves")
@pytest.mark.parametrize(
    "pruner",  # The second has its rungs after one seed and after three.
    [{"name": "threshold", "lower": 3}, {"name": "successivehalving", "reduction_factor": 3}],
)
def test_a_trial_is_pruned_for_a_bad_seed_and_not_for_a_slow_start(tmp_path, pruner):
    study = search(tmp_path, **STUDY | {"pruner": pruner})
    assert states(study) == ["COMPLETE", "PRUNED"]
    assert study.trials[1].last_step == 3


def test_the_tail_has_more_seeds_by_default_and_one_report_for_each():
    tail = plan(objective="tail", test_seeds=7)
    assert (tail.seeds, tail.finalist_seeds, tail.test_seeds) == (4, 12, 7)
    with pytest.warns(UserWarning, match="never prune a trial: seeds must be at least 2"):
        plan(objective="tail", seeds=1, pruner="hyperband")


def test_only_the_end_of_a_run_counts_and_one_that_diverged_solves_nothing():
    assert Dependability.from_curves([[9, 4], [0, 5], [0, 6]], 5) == Dependability(4, 2)
    assert Dependability.from_curves([[9], None], -1e9).texts(2) == ("diverged", "1 of 2")
    assert Dependability.from_curves([[9]], None).texts(1) == ("9", "unknown")


@pytest.mark.parametrize(
    ("given", "threshold"),
    [
        ({}, 475),
        ({"eval_env": "Acrobot-v1"}, -100),
        ({"eval_env": "Pendulum-v1"}, None),
        ({"factory": lambda: gym.make_vec("Acrobot-v1", 2)}, -100),
        ({"factory": Bandit}, None),
    ],
)
def test_the_threshold_is_that_of_the_env_that_scores(given, threshold):
    assert Envs(Settings("a2c", "CartPole-v1"), **given).reward_threshold() == threshold


@pytest.mark.parametrize(
    ("keys", "solved_at"), [({}, 475), ({"solved_at": 0}, 0), ({"metric": "terminal"}, None)]
)
def test_the_envs_threshold_gives_way_to_the_users_and_to_a_metric(monkeypatch, keys, solved_at):
    monkeypatch.setattr(Tasks, "_check_scoring", lambda *arguments: None)
    study = plan(env="CartPole-v1", **keys)
    assert Tasks(study, Envs(study.settings), None).inspect()[-1] == solved_at


@pytest.mark.parametrize("value", ["high", True, math.nan, [1]])
def test_a_threshold_must_be_a_number(value):
    with pytest.raises(ValueError, match="solved_at must be a number"):
        plan(solved_at=value)
