"""`train` on several cores and under torchrun."""

import os
import signal
import time
from itertools import count

import gymnasium as gym
import pytest
import torch

from pg_plugins.runs import env_workers, envs
from pg_plugins.runs.settings import Settings, read_config
from tests.cli.helpers import TINY, Countdown, logged_steps, weights
from tests.distributed.test_two_ranks import torchrun

pytestmark = pytest.mark.usefixtures("no_curve")
RUN = ["train", *TINY, "--set", "n_envs=2", "--seed", "0", "--no-eval"]


class Slow(Countdown):
    """The model sees its Tuple observations through a wrapper."""

    observation_space = gym.spaces.Tuple([Countdown.observation_space])

    def reset(self, **kwargs):
        observation, info = super().reset(**kwargs)
        return (observation,), info

    def step(self, action):
        time.sleep(0.001)
        observation, *rest = super().step(action)
        return (observation,), *rest


gym.register("CliSlow-v0", Slow)


@pytest.fixture(autouse=True)
def made(monkeypatch):
    """The workers of each `ParallelVecEnv`, on a machine with four cores."""
    counts, kind = [], envs.ParallelVecEnv

    def counted(makers, workers):
        counts.append(workers)
        return kind(makers, workers)

    monkeypatch.setattr(envs, "ParallelVecEnv", counted)
    monkeypatch.setattr(env_workers, "available_cores", lambda: 4)
    return counts


@pytest.mark.parametrize("env", ["Hopper-v5", "ALE/Pong-v5"])
def test_a_slow_stock_env_gets_workers_and_the_same_weights(env, cli, made, tmp_path, monkeypatch):
    monkeypatch.setattr(env_workers, "SECONDS_FOR_A_WORKER", 1e-9)
    short = ["--set", "env_kwargs.max_episode_steps=20", "--steps", 64, "--env", env]
    short += ["--set", "env_kwargs.obs_type=ram"] * env.startswith("ALE")
    cli(*RUN, *short, "--out", "chosen")
    cli(*RUN, *short, "--out", "one", "--set", "env_workers=1")
    assert made == [2]
    assert torch.equal(weights(tmp_path / "chosen"), weights(tmp_path / "one"))


def test_a_quick_env_stays_in_the_process(monkeypatch):
    monkeypatch.setattr(env_workers, "SECONDS_FOR_A_WORKER", 10)
    assert env_workers.safe_workers(Settings("ppo", "CartPole-v1", n_envs=8)) == 1


def test_a_slow_env_of_the_users_gets_only_a_suggestion(cli, made, tmp_path):
    first = cli(*RUN, "--env", "CliSlow-v0", "--steps", 64, "--out", "run")
    assert "--env-workers 2" in first.err
    assert not made
    more = cli(*RUN, "--env", "CliSlow-v0", "--steps", 128, "--out", "run", "--env-workers", 2)
    assert "--env-workers" not in more.err
    assert made == [2]
    assert logged_steps(tmp_path / "run") == [64, 128]


@pytest.mark.parametrize(
    ("number", "status", "words"),
    [(signal.SIGTERM, 143, "saved step 128 "), (signal.SIGKILL, 1, "killed by signal 9")],
)
def test_sigterm_to_the_whole_job_saves_and_a_killed_worker_is_named(
    number, status, words, cli, monkeypatch
):
    steps, parent = count(), os.getpid()

    def signal_in_the_third_rollout():
        if os.getpid() != parent and next(steps) == 70:
            os.kill(os.getpid(), number)
            os.kill(parent, signal.SIGTERM)

    monkeypatch.setattr(Countdown, "on_step", staticmethod(signal_in_the_third_rollout))
    assert words in cli(*RUN, "--env", "CliCountdown-v0", "--env-workers", 2, status=status).err


@pytest.mark.parametrize(
    ("setting", "words"), [("env_workers=0", "from 1"), ("distributed=true", "torchrun")]
)
def test_a_bad_setting_is_named(setting, words, cli):
    assert words in cli(*RUN, "--env", "CartPole-v1", "--set", setting, status=1).err


def test_two_ranks_extend_a_run_and_one_process_extends_theirs(cli, tmp_path):
    command = [*RUN[:-1], "--env", "CartPole-v1", "--no-preset", "--out", "run", "--steps"]
    cli(*command, 64)
    script = "from pg_plugins.cli import main; assert not main()"
    printed = torchrun(script, tmp_path, *command, 320)
    assert printed.stdout.count("run/model.zip") == 1
    assert read_config(tmp_path / "run/result.yaml")["steps"] == 320
    cli(*command, 384)
    assert logged_steps(tmp_path / "run") == [64, 192, 320, 384]
