import sys
from pathlib import Path

import gymnasium as gym
import pytest
import stable_baselines3
from moviepy import VideoFileClip
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecFrameStack
from torch import nn

from pg_plugins.cli import main
from pg_plugins.runs import envs
from pg_plugins.runs.yaml_data import read_yaml
from tests.cli.helpers import TINY, Countdown


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    options = ["--env", "CartPole-v1", "--steps", "32", "--seed", "0", "--out", str(out)]
    assert main(["train", *TINY, *options]) == 0
    return out


@pytest.mark.parametrize("name", ["", "model.zip"])
def test_the_default_score_is_the_one_that_training_reported(cli, run, name):
    mean = read_yaml(run / "result.yaml")["mean_return"]
    assert f"Mean return {mean:.2f} " in cli("evaluate", run / name).out


def test_sampled_actions_follow_the_seed(cli, run):
    first, again, other = (cli("evaluate", run, "--stochastic", "--seed", s).out for s in (1, 1, 2))
    assert first == again != other
    assert first != cli("evaluate", run, "--seed", 1).out


def test_a_stock_model_scores_as_in_sb3(cli):
    model = stable_baselines3.PPO("MlpPolicy", "CartPole-v1", seed=0)
    model.save("stock.zip")
    mean, std = evaluate_policy(model, make_vec_env("CartPole-v1", seed=7), 3)
    assert "pass --algo and --env" in cli("evaluate", "stock.zip", status=1).err
    options = ["--algo", "PPO", "--env", "CartPole-v1", "--seed", 7, "--episodes", 3]
    assert f"{mean:.2f} +/- {std:.2f}" in cli("evaluate", "stock.zip", *options).out


def test_a_model_from_python_is_given_its_wrappers(cli):
    stacked = VecFrameStack(make_vec_env(Countdown), 2)
    stable_baselines3.PPO("MlpPolicy", stacked).save("stacked.zip")
    options = ["--algo", "ppo", "--env", "CliCountdown-v0", "--set", "frame_stack=2"]
    assert "Mean return 5.00" in cli("evaluate", "stacked.zip", *options).out


def test_a_file_that_holds_code_needs_trust(cli):
    model = stable_baselines3.PPO("MlpPolicy", "CartPole-v1")
    model.policy_kwargs["activation_fn"] = lambda: nn.Tanh()
    model.save("code.zip")
    command = ["evaluate", "code.zip", "--algo", "ppo", "--env", "CartPole-v1", "--episodes", 1]
    refusal = cli(*command, status=1).err
    assert "'policy_kwargs'" in refusal
    assert refusal.endswith(". Pass --trust to run the file's code.\n")
    assert "Mean return" in cli(*command, "--trust").out


def test_an_endless_episode_is_cut(cli, monkeypatch, draws_curve):
    monkeypatch.setattr(envs, "MAX_EPISODE_STEPS", 7)
    endless = ["--env", "CliCountdown-v0", "--set", "env_kwargs.length=-1"]
    printed = cli("train", *TINY, *endless, "--steps", 32).out
    assert "Mean return 7.00" in printed
    assert "cut at 7 steps: 10" in printed


def test_the_video_shows_the_first_episode(cli, run, monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    printed = cli("evaluate", run, "--episodes", 1, "--video", "clips/a b.mp4").out
    with VideoFileClip("clips/a b.mp4") as clip:
        assert f"mean length: {round(clip.duration * clip.fps)}.0" in printed
        assert clip.get_frame(0).std() > 0
    assert "would be overwritten" in cli("evaluate", run, "--video", "clips/a b.mp4", status=1).err


def test_a_video_without_the_extra_says_what_to_install(cli, run, monkeypatch):
    monkeypatch.setitem(sys.modules, "moviepy.video.io.ffmpeg_writer", None)
    assert "`video` extra" in cli("evaluate", run, "--video", "a.mp4", status=1).err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--env", "Acrobot-v1"], "spaces do not match"),
        (["--episodes", "0"], "episodes must be"),
        (["--video", "a.txt"], "must end in .mp4"),
        (["--set", "gamma=0.9"], "not 'gamma'"),
        (["--set", "device=gpu"], "gpu"),
    ],
)
def test_mistakes_are_named(cli, run, arguments, message):
    assert message in cli("evaluate", run, *arguments, status=1).err


def test_missing_and_damaged_models_are_named(cli):
    options = ["--algo", "ppo", "--env", "CartPole-v1"]
    assert "no model at a.zip" in cli("evaluate", "a.zip", *options, status=1).err
    Path("a.zip").write_text("not a zip")
    assert "Cannot load a.zip" in cli("evaluate", "a.zip", *options, status=1).err


class Push(Countdown):
    """Pays for the push, which must be within `limit`."""

    def __init__(self, limit=5.0, size=1):
        super().__init__()
        self.observation_space = gym.spaces.Box(0, limit, (1,))
        self.action_space = gym.spaces.Box(-limit, limit, (size,))

    def step(self, action):
        assert action in self.action_space
        self.reward = action.item()
        return super().step(action)


gym.register("CliPush-v0", Push)


def test_an_env_may_have_other_bounds_but_no_other_shape(cli):
    model = stable_baselines3.PPO("MlpPolicy", Push())
    nn.init.constant_(model.policy.action_net.bias, 100)
    model.save("push.zip")
    command = ["evaluate", "push.zip", "--algo", "ppo", "--env", "CliPush-v0", "--set"]
    assert "Mean return 25.00" in cli(*command, "env_kwargs.limit=9").out
    assert "Mean return 10.00" in cli(*command, "env_kwargs.limit=2").out
    assert "action spaces do not match" in cli(*command, "env_kwargs.size=2", status=1).err
