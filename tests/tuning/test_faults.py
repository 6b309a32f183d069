"""Processes are killed for real, and servers run on loopback."""

import json
import multiprocessing
import os
import secrets
import signal
import socket
import time
import traceback
import warnings
from functools import partial

import optuna
import psutil
import pytest
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv
from threadpoolctl import threadpool_info

from pg_plugins.cli import main
from pg_plugins.tuning import RunFailed, tune
from pg_plugins.tuning.presence import killed, present
from pg_plugins.tuning.storage import Address, one_commit
from tests.tuning.toys import (
    TINY,
    Bandit,
    counted,
    in_run,
    kill_this_process,
    load,
    search,
    states,
    wait_until,
)

POSTGRES = os.environ.get("PG_PLUGINS_TEST_POSTGRES")


def hangs_in_run(number, folder):
    def hang():
        (folder / "pid.tmp").write_text(str(os.getpid()))
        (folder / "pid.tmp").rename(folder / "pid")
        time.sleep(600)

    return in_run(number, folder, hang)


def hung_worker(folder):
    wait_until((folder / "pid").exists)
    return psutil.Process(int((folder / "pid").read_text()))


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_killed_worker_is_replaced(tmp_path):
    factory = in_run(2, tmp_path, kill_this_process)
    study = search(tmp_path, factory, workers=2, trials=4, pruner="none")
    assert states(study) == ["COMPLETE"] * 4
    assert (tmp_path / "runs").read_text() == "." * 5


def test_a_run_that_kills_every_worker_stops_the_study(tmp_path):
    with pytest.raises(RunFailed, match="3 workers died"):
        search(tmp_path, lambda: Bandit(on_step=lambda env: kill_this_process()))


@pytest.mark.usefixtures("quick_heartbeats")
@pytest.mark.parametrize(
    ("number", "left", "next_out"),
    [
        (signal.SIGKILL, "RUNNING", "."),
        (signal.SIGKILL, "RUNNING", "elsewhere"),
        (signal.SIGINT, "FAIL", "."),
    ],
)
def test_a_stopped_command_carries_on(tmp_path, monkeypatch, in_process, number, left, next_out):
    if next_out == ".":  # In the same folder, it must not wait for the heartbeats to go stale.
        monkeypatch.setattr("optuna.storages.fail_stale_trials", lambda study: None)
    keys = {"trials": 4, "pruner": "none", "storage": f"sqlite:///{tmp_path}/study.db"}
    command = partial(search, factory=hangs_in_run(3, tmp_path), **keys)
    process = in_process(partial(command, tmp_path))
    worker = hung_worker(tmp_path)
    os.kill(process.pid, number)
    process.join()
    wait_until(lambda: has_ended(worker))
    before = load(tmp_path).trials
    assert [trial.state.name for trial in before[:3]] == ["COMPLETE", "COMPLETE", left]

    study = command(tmp_path / next_out)
    assert counted(study) == 4
    assert study.trials[:2] == before[:2]
    assert [t.state.name for t in study.trials if t.params == before[2].params] == [
        "FAIL",
        "COMPLETE",
    ]


def test_a_trials_parameters_are_stored_together_or_not_at_all(tmp_path):
    storage = Address.parse(None, tmp_path / "study.db", "study").open()
    study = optuna.create_study(storage=storage)
    with warnings.catch_warnings(action="ignore"):
        whole, cut = study.ask(), study.ask()

    def draw(trial, then):
        with one_commit(storage):
            trial.suggest_int("a", 1, 1)
            then()
            trial.suggest_int("b", 2, 2)

    seen = []
    draw(whole, lambda: seen.append(load(tmp_path).trials[0].params))
    with pytest.raises(ZeroDivisionError):
        draw(cut, lambda: 1 / 0)
    cut.suggest_int("c", 3, 3)
    assert seen == [{}]
    assert [trial.params for trial in load(tmp_path).trials] == [{"a": 1, "b": 2}, {"c": 3}]


def test_only_a_killed_command_is_taken_for_dead(tmp_path, in_process):
    def command():
        with present(tmp_path):
            (tmp_path / "ready").touch()
            time.sleep(600)

    process = in_process(command)
    wait_until((tmp_path / "ready").exists)
    [name] = (path.name for path in tmp_path.glob(".*"))
    assert not killed(tmp_path)
    process.kill()
    process.join()
    with present(tmp_path):
        assert killed(tmp_path) == {name}
    assert not list(tmp_path.glob(".*"))


@pytest.mark.usefixtures("quick_heartbeats")
@pytest.mark.filterwarnings("ignore:Heartbeat of storage")
def test_a_trial_killed_before_its_first_heartbeat_is_not_left_running(tmp_path):
    search(tmp_path, trials=1, pruner="none").ask()
    assert states(search(tmp_path, trials=2, pruner="none")) == ["COMPLETE", "FAIL", "COMPLETE"]


def test_workers_have_one_thread_and_leak_nothing_on_subprocess_envs(tmp_path):
    def factory():
        worker = psutil.Process()
        threads = {torch.get_num_threads(), *(pool["num_threads"] for pool in threadpool_info())}
        usage = [len(worker.children()), worker.num_fds(), worker.memory_info().rss, max(threads)]
        with (tmp_path / "usage").open("a") as file:
            print(json.dumps(usage), file=file)
        forked = {"start_method": "fork"}
        return make_vec_env(Bandit, 2, vec_env_cls=SubprocVecEnv, vec_env_kwargs=forked)

    children = set(psutil.Process().children())
    assert counted(search(tmp_path, factory, trials=9, steps=64, pruner="none")) == 9
    assert set(psutil.Process().children()) <= children
    # The plan's check makes three envs, and each trial two. These rows are from before the first.
    rows = [json.loads(line) for line in (tmp_path / "usage").read_text().splitlines()][5::2]
    processes, descriptors, memory, threads = zip(*rows, strict=True)
    assert (set(processes), set(threads)) == ({0}, {1})
    assert max(descriptors) <= descriptors[0]
    assert memory[-1] - memory[2] < 20e6


def test_an_env_can_use_a_fork_server_though_the_caller_has_one(tmp_path):
    def factory():
        helper = multiprocessing.get_context("forkserver").Process(target=os.getpid)
        helper.start()
        helper.join()
        return Bandit()

    factory()
    assert counted(search(tmp_path, factory, trials=1)) == 1


@pytest.mark.usefixtures("no_report")
def test_a_dask_cluster_runs_the_workers_and_loses_one(tmp_path):
    distributed = pytest.importorskip("distributed")
    loopback = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    cluster = distributed.LocalCluster(
        n_workers=1,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        worker_dashboard_address="127.0.0.1:0",
        scheduler_kwargs=loopback,
    )
    with cluster, distributed.Client(cluster) as client:
        first = client.submit(os.getpid, pure=False).result()
        processes = [psutil.Process(), psutil.Process(first)]
        sockets = [s for p in processes for s in p.net_connections() if s.status == "LISTEN"]
        assert {s.laddr.ip for s in sockets} == {"127.0.0.1"}
        factory = in_run(2, tmp_path, kill_this_process)
        executor = client.get_executor(pure=False)
        keys = TINY | {"trials": 3, "pruner": "none"}
        result = tune("a2c", factory, out=tmp_path, executor=executor, workers=2, **keys)
        assert client.submit(os.getpid, pure=False).result() != first
    assert states(result.study) == ["COMPLETE"] * 3


@pytest.mark.skipif(not POSTGRES, reason="needs a PostgreSQL server: run under .ci/postgres")
@pytest.mark.usefixtures("quick_heartbeats")
def test_commands_share_a_postgresql_study_and_one_is_killed(tmp_path, in_process, capfd):
    keys = TINY | {"trials": 6, "storage": POSTGRES, "name": secrets.token_hex(4)}
    factory = hangs_in_run(2, tmp_path)
    commands = [
        in_process(partial(tune, "a2c", factory, out=tmp_path / out, **keys)) for out in "abc"
    ]
    victim = hung_worker(tmp_path).ppid()
    os.kill(victim, signal.SIGKILL)
    for command in commands:
        command.join()
    assert sorted(command.exitcode for command in commands) == [-signal.SIGKILL, 0, 0]

    result = tune("a2c", factory, out=tmp_path / "a", **keys)
    assert counted(result.study) == 6
    assert any("failed_trial" in trial.system_attrs for trial in result.study.trials)
    assert len({path.read_text() for path in tmp_path.glob("*/best.yaml")}) == 1
    password = result.study._storage._backend.engine.url.password
    files = [path.read_bytes() for path in tmp_path.glob("*/*")]
    shown = f"{files}{capfd.readouterr()}{result}{result.study.user_attrs}"
    assert password not in shown


@pytest.mark.parametrize(
    "url",
    [
        "postgresql+psycopg://me:{word}@127.0.0.1:{port}/db",
        "postgresql+psycopg://me@127.0.0.1:{port}/db?password={word}",
        "postgresql://me:a@{word}@127.0.0.1:{port}/db",
        "postgresql://me:{word}",
        "nonsense://me:{word}@127.0.0.1:{port}/db",
        "me:{word}@127.0.0.1",
    ],
)
@pytest.mark.parametrize("word", ["c0ffee42", "44088267"])
def test_no_error_shows_the_password(tmp_path, monkeypatch, url, word):
    monkeypatch.setattr("pg_plugins.tuning.storage._ATTEMPTS", 1)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = url.format(word=word, port=closed.getsockname()[1])
        with pytest.raises(ValueError, match="storage") as caught:
            Address.parse(url, tmp_path, "study").open()
    assert word not in "".join(traceback.format_exception(caught.value))


def test_a_misspelt_option_does_not_show_the_password(capsys):
    with pytest.raises(SystemExit):
        main(["tune", "--out", "out", "--storge", "postgresql://me:secret@127.0.0.1/db"])
    assert "--storge postgresql://... " in capsys.readouterr().err
