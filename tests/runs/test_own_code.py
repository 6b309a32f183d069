"""What settings may name of the user's code, in runs and in studies."""

import multiprocessing
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import pytest
import yaml
from gymnasium.wrappers import TimeLimit

import pg_plugins
from pg_plugins.cli import main
from pg_plugins.runs.envs import make_envs
from pg_plugins.runs.models import build_model, completed, load_model
from pg_plugins.runs.named import by_name, named_class
from pg_plugins.runs.own_code import OwnCode
from pg_plugins.runs.settings import Settings, read_settings
from pg_plugins.tuning import session, tune
from tests.tuning.toys import TINY

OWN = {
    "algo": "mine.Patient",
    "env": "MineCorridor-v0",
    "policy": "mine.Policy",
    "policy_kwargs": {"features_extractor_class": "mine.Extractor", "activation_fn": "mine.Swish"},
    "loss_class": "mine.Loss",
    "advantage_class": "mine.Estimator",
    "learning_rate": "mine.halved",
    "env_wrapper": "mine.Scale",
    "frame_stack": 2,
    "patience": 7,
    "trace": False,
}
STUDY = TINY | {"trials": 1, "progress": False}


@pytest.fixture
def no_report(monkeypatch):
    monkeypatch.setattr(session, "report_html", lambda *_: "")


def test_every_part_may_be_the_users_and_loads_again(imported, tmp_path):
    settings = Settings.from_data(OWN)
    env = make_envs(settings)
    build_model(completed(settings, env.observation_space), env).learn(5).save(tmp_path / "m.zip")
    model = load_model(tmp_path / "m.zip", settings, env)
    parts = model, model.policy, model.policy.features_extractor, model.loss_module
    assert [type(part) for part in (*parts, model.advantage_module)] == [
        getattr(imported, name) for name in ("Patient", "Policy", "Extractor", "Loss", "Estimator")
    ]
    assert model.policy.activation_fn is imported.Swish
    assert (model.patience, model.gamma, model.lr_schedule(0.5)) == (7, 0.5, 0.25)

    del sys.modules["mine"]
    with pytest.raises(ValueError, match=r"add --import mine$"):
        load_model(tmp_path / "m.zip", Settings("a2c", ""), env)


@pytest.mark.parametrize(
    ("key", "name", "message"),
    [
        ("env_wrapper", "mine.rmtree", "defined in shutil"),
        ("env_wrapper", "mine.Monitor", "defined in stable_baselines3.common.monitor"),
        ("env_wrapper", "mine.os.system", "add --import mine.os"),
        ("env_wrapper", "os.system", "add --import os"),
        ("env_wrapper", "this.s", "add --import this"),
        ("env_wrapper", "mine.Scael", "mine defines no Scael"),
        ("env_wrapper", "Scale", "module.Name"),
        ("env_wrapper", "mine.LIMIT", "must be a subclass of gymnasium.core.Wrapper or a function"),
        ("env_wrapper", "mine.Corridor", "must be a subclass"),
        ("env_wrapper", "gymnasium.wrappers.rendering.deepcopy", "unknown"),
        ("env_wrapper", "stable_baselines3.common.monitor.ResultsWriter", "must be a subclass"),
        ("vec_env_wrapper", "stable_baselines3.common.vec_env.SubprocVecEnv", "must be a subclass"),
        ("vec_env_wrapper", "mine.Scale", "VecEnvWrapper"),
        ("callback", "mine.halved", "BaseCallback"),
        ("algo", "mine.Policy", "Algorithm"),
        ("features_extractor_class", "theirs.NatureCNN", "add --import theirs"),
    ],
)
def test_a_name_must_be_defined_there_and_of_the_right_kind(imported, key, name, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        named_class(key, name)
    assert "this" not in sys.modules


def test_the_users_class_may_share_a_stock_name(imported):
    assert named_class("features_extractor_class", "mine.NatureCNN") is imported.NatureCNN
    assert [*by_name({"features_extractor_class": imported.NatureCNN}).values()] == [
        "mine.NatureCNN"
    ]


def test_a_stock_wrapper_that_the_zoo_has_patched_is_still_stock(monkeypatch):
    patched = type("PatchedTimeLimit", (TimeLimit,), {"__module__": "rl_zoo3.gym_patches"})
    monkeypatch.setattr("gymnasium.wrappers.TimeLimit", patched)
    assert named_class("env_wrapper", "gymnasium.wrappers.TimeLimit") is patched


def test_a_module_is_out_of_reach_once_its_command_is_over(mine, monkeypatch):
    monkeypatch.chdir(mine.parent)
    with OwnCode.of(["mine"]).active():
        assert named_class("env_wrapper", "mine.Scale").__name__ == "Scale"
    with pytest.raises(ValueError, match="add --import mine"):
        named_class("env_wrapper", "mine.Scale")


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("broken.py", "\n1 / 0", r"ZeroDivisionError.*broken.py, line 2"),
        ("broken.py", "def", r"SyntaxError.*line 1"),
        ("random.py", "", "has that name"),
        ("a.b.py", "", "no other dot"),
        ("absent.py", None, "no such file"),
    ],
)
def test_an_import_that_fails_is_one_line(mine, capsys, file, text, message):
    if text is not None:
        mine.with_name(file).write_text(text)
    assert main(["train", "--import", str(mine.with_name(file))]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert re.search(message, line)


@pytest.mark.parametrize("algo", ["TRPO", "NPG", "REINFORCE"])
@pytest.mark.parametrize("typo", ["vf_coeff", "n_step", "max_grad", "monitor", "option", "unknow"])
def test_a_suggested_setting_is_one_that_the_algorithm_takes(algo, typo):
    algorithm = getattr(pg_plugins, algo)
    with pytest.raises(ValueError, match=typo) as refusal:
        algorithm("MlpPolicy", None, **{typo: 1})
    for name in re.findall(r"mean '(\w+)'", str(refusal.value)):
        algorithm("MlpPolicy", None, _init_setup_model=False, **{name: 1})


@pytest.mark.usefixtures("no_report")
@pytest.mark.filterwarnings("ignore:.*Local, which no other program can import")
def test_tune_takes_classes_and_its_files_name_them(imported, tmp_path):
    class Local(imported.Extractor):
        pass

    result = tune(
        imported.Patient,
        "MineCorridor-v0",
        out=tmp_path,
        policy=imported.Policy,
        loss_class=imported.Loss,
        env_wrapper=[partial(imported.Scale, by=3), {TimeLimit: {"max_episode_steps": 7}}],
        callback={imported.Mark: {"file": str(tmp_path / "mark")}},
        space={"policy_kwargs.features_extractor_class": [Local], "patience": [5]},
        eval_env="MineLong-v0",
        **STUDY,
    )
    model = result.best_model
    assert (type(model), model.patience) == (imported.Patient, 5)
    assert type(model.policy.features_extractor) is Local
    assert result.verdict.tuned.value == 7  # The longer env, cut by the wrapper, and not scaled.
    assert (tmp_path / "mark").exists()
    best = yaml.safe_load(result.folder.best.read_text())
    assert (best["algo"], best["env_wrapper"][0]) == ("mine.Patient", {"mine.Scale": {"by": 3}})
    zoo = read_settings(result.folder.zoo, [("algo", best["algo"])])
    assert zoo.env_wrapper == best["env_wrapper"]
    assert zoo.arguments["loss_class"] == "mine.Loss"


@pytest.mark.usefixtures("no_report")
def test_tune_maximises_the_users_metric(imported, tmp_path):
    def study(out, **keys):
        return tune("a2c", imported.Corridor, out=tmp_path / out, **STUDY | keys)

    longer = {"eval_env": lambda: imported.Corridor(8), "env_wrapper": imported.Lives}
    assert study("a", metric="is_success", **longer).verdict.tuned.value == 1
    assert study("b", metric=imported.steps_taken).verdict.tuned.value == 32
    for keys, message in [
        ({}, "metric is 'mine.steps_taken', not None"),
        ({"metric": "won"}, "'won' is not in an episode's last info"),
        ({"metric": lambda model, env: None}, "must return a number"),
        ({"eval_env": "CartPole-v1"}, "eval_env has the observation_space"),
    ]:
        with pytest.raises(ValueError, match=message):
            study("b", **keys)


@pytest.mark.usefixtures("no_report")
def test_a_fresh_worker_gets_the_imports(mine, tmp_path):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        executor.submit(int).result()  # It starts before the file's folder is on the path.
        own = {"imports": [mine], "executor": executor, "out": tmp_path / "study"}
        result = tune(**OWN | STUDY | own | {"env_wrapper": "mine.GiveUp"})
    assert result.verdict.tuned.value == 4
    assert type(result.best_model.policy).__module__ == "mine"
