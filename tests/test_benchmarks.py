"""The speed benchmark runs and judges rightly. Nothing here depends on how long anything takes."""

import json
import os
from dataclasses import replace
from functools import partial
from xml.etree import ElementTree

import pytest

from benchmarks import chart, envs, machine, scaling, speed, startup, training
from benchmarks.cases import ENV, US, Options
from benchmarks.contenders import contender
from benchmarks.workloads import CARTPOLE, Workload, groups

QUICK = Options(rounds=1, seconds=0, peers=("SB3",))
GROUPS = groups(0)


def tiny(workload):
    small = {"n_steps": 8}
    if workload.algorithm != "A2C":
        small["batch_size"] = 8
    if workload.algorithm.endswith("PPO"):
        small["n_epochs"] = 1
    return replace(workload, settings=workload.settings | small, n_envs=min(workload.n_envs, 2))


@pytest.mark.parametrize(
    "workload",
    [
        *GROUPS["random"][:3],
        *GROUPS["features"],
        *(x for x in GROUPS["many"] if x.vector in ("sync", "vector_entry_point")),
        GROUPS["large"][-1],
    ],
    ids=str,
)
def test_a_training_row_has_every_side(workload):
    result = training.measure(tiny(replace(workload, flops=False)), QUICK)
    speeds = result.figures["per_second"]
    assert list(speeds) == [US, "SB3", ENV]
    assert min(speeds.values()) > 0
    assert result.figures["ratio"] == speeds[US] / speeds["SB3"]
    assert result.met is not None
    assert result.met == training.judged(workload, speeds)[2]


@pytest.mark.parametrize(("target", "met"), [(1e-9, True), (1e9, False)])
def test_a_training_row_is_judged_by_its_target(target, met):
    assert training.measure(tiny(Workload("A2C", CARTPOLE, target=target)), QUICK).met is met


@pytest.mark.parametrize("library", [US, "SB3"])
@pytest.mark.parametrize("workload", [*GROUPS["masks"], GROUPS["recurrent"][-1]], ids=str)
def test_masked_and_recurrent_rows_train(workload, library):
    with contender(library, tiny(workload)) as work:
        assert work(16) == 16


@pytest.mark.parametrize(("library", "steps"), [(US, 32), ("SB3", 32), (ENV, 18)])
def test_contenders_count_the_steps_that_they_took(library, steps):
    with contender(library, tiny(Workload("PPO", CARTPOLE, n_envs=2))) as work:
        assert [work(17), work(17)] == [steps, steps]


def test_the_seed_draws_the_random_rows_only():
    first, again, other = (set(speed.cases("", Options(seed=seed))) for seed in (0, 0, 1))
    assert first == again
    assert {name.split(":")[0] for name in first ^ other} == {"random"}


@pytest.mark.parametrize(
    ("speeds", "env_bound", "ratio", "met"),
    [
        ({US: 30, "SB3": 10, "SBX": 20, ENV: 90}, None, 3, True),
        ({US: 15, "SB3": 10, "SBX": 5, ENV: 16}, None, 1.5, False),
        ({US: 30, "SB3": 10, "SBX": 20, ENV: 90}, 1.3, 1.5, False),
        ({US: 30, "SB3": 10, "SBX": 20, ENV: 36}, 1.3, 1.5, True),
        ({US: 40, "SB3": 10, "SBX": 20, ENV: 90}, 1.3, 2, True),
        ({US: 30, ENV: 90}, None, None, None),
    ],
)
def test_targets(speeds, env_bound, ratio, met):
    workload = Workload("PPO", CARTPOLE, peers=("SB3", "SBX"), target=2, env_bound=env_bound)
    workload = replace(workload, over_fastest=bool(env_bound))
    assert training.judged(workload, speeds)[::2] == (ratio, met)


def test_flops_match_a_count_on_paper():
    first, rest = 2 * (2 * 4 * 64), 2 * (2 * 64 * 64) + 2 * 64 * (2 + 1)
    forward, backward = first + rest, first + 2 * rest  # observations need no gradient
    assert training.flops_per_step(Workload("PPO", CARTPOLE)) == forward + 10 * (forward + backward)


def test_rows_are_printed_and_added_to_the_file(tmp_path, capsys):
    out = tmp_path / "speed.json"
    for pattern in ("predict: Dict", "evaluate_policy: CartPole|update: stock.*Gaussian"):
        speed.report(speed.cases(pattern, QUICK), out)
    saved, printed = json.loads(out.read_text()), capsys.readouterr().out
    assert [row["target"] for row in saved.values()] == ["12x", "12x", "1x", "1x", "1x", "5x"]
    assert all(f"| {name.split(': ')[1]} |" in printed for name in saved)
    assert printed.count("| Target | Met |") == 3


def test_a_saved_model_is_there_to_load(tmp_path):
    for call in ("save", "load"):
        startup.first_call(US, call, tmp_path / "model.zip")
    assert (tmp_path / "model.zip").exists()


def test_a_fresh_process_is_another_one():
    process = machine.in_fresh_process(os.getpid)
    assert process["value"] != os.getpid()
    assert 10 < process["peak_mb"] < 10_000


def test_scaling_knows_the_size_of_a_rollout():
    workload = tiny(Workload("PPO", partial(envs.flat, 100), n_envs=2))
    assert scaling.second_rollout(US, workload)[1] == 8 * 2 * 100 * 4 / 1e6


def test_the_chart_draws_rows_that_exist_and_names_those_missing(tmp_path, capsys):
    assert set(chart.ROWS) <= set(speed.cases("", QUICK))
    results, image = tmp_path / "speed.json", tmp_path / "speed.svg"
    rows = {name: {"per_second": {US: 7000, "SB3": 2000}} for name in chart.ROWS}
    results.write_text(json.dumps(rows))
    chart.main([str(results), str(image)])
    assert ElementTree.parse(image).getroot().tag.endswith("svg")
    assert image.read_text().count("7,000  (3.5x)") == len(rows)

    name, _ = rows.popitem()
    results.write_text(json.dumps(rows))
    with pytest.raises(SystemExit):
        chart.main([str(results), str(image)])
    assert name in capsys.readouterr().err
