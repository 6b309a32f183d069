import argparse
import math
import re
from contextlib import chdir
from functools import partial

import optuna
import pytest
import torch
import yaml
from torch import nn

from pg_plugins import PPO
from pg_plugins.cli import main
from pg_plugins.runs.settings import Settings
from pg_plugins.tuning import session, tune
from pg_plugins.tuning.plan import EVALUATION_OFFSET, StudyPlan
from pg_plugins.tuning.zoo import zoo_config
from tests.tuning.toys import TINY, Bandit, counted, load, storage_in

STUDY = """
algo: ppo
env: CartPole-v1
steps: 128
n_steps: 32
seeds: 1
episodes: 2
pruner: median
finalists: 2
finalist_seeds: 1
test_seeds: 2
space:
  n_epochs: {low: 1, high: 2}
  learning_rate: [lin_1e-3, 3e-3]
"""


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    with chdir(folder := tmp_path_factory.mktemp("cli")):
        (folder / "study.yaml").write_text(STUDY)
        with pytest.warns(UserWarning, match="can never prune"):  # So all five trials complete.
            assert main(["tune", "--config", "study.yaml", "--trials", "5", "--out", "out"]) == 0
    return folder / "out"


def test_train_repeats_the_best_model_from_best_yaml(out, tmp_path):
    assert counted(load(out)) == 5
    assert main(["train", "--config", str(out / "best.yaml"), "--out", str(tmp_path)]) == 0
    best, again = (PPO.load(f / "model.zip").policy.parameters_to_vector() for f in (out, tmp_path))
    assert (best == again).all()


def test_evaluate_takes_a_studys_folder(out, capsys):
    assert main(["evaluate", str(out), "--episodes", "1"]) == 0
    assert "Mean return" in capsys.readouterr().out


def test_the_report_is_whole_and_self_contained(out):
    html = (out / "report.html").read_text()
    sources = re.findall(r'(?:src|href)="([^,"]*)', html)
    assert sources == ["data:image/svg+xml;base64"] * 5
    assert "Too few test seeds" in html


def test_the_dashboard_reads_the_study(out):
    dashboard = pytest.importorskip("optuna_dashboard")
    request = {"REQUEST_METHOD": "GET", "PATH_INFO": "/api/studies/1"}
    app = dashboard.wsgi(storage_in(out))
    body = b"".join(app(request, lambda *arguments: None))
    assert len(yaml.safe_load(body)["trials"]) == 5


def test_the_zoo_builds_the_exported_model(tmp_path):
    zoo = pytest.importorskip("rl_zoo3.exp_manager")
    settings = Settings.from_data(
        {"algo": "ppo", "env": "CartPole-v1", "policy": "MlpPolicy", "n_envs": 2}
        | {"learning_rate": "lin_1e-5", "gamma": 0.9, "normalize_rewards": True}
        | {"policy_kwargs": {"net_arch": [8], "activation_fn": "relu", "optimizer_class": "sgd"}}
    )
    (config := tmp_path / "zoo.yaml").write_text(yaml.safe_dump(zoo_config(settings)))
    model, _ = zoo.ExperimentManager(
        argparse.Namespace(), "ppo", "CartPole-v1", str(tmp_path), config=str(config), verbose=0
    ).setup_experiment()
    assert (model.n_envs, model.gamma, model.lr_schedule(0.5)) == (2, 0.9, 5e-6)
    assert (model.policy.net_arch, model.policy.activation_fn) == ([8], nn.ReLU)
    assert type(model.policy.optimizer).__name__ == "SGD"
    assert (model.env.norm_obs, model.env.norm_reward) == (False, True)


@pytest.mark.usefixtures("no_report")
def test_tuning_finds_a_real_gain_and_a_rerun_repeats_no_work(tmp_path):
    def factory():
        with (tmp_path / "envs").open("a") as file:
            file.write(".")
        return Bandit()

    # One step of the default size cannot overturn an unlucky start. Larger ones can.
    keys = TINY | {"trials": 3, "test_seeds": 12, "finalist_seeds": 4, "finalists": 3}
    keys |= {"policy_kwargs": {"ortho_init": False}, "policy": "LinearPolicy"}
    keys["space"] = {"learning_rate": {"low": 7e-4, "high": 1}}
    result = tune("a2c", factory, out=tmp_path, workers=2, **keys)
    assert result.verdict.tuned.value == 4 > result.verdict.defaults.value
    assert result.best_arguments["learning_rate"] == result.best_model.learning_rate > 7e-4
    assert yaml.safe_load(result.folder.best.read_text())["env"] is None

    (tmp_path / "envs").unlink()
    assert tune("a2c", factory, out=tmp_path, **keys).verdict == result.verdict
    assert (tmp_path / "envs").read_text() == "....."  # The plan's check, and the best model.


def test_the_defaults_reach_the_finals_though_their_trial_was_pruned(tmp_path, monkeypatch):
    class PrunesTheFirst(optuna.pruners.BasePruner):
        def prune(self, study, trial):
            return trial.number == 0

    def numbers(study, plan, findings, env):
        return str(sorted(trial.number for trial, _ in findings.finalists))

    monkeypatch.setattr(session, "report_html", numbers)
    result = tune("a2c", Bandit, out=tmp_path, trials=2, pruner=PrunesTheFirst(), **TINY)
    assert result.folder.report.read_text() == "[0, 1]"


def test_each_stage_is_scored_on_its_own_seeds_and_text_stays_text(tmp_path):
    keys = TINY | {"trials": 1, "finalist_seeds": 2, "test_seeds": 5}
    plan = StudyPlan.from_settings(Settings.from_data({"algo": "a2c", "env": ""} | keys))
    pay = {"search": [100], "final": [10, 20], "test": [1, 2, 3, 7, math.nan]}
    by_seed = {
        seed + EVALUATION_OFFSET: value
        for stage, values in pay.items()
        for seed, value in zip(plan.run_seeds(stage), values, strict=True)
    }

    class PaysBySeed(Bandit):
        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, by_seed.get(self.np_random_seed, 0) / 4, *rest

        def __str__(self):
            return "<script>alert(1)</script>"

    result = tune("a2c", PaysBySeed, out=tmp_path, **keys)
    assert result.study.best_value == 100
    assert result.best_settings.seed == plan.run_seeds("final")[1]
    assert result.verdict.tuned.value == 2  # The diverged run counts as the worst: 1, 1, 2, 3, 7.
    html = result.folder.report.read_text()
    assert "<td>100</td><td>15</td>" in html
    assert "<script>" not in html


@pytest.mark.usefixtures("no_report")
def test_a_class_is_taken_if_best_yaml_can_name_it(tmp_path):
    run = partial(tune, "a2c", Bandit, out=tmp_path, trials=1, **TINY)
    with pytest.raises(ValueError, match="plain data, with classes by name"):
        run(policy_kwargs={"optimizer_kwargs": {"eps": torch.tensor(1e-5)}})
    result = run(policy_kwargs={"activation_fn": nn.ReLU})
    assert result.best_model.policy.activation_fn is nn.ReLU
    assert "activation_fn: ReLU" in result.folder.best.read_text()


@pytest.mark.usefixtures("no_report")
def test_a_study_against_time_exports_the_steps_that_fitted(tmp_path):
    keys = TINY | {"trials": 1, "steps": 10**9, "objective": "time", "seconds": 0.05}
    result = tune("a2c", "TuningBandit-v0", out=tmp_path, **keys)
    assert result.best_settings.steps == result.best_model.num_timesteps < 10**9
