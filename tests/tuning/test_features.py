"""Studies of models with masks, memory and mixed actions."""

import gymnasium as gym
import optuna
import pytest

from pg_plugins import PPO
from pg_plugins.runs.evaluation import evaluate
from pg_plugins.runs.settings import read_settings
from pg_plugins.runs.yaml_data import read_yaml
from pg_plugins.tuning import PruningCallback, tune
from tests.cli.helpers import Gates
from tests.tuning.toys import TINY


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize(
    ("algo", "env", "fixed", "policy"),
    [
        ("maskableppo", "CliGates-v0", {}, "MlpPolicy"),
        (
            "ppo_lstm",
            "CliCrane-v0",
            {"use_masking": True, "distribution": "beta", "actor_keys": ["seen"]},
            "MultiInputLstmPolicy",
        ),
    ],
)
def test_every_score_of_a_study_is_of_legal_actions(tmp_path, algo, env, fixed, policy):
    small = TINY | {"batch_size": 16, "n_epochs": 1, "trials": 2, "episodes": 4}
    result = tune(algo, env, out=tmp_path, progress=False, **small, **fixed)
    assert [trial.value for trial in result.study.trials] == [5, 5]
    best = read_settings(tmp_path / "best.yaml")
    assert evaluate(tmp_path / "model.zip", best).mean_return == 5
    assert read_yaml(tmp_path / "zoo.yaml")[env].items() >= (fixed | {"policy": policy}).items()


def test_an_env_without_masks_is_refused_before_the_first_trial(tmp_path):
    with pytest.raises(ValueError, match=r"no `action_masks\(\)` method"):
        tune("maskableppo", "CartPole-v1", out=tmp_path, progress=False, batch_size=16, **TINY)


def test_the_pruning_callback_passes_on_masks_and_memory():
    small = {"n_steps": 8, "batch_size": 8, "policy_kwargs": {"lstm_hidden_size": 4}}
    model = PPO("MlpLstmPolicy", Gates(), use_masking=True, seed=0, **small)
    callback = PruningCallback(optuna.create_study().ask(), gym.make("CliGates-v0"), 2, 2)
    model.learn(16, callback)
    assert callback.curve == [5, 5]
