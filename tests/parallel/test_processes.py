"""Errors, signals and endings leave a ParallelVecEnv usable or clearly broken, and leak nothing."""

import gc
import os
import signal
import subprocess
import sys
import time
from contextlib import closing
from copy import deepcopy
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch

from pg_plugins import ParallelVecEnv
from pg_plugins.parallel.cores import available_cores
from tests.parallel import toys
from tests.parallel.toys import Echo


@pytest.fixture
def env(tmp_path):
    makers = [partial(Echo, length=99, log=tmp_path / str(row)) for row in range(3)]
    with closing(ParallelVecEnv(makers, 3)) as env:
        env.reset()
        workers = workers_of(env)
        yield env
    assert not any(worker.is_running() for worker in workers)


def workers_of(env):
    return [psutil.Process(pid) for pid in set(env.env_method("run", os.getpid)) - {os.getpid()}]


def assert_usable(env):
    for actions in [5, 6, 7], [8, 9, 10]:
        assert [info["action"] for info in env.step(actions)[3]] == actions


@pytest.mark.parametrize("row", [0, 1, 2])
def test_an_error_keeps_its_type_and_traceback(env, row):
    env.set_attr("fault", toys.fail, row)
    with pytest.raises(KeyError, match="the env's own words") as caught:
        env.step([0] * 3)
    assert row == 0 or caught.match(rf"(?s)worker of env {row}:.*toys\.py.*in fail")
    assert_usable(env)


def test_an_error_of_a_local_class():
    class Local(Exception):
        pass

    def fail():
        raise Local

    with closing(ParallelVecEnv([Echo] * 2, 2)) as env, pytest.raises(Local):
        env.env_method("run", fail, indices=1)


def test_what_cannot_be_pickled(env):
    with pytest.raises(RuntimeError, match="Awkward: this and that"):
        env.env_method("run", toys.fail_awkwardly, indices=1)
    with pytest.raises(TypeError, match="cannot pickle 'generator'"):
        env.get_attr("unpicklable")
    with pytest.raises(TypeError, match="cannot be copied"):
        deepcopy(env)
    assert_usable(env)


def test_a_long_answer_that_nobody_took(env):
    env.set_attr("fault", toys.fail, 0)
    with pytest.raises(KeyError):
        env.step([bytes(10**6)] * 3)
    assert_usable(env)


@pytest.mark.parametrize("in_step", [True, False])
@pytest.mark.parametrize("size", [1, 10**6])
def test_a_killed_worker(env, in_step, size):
    if in_step:
        env.set_attr("fault", toys.die, 1)
    else:
        workers_of(env)[0].kill()
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"has died: it was killed by signal 9"):
            env.step([bytes(size)] * 3)


def test_sigterm_ends_a_worker_if_the_parent_has_no_handler(env):
    workers_of(env)[0].terminate()
    with pytest.raises(RuntimeError, match="killed by signal 15"):
        env.step([0] * 3)


@pytest.mark.parametrize(("seconds", "goes_on"), [(0.2, True), (600, False)])
def test_ctrl_c_in_a_step(monkeypatch, env, seconds, goes_on):
    monkeypatch.setattr("pg_plugins.parallel.worker._PATIENCE", 0.2)
    env.set_attr("fault", partial(toys.press_ctrl_c, seconds), 2)
    with pytest.raises(KeyboardInterrupt):
        env.step([0] * 3)
    if goes_on:
        assert_usable(env)


def test_idle_workers_sleep(env):
    assert_usable(env)
    workers = workers_of(env)
    before = sum(sum(worker.cpu_times()[:2]) for worker in workers)
    time.sleep(0.5)
    assert sum(sum(worker.cpu_times()[:2]) for worker in workers) - before < 0.05


def test_close_closes_every_env(env, tmp_path):
    env.close()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "1", "2"]
    with pytest.raises(RuntimeError, match="has been closed"):
        env.reset()


def test_a_dropped_env_ends_its_workers():
    [worker] = workers_of(ParallelVecEnv([Echo] * 2, 2))
    gc.collect()
    assert not worker.is_running()


def test_a_fork_may_use_torch_after_the_parents_threads():
    def total():
        return torch.ones(10**6).exp().sum().item()

    torch.set_num_threads(2)
    expected = total()
    with closing(ParallelVecEnv([Echo] * 2, 2)) as env:
        assert env.env_method("run", total, indices=1) == [pytest.approx(expected, rel=1e-4)]


@pytest.mark.parametrize(
    ("makers", "workers", "error", "words"),
    [
        ([], 2, ValueError, "one or more functions"),
        ([Echo()], 2, ValueError, "one or more functions"),
        *(([Echo], bad, ValueError, "workers must be") for bad in (0, -1, 1.5, "2", True)),
        ([Echo, toys.fail, Echo], 3, KeyError, "own words"),
        ([Echo, toys.fail, Echo, Echo], 2, KeyError, "own words"),
        ([Echo, dict], 2, ValueError, "not a Gymnasium"),
        ([Echo, toys.die], 2, RuntimeError, "has died"),
        ([partial(lambda env: env, Echo())] * 4, 2, ValueError, "same instance"),
    ],
)
def test_a_failed_start_leaves_no_process(makers, workers, error, words):
    before = set(psutil.Process().children())
    with pytest.raises(error, match=words):
        ParallelVecEnv(makers, workers)
    assert set(psutil.Process().children()) <= before


_SCRIPT = """
import os, sys, time
import gymnasium as gym
from tests.parallel.toys import Echo, has_torch

class Mine(Echo):
    pass

class MyWrapper(gym.Wrapper):
    pass

if __name__ == "__main__":
    from pg_plugins import ParallelVecEnv

    gym.register("Mine-v0", Mine, disable_env_checker=True)
    makers = [lambda: MyWrapper(gym.make("Mine-v0"))] * 2
    envs = [ParallelVecEnv(makers, 2, start_method=method) for method in ("spawn", "fork")]
    assert envs[0].env_method("run", has_torch) == [True, False]
    for env in envs:
        assert env.env_is_wrapped(MyWrapper) == [True, True]
    print(*(env.env_method("run", os.getpid)[1] for env in envs), flush=True)
    envs[1].env_method("run", lambda: time.sleep(int(sys.argv[1])), indices=1)
"""


@pytest.mark.parametrize("is_killed", [True, False])
def test_a_script_that_never_closes_leaves_nothing(tmp_path, is_killed):
    (script := tmp_path / "script.py").write_text(_SCRIPT)
    with subprocess.Popen(
        [sys.executable, script, "600" if is_killed else "0"],
        env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as parent:
        pids = parent.stdout.readline().split()
        if is_killed:
            parent.kill()
        # The pipes end only when every process that inherited them has.
        _, errors = parent.communicate(timeout=60)
    assert errors == ""  # Python reports any semaphore or shared memory that was left.
    assert len(pids) == 2
    assert parent.returncode == (-signal.SIGKILL if is_killed else 0)


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        ({"cpu.max": "max 100000\n"}, 8),
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"a/cpu.max": "50000 100000\n", "a/b/cpu.max": "400000 100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 8),
        ({"cpu/cpu.cfs_quota_us": "200000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 2),
    ],
)
def test_available_cores(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 8)
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": "0::/a/b\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert available_cores(tmp_path) == cores
