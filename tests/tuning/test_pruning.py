import math
import warnings

import optuna
import pytest
from optuna import pruners

from pg_plugins.runs.settings import Settings
from pg_plugins.tuning import PruningCallback
from pg_plugins.tuning.plan import StudyPlan
from pg_plugins.tuning.pruning import earliest_pruning
from tests.tuning.toys import Bandit

pytestmark = pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")


def pruned_at(pruner, peers):
    """The report at which Optuna stops a trial that loses ever more to its `peers`, if it does."""
    study = optuna.create_study(direction="maximize", pruner=pruner, study_name="study")
    for sign in [1] * peers + [-1]:
        trial = study.ask()
        for step in range(1, 10):
            trial.report(sign * step, step)
            if trial.should_prune() and sign < 0:
                return step
        study.tell(trial, sign)
    return math.inf


@pytest.mark.parametrize(
    "make",
    [
        lambda: pruners.MedianPruner(),
        lambda: pruners.MedianPruner(0, n_warmup_steps=3, interval_steps=2),
        lambda: pruners.PercentilePruner(25, 1, interval_steps=4, n_min_trials=3),
        lambda: pruners.ThresholdPruner(lower=0, n_warmup_steps=4),
        lambda: pruners.SuccessiveHalvingPruner(),
        lambda: pruners.SuccessiveHalvingPruner(2, 2, min_early_stopping_rate=2),
        lambda: pruners.SuccessiveHalvingPruner(3, bootstrap_count=1),
        lambda: pruners.HyperbandPruner(4, 9),
        lambda: pruners.HyperbandPruner(4, 3),
        lambda: pruners.WilcoxonPruner(),
        lambda: pruners.WilcoxonPruner(p_threshold=0.125),
        lambda: pruners.WilcoxonPruner(p_threshold=0.9),
        lambda: pruners.WilcoxonPruner(n_startup_steps=6),
        lambda: pruners.WilcoxonPruner(p_threshold=0),
        lambda: pruners.PatientPruner(None, 3),
        lambda: pruners.PatientPruner(pruners.MedianPruner(2, 6), 1),
    ],
)
def test_the_earliest_pruning_is_where_optuna_stops_a_hopeless_trial(make):
    report, trial = earliest_pruning(make())
    assert pruned_at(make(), trial - 1) == report
    assert trial == 1 or pruned_at(make(), trial - 2) == math.inf


def plan(**keys):
    return StudyPlan.from_settings(Settings.from_data({"algo": "a2c", "env": ""} | keys))


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"pruner": "wilcoxon", "seeds": 4}, "seeds must be at least 5, not 4"),
        ({"pruner": "median", "trials": 5}, "trials must be at least 6, not 5"),
        ({"pruner": "hyperband", "seeds": 1, "evaluations": 1}, "evaluations must be at least 2"),
        ({"pruner": pruners.MedianPruner(n_warmup_steps=10)}, "at least 11, not 10"),
        ({"pruner": {"name": "hyperband", "min_resource": 1000}}, "its own options"),
    ],
)
def test_a_pruner_that_can_never_prune_is_warned_of(keys, cause):
    with pytest.warns(UserWarning, match=f"can never prune.*{cause}"):
        plan(**keys)


@pytest.mark.parametrize(
    "keys",
    [
        {"pruner": "wilcoxon", "seeds": 5},
        {"pruner": "median", "trials": 6},
        {"pruner": "none", "seeds": 1, "evaluations": 1},
        {"trials": 1, "seeds": 1, "evaluations": 1},
    ],
)
def test_a_pruner_that_can_prune_or_that_nobody_asked_for_is_not(keys):
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
        plan(**keys)
    assert not caught


def test_the_callback_warns_too():
    trial = optuna.create_study(pruner=pruners.WilcoxonPruner()).ask()
    with pytest.warns(UserWarning, match="evaluations must be at least 5, not 4"):
        PruningCallback(trial, Bandit(), evaluations=4)
