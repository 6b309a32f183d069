"""Evaluating on the way, the best model, and extending a run."""

import random
import shutil
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch

from pg_plugins import PPO
from pg_plugins.runs import best
from pg_plugins.runs.evaluation import Score
from pg_plugins.runs.yaml_data import read_yaml
from tests.cli.helpers import (
    TINY,
    Countdown,
    contents,
    evaluations,
    log_column,
    logged_steps,
    weights,
)

RUN = Path("run")
TRAIN = ["train", *TINY, "--env", "CliCountdown-v0", "--seed", 0, "--out", RUN]
RELEASED = Path(__file__).parent / "fixtures"  # `AS_RELEASED --steps 64` made these in version 0.1.
AS_RELEASED = [
    *("train", *TINY, "--env", "CartPole-v1", "--seed", 0, "--out", RUN, "--set", "n_envs=1"),
    *("--set", "policy_kwargs.net_arch=[4]", "--set", "learning_rate=lin_1e-3"),
]


class Careless(Countdown):
    """Draws from every global generator."""

    action_space = gym.spaces.Box(-1, 1, (1,))

    def step(self, action):
        self.reward = random.random() + np.random.rand() + torch.rand(()).item() + action.item()
        observation, *rest = super().step(action)
        return observation * np.random.rand(), *rest


class Lonely(Countdown):
    """Only one may be open at a time."""

    is_open = False

    def __init__(self):
        super().__init__()
        if Lonely.is_open:
            raise OSError("the port is taken")
        Lonely.is_open = True

    def close(self):
        Lonely.is_open = False


gym.register("CliCareless-v0", Careless)
gym.register("CliLonely-v0", Lonely)


@pytest.fixture
def scores(monkeypatch, always_evaluates):
    """By a model's steps, the score that it gets on the way."""
    by_step = {}
    monkeypatch.setattr(best, "play", lambda m, *_: Score(by_step[m.num_timesteps], 0, 5, 10, 0))
    return by_step


def steps_of(name):
    return PPO.load(RUN / name).num_timesteps


@pytest.mark.parametrize("setting", ["use_sde=true", "policy=MlpLstmPolicy"])
def test_evaluating_changes_no_bit_of_the_training(cli, always_evaluates, setting):
    command = [*TRAIN, "--env", "CliCareless-v0", "--steps", 96, "--set", setting]
    command += ["--set", "normalize_observations=true"]
    cli(*command)
    cli(*command, "--no-eval", "--out", "plain")
    assert list(evaluations(RUN)) == [32, 64, 96]
    assert torch.equal(weights(RUN), weights(Path("plain")))
    assert not {"best_model.zip", "evaluations.csv"} & contents(Path("plain")).keys()


def test_the_best_model_is_chosen_on_some_episodes_and_reported_on_others(cli, always_evaluates):
    printed = cli(*TRAIN, "--env", "CartPole-v1", "--steps", 160, "--set", "learning_rate=0.01").out
    table, result = evaluations(RUN), read_yaml(RUN / "result.yaml")
    step = max(table, key=table.get)
    assert steps_of("best_model.zip") == result["best"]["steps"] == step
    assert f"from step {step}: mean return {result['best']['mean_return']:.2f} " in printed
    for seed, mean in {1_000_000: result["best"]["mean_return"], 2_000_000: table[step]}.items():
        assert f" {mean:.2f} " in cli("evaluate", RUN / "best_model.zip", "--seed", seed).out
    assert (RUN / "evaluations.csv").read_text().startswith("steps,seconds,mean_return\n")


@pytest.mark.parametrize("cost", [0.001, 1, 30, 1e4])
def test_evaluations_take_at_most_a_tenth_of_the_time(cost):
    """A run of 1,000 seconds, whose first guess at the cost is far too low."""
    budget, spent = best.Budget(10**6), []
    model = SimpleNamespace(ep_info_buffer=[{"l": 1}])
    for step in range(1000, 10**6, 1000):
        if allowance := budget.allowance(step, step / 1000, model):
            spent.append(min(cost, allowance))
            budget.spend(step, spent[-1])
    assert sum(spent) <= 100
    assert len(spent) == {0.001: 49, 1: 49, 30: 2, 1e4: 1}[cost]


def test_a_slow_set_up_is_charged_once():
    budget, model = best.Budget(1000), SimpleNamespace(ep_info_buffer=[{"l": 1}])
    assert not budget.allowance(1, 1, model)
    budget.spend(50, 15, one_off=14)
    assert not budget.allowance(100, 100, model)
    assert budget.allowance(220, 220, model) == pytest.approx(99.9 - 15 - 1)


def test_an_evaluation_that_overruns_is_given_up(cli, monkeypatch):
    monkeypatch.setattr(best.Budget, "allowance", lambda *_: 1e-9)
    cli(*TRAIN, "--steps", 96)
    assert evaluations(RUN) == {96: 5}


def test_an_env_that_cannot_be_made_twice_still_trains(cli, always_evaluates):
    printed = cli(*TRAIN, "--env", "CliLonely-v0", "--steps", 96)
    assert printed.err.count("the port is taken") == 1
    assert "Mean return 5.00" in printed.out


def test_a_longer_run_stretches_the_schedule_and_keeps_what_was_there(cli, scores):
    scores |= {32: 1, 64: 3, 96: 3, 128: 2, 160: 4, 192: np.nan}
    command = [*TRAIN, "--set", "learning_rate=lin_4e-3"]
    cli(*command, "--steps", 60)
    before = contents(RUN)
    for change, message in [
        (["--steps", 64], "a finished run of 64 steps"),
        (["--steps", 32], "steps is 60, not 32"),
        (["--steps", 128, "--set", "gamma=0.5"], "gamma is 0.99, not 0.5"),
    ]:
        assert message in cli(*command, *change, status=1).err
        assert contents(RUN) == before

    assert "Extending" in cli(*command, "--steps", 128).err
    after = contents(RUN)
    assert after["model-64.zip"] == before["model.zip"]
    assert after["result-64.yaml"] == before["result.yaml"]
    assert after["best_model.zip"] == before["best_model.zip"]
    assert log_column(RUN, "train/learning_rate")[2:] == pytest.approx([1e-3, 0])
    assert read_yaml(RUN / "settings.yaml")["steps"] == 128
    assert "Mean return 5.00" in cli("evaluate", RUN / "model-64.zip").out

    (RUN / "evaluations.csv").unlink()
    cli("train", "--config", RUN / "settings.yaml", "--out", RUN, "--steps", 192)
    assert list(evaluations(RUN)) == [64, 128, 160, 192]
    assert (steps_of("best_model.zip"), steps_of("model-128.zip")) == (160, 128)
    seconds = log_column(RUN, "time/time_elapsed")
    assert seconds == sorted(set(seconds))


def test_an_extension_may_be_killed_at_any_write(cli, scores, monkeypatch):
    class Killed(BaseException):
        pass

    scores |= {32: 1, 64: 3, 96: 2}
    command = [*TRAIN, "--set", "trace=false", "--set", "policy_kwargs.net_arch=[]"]
    cli(*command, "--steps", 32)
    before, replace = contents(RUN), Path.replace
    shutil.copytree(RUN, "finished")
    for writes in range(100):
        shutil.rmtree(RUN)
        shutil.copytree("finished", RUN)
        left = iter(range(writes))

        def dying(source, target, left=left):
            if next(left, None) is None:
                raise Killed
            return replace(source, target)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", dying)
            try:
                cli(*command, "--steps", 96)
                break
            except Killed:
                pass
        cli(*command, "--steps", 96)
        after = contents(RUN)
        assert after["model-32.zip"] == before["model.zip"]
        assert after["result-32.yaml"] == before["result.yaml"]
        assert (evaluations(RUN), logged_steps(RUN)) == (scores, [32, 64, 96])
        assert steps_of("best_model.zip") == read_yaml(RUN / "result.yaml")["best"]["steps"] == 64
    assert 8 < writes < 99


def test_a_file_in_the_way_of_the_kept_model_is_left_alone(cli):
    cli(*TRAIN, "--steps", 32)
    (RUN / "model-32.zip").write_text("mine")
    assert "model-32.zip would be overwritten" in cli(*TRAIN, "--steps", 64, status=1).err


def test_a_released_run_resumes(cli):
    shutil.copytree(RELEASED / "0.1-stopped", RUN)
    assert "Resuming from step 32" in cli(*AS_RELEASED, "--steps", 64).err
    assert logged_steps(RUN) == [32, 64]


def test_a_released_run_opens_and_extends_and_its_model_is_the_one_to_beat(cli, scores):
    shutil.copytree(RELEASED / "0.1-finished", RUN)
    before, mean = contents(RUN), read_yaml(RUN / "result.yaml")["mean_return"]
    assert f"Mean return {mean:.2f} " in cli("evaluate", RUN).out
    scores |= {64: 3, 96: 1, 128: 2}
    cli(*AS_RELEASED, "--steps", 128)
    assert contents(RUN)["best_model.zip"] == contents(RUN)["model-64.zip"] == before["model.zip"]
    assert log_column(RUN, "train/learning_rate") == pytest.approx([5e-4, 0, 2.5e-4, 0])
