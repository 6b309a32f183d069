import time

import pytest

from pg_plugins.runs.log import RunLog


def write(log, step, **values):
    values = {key.replace("__", "/"): value for key, value in values.items()}
    log.write(values, dict.fromkeys(values, ("",)), step)


def test_a_resumed_log_drops_undone_rows_and_carries_the_clock_on(tmp_path, monkeypatch):
    clock = [100.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    def write_after(seconds, step, **values):
        clock[0] += seconds
        write(log, step, time__time_elapsed=0, **values)

    path = tmp_path / "progress.csv"
    log = RunLog(path, 0)
    write_after(1.25, 10)
    with log.paused():
        clock[0] += 50
    write_after(1, 20, rollout__ep_rew_mean=0.0)
    write_after(7, 30, rollout__ep_rew_mean=9.0)
    log.save()

    log = RunLog(path, 20)
    write_after(0.5, 30, rollout__ep_rew_mean=0.5)
    log.save()
    assert log.column("rollout/ep_rew_mean") == {20: 0.0, 30: 0.5}
    assert path.read_text().splitlines() == [
        "time/total_timesteps,time/time_elapsed,rollout/ep_rew_mean",
        "10,1.25,",
        "20,2.25,0.0",
        "30,2.75,0.5",
    ]


def test_a_damaged_log_is_named(tmp_path):
    (tmp_path / "progress.csv").write_text("a;b\n1;2\n")
    with pytest.raises(ValueError, match=r"progress\.csv is damaged"):
        RunLog(tmp_path / "progress.csv", 10)
