"""What only a real process shows: its imports, and how it takes signals."""

import multiprocessing
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from pg_plugins import PPO
from pg_plugins.cli import main
from tests.cli.helpers import TINY, log_column, logged_steps

PROGRAM = [sys.executable, "-m", "pg_plugins"]
RUN = Path("run")
TRAIN = ["train", *TINY, "--env", "CartPole-v1", "--no-preset", "--out", str(RUN)]


def wait_for_checkpoint(is_running):
    while not (RUN / "model.zip").exists():
        assert is_running()
        time.sleep(0.005)


@pytest.mark.parametrize(
    ("command", "status", "answer"),
    [
        (["--help"], 0, "usage: pg-plugins"),
        (["train", "--help"], 0, "usage: pg-plugins train"),
        (["evaluate", "--help"], 0, "usage: pg-plugins evaluate"),
        ([*TRAIN, "--steps", "0"], 1, "steps must be"),
    ],
)
def test_help_and_bad_settings_import_nothing_heavy(command, status, answer):
    python = [sys.executable, "-X", "importtime", "-m", "pg_plugins"]
    done = subprocess.run([*python, *command], capture_output=True, text=True, check=False)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == status
    assert answer in done.stdout + done.stderr
    assert "argparse" in imported
    assert not imported & {"torch", "numpy", "gymnasium"}


def test_ctrl_c_keeps_the_model_and_no_one_shares_the_folder(cli):
    command = [*TRAIN, "--steps", "1e8"]
    with subprocess.Popen([*PROGRAM, *command], stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_for_checkpoint(lambda: process.poll() is None)
            assert "in use by another process" in cli(*command, status=1).err
            process.send_signal(signal.SIGINT)
            _, errors = process.communicate(timeout=120)
        finally:
            process.kill()
    assert process.returncode == 130
    assert "Traceback" not in errors
    assert f"saved step {PPO.load(RUN / 'model.zip').num_timesteps:,} " in errors


def test_the_same_command_resumes_after_a_kill(cli):
    command = [*TRAIN, "--steps", "4096", "--set", "learning_rate={start: 1e-3, end: 0}"]
    process = multiprocessing.get_context("fork").Process(target=main, args=[command])
    process.start()
    wait_for_checkpoint(process.is_alive)
    process.kill()
    process.join()
    assert "Resuming from step" in cli(*command).err
    steps = range(32, 4097, 32)
    assert logged_steps(RUN) == list(steps)
    rates = [1e-3 * (1 - step / 4096) for step in steps]
    assert log_column(RUN, "train/learning_rate") == pytest.approx(rates)
    assert PPO.load(RUN / "model.zip").num_timesteps == 4096
