from contextlib import nullcontext
from importlib.resources import files
from pathlib import Path

import numpy as np
import optuna
import pytest
import stable_baselines3
import torch
import yaml
from torch.nn.utils import parameters_to_vector

import pg_plugins
from pg_plugins import zoo
from tests.cli.helpers import Gates

TRAIN = "train -f logs --seed 0 --eval-freq -1 --verbose 0"
ENJOY = "enjoy -f logs --no-render --verbose 0"
# An env on which each of the algorithms that need masks or memory has a config and can run.
ENVS = {"maskableppo": "CliGates-v0", "ppo_lstm": "CartPoleNoVel-v1"}


def weights(model):
    return parameters_to_vector(model.policy.parameters()).detach()


def saved(algo, env, run=1):
    return f"logs/{algo}/{env}_{run}/{env}.zip"


@pytest.mark.parametrize("algo", zoo.NAMES)
def test_trains_replays_and_resumes(run, algo):
    env = ENVS.get(algo, "CartPole-v1")
    which = f"--algo {algo} --env {env}"
    short = "-params n_episodes:2" if algo == "reinforce" else "-params n_steps:32"
    if algo not in ("reinforce", "actorcritic", "a2c"):
        short += " batch_size:32" + " n_epochs:1" * ("ppo" in algo)
    (trained,) = run(f"{TRAIN} {which} -n 32 {short}")
    assert type(trained) is getattr(pg_plugins, zoo.NAMES[algo])
    assert trained.fast_path["act"] == "traced"

    (replayed,) = run(f"{ENJOY} {which} -n 20")
    assert torch.equal(weights(replayed), weights(trained))

    (resumed,) = run(f"{TRAIN} {which} -n 32 {short} -i {saved(algo, env)}")
    assert resumed._n_updates > trained._n_updates > 0
    assert Path(saved(algo, env, run=2)).exists()


def test_resumes_with_every_setting_that_it_trained_with(run):
    settings = "stats_window_size:10 normalize_observations:True variance:'state' use_sde:False"
    command = f"{TRAIN} --algo actorcritic --env Pendulum-v1 -n 32 -params {settings}"
    run(command)
    (resumed,) = run(f"{command} -i {saved('actorcritic', 'Pendulum-v1')}")
    assert (resumed.ep_info_buffer.maxlen, resumed.variance, resumed._n_updates) == (10, "state", 2)


def test_tuned_config_with_a_schedule_normalisation_and_policy_kwargs(run):
    which = "--algo a2c --env Pendulum-v1"
    (trained,) = run(f"{TRAIN} {which} -n 128 --eval-freq 128 --eval-episodes 1 --save-freq 64")
    assert trained.get_vec_normalize_env().obs_rms.count > 128

    loaded = pg_plugins.A2C.load(saved("a2c", "Pendulum-v1"))
    assert loaded.lr_schedule(0.3) == 0.3 * 7e-4
    assert loaded.policy_kwargs["log_std_init"] == -2
    for choice, steps in [("--load-best", 128), ("--load-checkpoint 64", 64)]:
        (earlier,) = run(f"{ENJOY} {which} -n 5 {choice}")
        assert earlier.num_timesteps == steps

    (resumed,) = run(f"{TRAIN} {which} -n 128 -i {saved('a2c', 'Pendulum-v1')}")
    assert resumed.get_vec_normalize_env().obs_rms.count > 256


@pytest.mark.parametrize(("algo", "steps"), [("ppo", 512), ("a2c", 120)])
def test_gives_the_result_of_stock_sb3_and_takes_over_its_run(run, monkeypatch, algo, steps):
    from rl_zoo3 import ALGOS

    which, stock = f"--algo {algo} --env CartPole-v1", getattr(stable_baselines3, algo.upper())
    with monkeypatch.context() as patch:
        patch.setitem(ALGOS, algo, stock)
        assert run(f"{TRAIN} {which} -n {steps}") == []
    theirs = stock.load(saved(algo, "CartPole-v1"))

    (replayed,) = run(f"{ENJOY} {which} -n 5")
    assert torch.equal(weights(replayed), weights(theirs))
    (ours,) = run(f"{TRAIN} {which} -n {steps}")
    np.testing.assert_allclose(weights(ours), weights(theirs), atol=1e-4)
    (resumed,) = run(f"{TRAIN} {which} -n 1 -i {saved(algo, 'CartPole-v1')}")
    assert resumed._n_updates > theirs._n_updates


@pytest.mark.parametrize("algo", ["ppo", "a2c", "trpo"])
def test_every_tuned_config_builds_saves_and_loads(algo, tmp_path):
    """On one stand-in env, since most of the real ones are slow or not installed."""
    from rl_zoo3 import ALGOS
    from rl_zoo3.exp_manager import ExperimentManager

    configs = yaml.safe_load((files("rl_zoo3") / "hyperparams" / f"{algo}.yml").read_text())
    distinct = {str(config): config for config in configs.values()}
    assert len(distinct) > 10
    for config in distinct.values():
        manager = ExperimentManager(None, algo, "Pendulum-v1", str(tmp_path), verbose=0)
        config = config | {"policy": "MlpPolicy"}
        config.pop("env_wrapper", None)
        if "features_extractor_kwargs" in config.get("policy_kwargs", ""):
            continue  # They are the image network's.
        # With one env, some configs' minibatches do not divide their rollouts.
        arguments = manager._preprocess_hyperparams(config)[0]
        uneven = algo != "a2c" and arguments.get("n_steps", 2048) % arguments.get("batch_size", 64)
        with pytest.warns(UserWarning, match="truncated mini-batch") if uneven else nullcontext():
            model = ALGOS[algo](env="Pendulum-v1", **arguments)
        model.save(tmp_path / "model")
        loaded = ALGOS[algo].load(tmp_path / "model")
        assert loaded.policy_kwargs == model.policy_kwargs
        assert loaded.lr_schedule(0.3) == model.lr_schedule(0.3)


@pytest.mark.parametrize("algo", zoo.NAMES)
def test_tunes_and_then_trains_a_stored_trial(run, monkeypatch, algo):
    # The samplers may ask for thousands of steps in a rollout: give them their least.
    suggest = optuna.Trial.suggest_int
    monkeypatch.setattr(
        optuna.Trial,
        "suggest_int",
        lambda trial, name, low, high, **more: suggest(trial, name, low, low + 1, **more),
    )
    env = ENVS.get(algo, "CartPole-v1")
    study = f"--algo {algo} --env {env} -n 16 --storage study.log --study-name s"
    search = "-optimize --n-trials 2 --n-evaluations 1 --eval-episodes 1 --no-optim-plots"
    fixed = "-params n_envs:1" + " n_epochs:1" * ("ppo" in algo)
    first, second = run(f"{TRAIN} {study} {search} {fixed}")
    assert first._n_updates > 0
    assert first.lr_schedule(1) != second.lr_schedule(1)
    (report,) = Path("logs", algo).glob("report_*.csv")
    assert report.read_text().count("COMPLETE") == 2

    (again,) = run(f"{TRAIN} {study} --trial-id 1 {fixed}")
    assert again.lr_schedule(1) == second.lr_schedule(1)
    for name in ("gamma", "n_steps", "n_episodes", "k", "target_kl", "policy_kwargs"):
        assert getattr(again, name, None) == getattr(second, name, None)


@pytest.mark.parametrize(("algo", "more"), [("maskableppo", ""), ("a2c", "use_masking:True")])
def test_evaluations_trials_and_replays_take_only_legal_actions(run, monkeypatch, algo, more):
    rewards, step = [], Gates.step
    monkeypatch.setattr(Gates, "step", lambda *a: (rewards.append((x := step(*a))[1]), x)[1])
    which = f"--algo {algo} --env CliGates-v0"
    settings = f"-n 64 --eval-episodes 2 -params n_steps:64 policy:'MlpPolicy' {more}"
    Path("gates.yml").write_text("CliGates-v0: {n_timesteps: 64}")

    run(f"{TRAIN} {which} -conf gates.yml --eval-freq 64 {settings}")
    assert rewards == [1] * (64 + 10)
    run(f"{ENJOY} {which} -n 20")
    assert rewards == [1] * (64 + 10 + 20)

    search = "-optimize --n-trials 1 --n-evaluations 1 --no-optim-plots"
    (model,) = run(f"{TRAIN} {which} -conf gates.yml {search} {settings}")
    assert len(rewards) > 94 + model.num_timesteps
    assert set(rewards) == {1}


def test_a_diverged_trial_is_pruned(run):
    search = "-optimize --n-trials 1 --n-evaluations 1 --storage study.log --study-name s"
    with (
        pytest.warns(UserWarning, match="observation space|NaN"),  # from Gymnasium's env checker
        pytest.raises(ValueError, match="No trials are completed"),
    ):
        run(f"{TRAIN} --algo reinforce --env Pendulum-v1 -n 9 {search} --env-kwargs g:float('nan')")
    storage = optuna.storages.JournalStorage(
        optuna.storages.journal.JournalFileBackend("study.log")
    )
    (trial,) = optuna.load_study(study_name="s", storage=storage).trials
    assert trial.state == optuna.trial.TrialState.PRUNED


def test_a_config_of_the_users_comes_first(run):
    command = f"{TRAIN} --algo actorcritic --env CartPole-v1 -conf mine.yml"
    with pytest.raises(FileNotFoundError, match=r"mine\.yml"):
        run(command)
    Path("mine.yml").write_text("CartPole-v1: {policy: MlpPolicy, n_timesteps: 8, k: 3}")
    (model,) = run(command)
    assert model.k == 3


def test_other_algorithms_stay_and_a_second_call_changes_nothing():
    from rl_zoo3 import ALGOS
    from rl_zoo3.exp_manager import ExperimentManager

    construct = ExperimentManager.__init__
    zoo.register()
    assert ExperimentManager.__init__ is construct
    assert ALGOS["sac"] is stable_baselines3.SAC


@pytest.mark.parametrize("command", ["", "trian --algo ppo"])
def test_an_unknown_command_gets_the_usage(run, command):
    with pytest.raises(SystemExit, match="train,enjoy"):
        run(command)


def test_a_schedule_that_sb3_lacks(run):
    settings = "-params n_steps:64 batch_size:64 target_kl:'lin_0.02'"
    (trained,) = run(f"{TRAIN} --algo trpo --env CartPole-v1 -n 32 {settings}")
    assert trained.target_kl(0.5) == pytest.approx(0.01)
