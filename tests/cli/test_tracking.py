"""Each tracker, in its local or offline mode, read back with its own library."""

import json
import signal
import sys
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from pg_plugins import PPO
from pg_plugins.runs import tracking
from tests.cli.helpers import TINY
from tests.scripts import run_script

RUN = Path("run")
TRAIN = ["train", *TINY, "--env", "CliCountdown-v0", "--no-preset", "--out", str(RUN)]

# In a process of its own, since these clients leave threads and settings behind.
SCRIPT = """
import json, os, sys

for name in [name for name in os.environ if name.startswith(("MLFLOW", "WANDB"))]:
    del os.environ[name]
os.environ |= variables
sys.path.append(root)

import mlflow
import tests.cli.helpers
from pg_plugins.cli import main

for steps in ("64", "96"):
    assert main([*command, "--steps", steps]) == 0
[run] = mlflow.search_runs(experiment_names=["mine"], output_format="list")
history = mlflow.MlflowClient().get_metric_history
curves = {
    name: sorted((point.step, point.value) for point in history(run.info.run_id, name))
    for name in run.data.metrics
}
print(json.dumps([run.info.status, run.data.params, run.data.tags, curves]))
"""


def test_mlflow_and_wandb_get_the_settings_curves_and_result_of_an_extended_run(tmp_path):
    variables = {
        "DO_NOT_TRACK": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_EXPERIMENT_NAME": "mine",
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        **{f"WANDB_{name}_DIR": str(tmp_path) for name in ("CACHE", "CONFIG", "DATA")},
    }
    options = ["--track", "mlflow", "--track", "wandb", "--set", "policy_kwargs.net_arch=[4]"]
    command, root = [*TRAIN, *options], str(Path(__file__).parents[2])
    run_script(f"{variables = }\n{command = }\n{root = }\n{SCRIPT}", tmp_path)
    assert "Cannot send" not in (tmp_path / "stderr.txt").read_text()
    printed = (tmp_path / "stdout.txt").read_text()
    status, params, tags, curves = json.loads(printed.splitlines()[-1])
    assert (status, params["policy_kwargs.net_arch"], tags["steps"]) == ("FINISHED", "[4]", "96")
    assert curves["rollout/ep_rew_mean"] == [[32, 5], [64, 5], [96, 5]]
    assert curves["eval/mean_reward"] == curves["result/mean_return"] == [[64, 5], [96, 5]]

    files = list((tmp_path / RUN).glob("wandb/offline-run-*/*.wandb"))
    assert (len(files), len({file.name for file in files})) == (2, 1)
    for key in (b"n_epochs", b"rollout/ep_rew_mean", b"eval/mean_reward", b"result/mean_return"):
        assert all(key in file.read_bytes() for file in files)


def test_tensorboard_gets_them_across_a_stop(cli, monkeypatch):
    command, update = [*TRAIN, "--steps", 64, "--track", "TensorBoard"], PPO.train
    with monkeypatch.context() as patch:
        patch.setattr(PPO, "train", lambda m: (signal.raise_signal(signal.SIGINT), update(m)))
        cli(*command, status=130)
    cli(*command)
    events = EventAccumulator(str(RUN / "tensorboard")).Reload()
    assert [(e.step, e.value) for e in events.Scalars("rollout/ep_rew_mean")] == [(32, 5), (64, 5)]
    assert [e.value for e in events.Scalars("result/best/mean_return")] == [5]
    assert b"n_epochs" in events.PluginTagToContent("hparams")["_hparams_/session_start_info"]


def test_a_tracker_that_fails_costs_one_warning(cli, monkeypatch):
    monkeypatch.setattr(tracking._TensorBoard, "flush", lambda _: 1 / 0)
    printed = cli(*TRAIN, "--steps", 96, "--track", "tensorboard")
    assert printed.err.count("Cannot send to tensorboard") == 1
    assert (RUN / "result.yaml").exists()


@pytest.mark.parametrize("name", ["tensorboard", "mlflow", "wandb"])
def test_a_missing_library_is_named(cli, monkeypatch, name):
    monkeypatch.setitem(sys.modules, name, None)
    assert f"needs the `{name}` extra" in cli(*TRAIN, "--track", name, status=1).err
    assert not RUN.exists()
