"""Whole commands on the user's own code."""

import pytest
import yaml

from tests.cli.helpers import log_column
from tests.runs.conftest import mine  # noqa: F401

CONFIG = """
default:
  n_timesteps: 2e1
  normalize: true
  trace: false
  policy_kwargs: "dict(features_extractor_class=mine.Extractor, net_arch=[4])"
  env_wrapper: [mine.Scale, mine.GiveUp]
  frame_stack: 2
  callback: {mine.Mark: {file: mark}}
"""
pytestmark = pytest.mark.usefixtures("mine")


def test_a_run_needs_its_import_to_train_and_to_be_scored(cli, tmp_path):
    (tmp_path / "zoo.yml").write_text(CONFIG)
    train = ["train", "--algo", "mine.Patient", "--env", "MineCorridor-v0", "--config", "zoo.yml"]
    assert "add --import mine" in cli(*train, "--out", "run", status=1).err
    assert "Mean return 4.00" in cli(*train, "--out", "run", "--import", "mine.py").out
    assert log_column(tmp_path / "run", "rollout/ep_rew_mean")[-1] == 4
    assert (tmp_path / "mark").exists()
    assert yaml.safe_load((tmp_path / "run" / "settings.yaml").read_text())["steps"] == 20
    assert "add --import mine" in cli("evaluate", "run", status=1).err
    assert "Mean return 4.00" in cli("evaluate", "run", "--import", "mine").out


def test_an_env_with_its_own_monitor_is_scored_by_it(cli, tmp_path):
    train = ["train", "--algo", "a2c", "--env", "MineScaled-v0", "--steps", 20, "--out", "run"]
    assert "Mean return 6.00" in cli(*train, "--set", "trace=false", "--import", "mine.py").out
    assert log_column(tmp_path / "run", "rollout/ep_rew_mean", str)[-1] == "6.0"


def test_a_text_observation_is_a_one_line_error(cli):
    train = ["train", "--algo", "ppo", "--env", "MineErrand-v0", "--import", "mine.py"]
    [line] = cli(*train, status=1).err.splitlines()
    assert "'mission'" in line
