import signal
from itertools import count
from pathlib import Path

import pytest
import torch
from matplotlib.image import imread

from pg_plugins import ALGORITHMS, PPO
from pg_plugins.runs import callback, interrupts
from pg_plugins.runs.folder import RunFolder
from pg_plugins.runs.yaml_data import read_yaml
from tests.cli.helpers import TINY, Countdown, contents, log_column, logged_steps, weights

RUN = Path("run")
COUNTDOWN = ["train", *TINY, "--env", "CliCountdown-v0", "--steps", "128", "--out", RUN]


def at_step(monkeypatch, step, action):
    steps = count(1)
    monkeypatch.setattr(Countdown, "on_step", lambda _: next(steps) == step and action())


def test_a_run_leaves_its_files_and_says_where(cli, draws_curve):
    printed = cli(*COUNTDOWN, "--set", "env_kwargs.reward=2", "--set", "n_envs=2")
    assert "Mean return 10.00 +/- 0.00" in printed.out
    assert "mean return 10" in printed.err
    for name in ("model.zip", "settings.yaml", "progress.csv", "curve.png"):
        assert str(RUN / name) in printed.out
    assert logged_steps(RUN) == [64, 128]
    assert log_column(RUN, "rollout/ep_rew_mean") == [10, 10]
    assert imread(RUN / "curve.png").std() > 0
    assert read_yaml(RUN / "result.yaml")["mean_return"] == 10


def test_the_saved_settings_reproduce_a_run_with_a_drawn_seed(cli):
    first, second = Path("runs/ppo-CartPole-v1-1"), Path("runs/ppo-CartPole-v1-2")
    cli("train", *TINY, "--env", "CartPole-v1", "--steps", "1e2")
    cli("train", "--config", first / "settings.yaml")
    assert torch.equal(weights(first), weights(second))


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_every_algorithm_takes_its_saved_settings_back(cli, algo):
    env = "CliGates-v0" if algo == "maskableppo" else "CliCountdown-v0"
    short = ["--set", "n_steps=128"] * (algo not in ("a2c", "actorcritic", "reinforce"))
    cli("train", "--algo", algo, "--env", env, "--steps", 1, "--out", RUN, *short)
    cli("train", "--config", RUN / "settings.yaml", "--out", "again")
    assert log_column(RUN, "rollout/ep_rew_mean") == [5]
    assert read_yaml(RUN / "settings.yaml") == read_yaml(Path("again/settings.yaml"))


def test_the_saved_settings_include_the_defaults(cli):
    cli(*COUNTDOWN)
    saved = read_yaml(RUN / "settings.yaml")
    assert (saved["policy"], saved["gamma"], saved["n_epochs"]) == ("MlpPolicy", 0.99, 1)


def test_shared_options_are_settings_and_need_no_side_file(cli):
    options = ["--set", "normalize_observations=true", "--set", "normalize_rewards=true"]
    assert "Mean return 5.00" in cli(*COUNTDOWN, *options).out
    model = PPO.load(RUN / "model.zip")
    assert (model.normalize_observations, model.normalize_rewards) == (True, True)
    assert log_column(RUN, "rollout/ep_rew_mean") == [5] * 4


def test_named_parts_reach_the_saved_model(cli):
    parts = "policy_kwargs={activation_fn: relu, optimizer_class: RMSprop, net_arch: [8]}"
    cli(*COUNTDOWN, "--set", parts, "--set", "clip_range=lin_0.4")
    model = PPO.load(RUN / "model.zip")
    linear, activation = model.policy.mlp_extractor.policy_net
    assert (linear.out_features, type(activation)) == (8, torch.nn.ReLU)
    assert type(model.policy.optimizer) is torch.optim.RMSprop
    assert model.clip_range(0.25) == pytest.approx(0.1)


def test_tuple_observations_train_in_several_envs(cli):
    cli(*COUNTDOWN, "--env", "Blackjack-v1", "--set", "n_envs=2")
    assert logged_steps(RUN) == [64, 128]


def test_a_long_log_is_thinned_and_ends_at_the_last_update(cli, monkeypatch):
    monkeypatch.setattr(callback, "MAX_LOG_ROWS", 2)
    cli(*COUNTDOWN)
    assert logged_steps(RUN) == [64, 128]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ([], "holds a finished run"),
        (["--set", "n_epochs=2"], "n_epochs is 1, not 2"),
        (["--algo", "trpo"], "whose algo is 'ppo', not 'trpo'. Choose"),
    ],
)
def test_a_finished_run_is_left_alone(cli, change, message):
    cli(*COUNTDOWN)
    before = contents(RUN)
    assert message in cli(*COUNTDOWN, *change, status=1).err
    assert contents(RUN) == before


@pytest.mark.parametrize("name", ["model.zip", "settings.yaml", "progress.csv"])
def test_someone_elses_file_is_left_alone(cli, name):
    RUN.mkdir()
    (RUN / name).write_text("gamma: 0.9")
    assert f"{name} would be overwritten" in cli(*COUNTDOWN, status=1).err
    assert contents(RUN) == {name: b"gamma: 0.9"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--algo", "dqn"], "unknown algo 'dqn'"),
        (["--env", "CartPol-v1"], "CartPole"),
        (["--steps", "many"], "steps must be a whole number"),
        (["--config", "missing.yaml"], "missing.yaml: No such file"),
        (["--set", "gamma"], "KEY=VALUE"),
        (["--set", "gama=0.9"], "'gama'. Did you mean 'gamma'?"),
        (["--set", "n_env=2"], "the setting 'n_envs'"),
        (["--set", "n_steps.x=1"], "not a mapping"),
        (["--set", "policy=Mlp"], "Mlp"),
        (["--set", "policy_kwargs.layers=2"], "layers"),
        (["--set", "env_kwargs.gravity=2"], "gravity"),
        (["--set", "gamma=1.5"], "gamma"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_no_folder(cli, arguments, message):
    last_line = cli(*COUNTDOWN, *arguments, status=1).err.splitlines()[-1]
    assert last_line.startswith("pg-plugins: error: ")
    assert message in last_line
    assert not list(Path().iterdir())


def test_a_reward_of_nan_gets_one_line_too(cli):
    arguments = ["--set", "env_kwargs.reward=.nan"]
    with pytest.warns(UserWarning, match="The reward is a NaN"):  # from Gymnasium's env checker
        test_a_mistake_gets_one_line_and_leaves_no_folder(cli, arguments, "reward")


def test_an_interrupt_keeps_exactly_the_finished_updates(cli, monkeypatch, draws_curve):
    cli(*COUNTDOWN, "--seed", "1", "--steps", "64", "--out", "two-updates")
    at_step(monkeypatch, 80, lambda: signal.raise_signal(signal.SIGTERM))
    assert "saved step 64 in run/model.zip" in cli(*COUNTDOWN, "--seed", "1", status=143).err
    assert torch.equal(weights(RUN), weights(Path("two-updates")))
    assert PPO.load(RUN / "model.zip").num_timesteps == 64
    assert (RUN / "curve.png").exists()


def test_an_interrupt_lets_the_update_finish(cli, monkeypatch):
    cli(*COUNTDOWN, "--seed", "1", "--steps", "32", "--out", "one-update")
    update = PPO.train
    monkeypatch.setattr(PPO, "train", lambda m: (signal.raise_signal(signal.SIGINT), update(m)))
    cli(*COUNTDOWN, "--seed", "1", status=130)
    assert torch.equal(weights(RUN), weights(Path("one-update")))


def test_an_interrupt_before_any_update_leaves_nothing(cli, monkeypatch):
    at_step(monkeypatch, 5, lambda: signal.raise_signal(signal.SIGINT))
    assert "nothing to save" in cli(*COUNTDOWN, status=130).err
    assert not RUN.exists()


@pytest.mark.parametrize(("echo_seconds", "kept"), [(1e9, 64), (-1, 32)])
def test_a_second_signal_stops_at_once_unless_it_is_an_echo(cli, monkeypatch, echo_seconds, kept):
    monkeypatch.setattr(callback, "CHECKPOINT_SECONDS", 1e9)
    monkeypatch.setattr(interrupts, "ECHO_SECONDS", echo_seconds)
    handler = signal.getsignal(signal.SIGINT)
    at_step(monkeypatch, 80, lambda: [signal.raise_signal(signal.SIGINT) for _ in range(2)])
    cli(*COUNTDOWN, status=130)
    assert PPO.load(RUN / "model.zip").num_timesteps == kept
    assert signal.getsignal(signal.SIGINT) is handler


def test_without_out_only_the_same_settings_resume_a_stopped_run(cli, monkeypatch):
    command = COUNTDOWN[:-2]
    at_step(monkeypatch, 80, lambda: signal.raise_signal(signal.SIGINT))
    cli(*command, status=130)
    assert "ppo-CliCountdown-v0-2" in cli(*command, "--set", "gamma=0.9").out
    assert "from step 64 in runs/ppo-CliCountdown-v0-1" in cli(*command).err
    assert logged_steps(Path("runs/ppo-CliCountdown-v0-1")) == [32, 64, 96, 128]


def test_a_resumed_run_continues_the_schedule_and_drops_undone_rows(cli, monkeypatch):
    def fail():
        raise OSError("the simulator is gone")

    monkeypatch.setattr(callback, "CHECKPOINT_SECONDS", 1e9)
    command = [*COUNTDOWN, "--set", "learning_rate={start: 4e-3, end: 0}"]
    at_step(monkeypatch, 100, fail)
    assert "the simulator is gone" in cli(*command, status=1).err
    assert logged_steps(RUN) == [32, 64, 96]
    seed = RunFolder(RUN).saved_settings().seed
    assert f"seed is {seed}, not {seed + 1}" in cli(*command, "--seed", seed + 1, status=1).err

    assert "Resuming from step 32" in cli(*command).err
    assert logged_steps(RUN) == [32, 64, 96, 128]
    assert log_column(RUN, "train/learning_rate") == pytest.approx([3e-3, 2e-3, 1e-3, 0])


def test_a_run_killed_while_being_scored_is_finished_without_training(cli):
    cli(*COUNTDOWN, "--steps", "100")
    trained = weights(RUN)
    (RUN / "result.yaml").unlink()
    cli(*COUNTDOWN, "--steps", "100")
    assert torch.equal(weights(RUN), trained)
    assert logged_steps(RUN) == [32, 64, 96, 128]
    assert read_yaml(RUN / "result.yaml")["steps"] == 128


def test_the_seeds_of_the_envs_fit_a_signed_32_bit_int_if_the_runs_seed_does(cli, monkeypatch):
    seeds, reset = [], Countdown.reset

    def noting(self, *, seed=None, options=None):
        seeds.append(seed)
        return reset(self, seed=seed)

    monkeypatch.setattr(Countdown, "reset", noting)
    command = [*COUNTDOWN, "--seed", 2**31 - 1, "--set", "n_envs=2"]
    at_step(monkeypatch, 80, lambda: signal.raise_signal(signal.SIGINT))
    cli(*command, status=130)
    assert "Resuming from step 64" in cli(*command).err
    evaluations = [2_000_000, 2_000_001, 1_000_000]
    assert [seed for seed in seeds if seed is not None] == [0, 1, 64, 65, *evaluations]


@pytest.mark.parametrize("algo", [TINY, ["--algo", "reinforce"]])
def test_the_progress_bar_ends_at_the_steps_that_were_taken(cli, algo):
    printed = cli("train", *algo, "--env", "CliCountdown-v0", "--steps", 101, "--out", RUN).err
    taken = read_yaml(RUN / "result.yaml")["steps"]
    assert taken > 101
    assert f" {taken}/{taken} [" in printed.rpartition("|")[2]


def test_a_run_says_that_its_rewards_are_huge(cli):
    printed = cli(*COUNTDOWN, "--set", "env_kwargs.reward=-1e6").out
    assert "Rewards are huge, about 1e+06. Try --set normalize_rewards=true" in printed
    assert log_column(RUN, "rollout/largest_observation") == [1] * 4
