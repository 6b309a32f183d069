"""`benchmarks.presets` at tiny sizes. Nothing here depends on how long anything takes."""

import math
from pathlib import Path
from xml.etree import ElementTree

import pytest

from benchmarks.presets import dependable, general, scores, solve
from benchmarks.presets.__main__ import parser
from benchmarks.presets.ablation import on_and_off
from benchmarks.presets.jobs import held_out_seeds
from pg_plugins.runs.yaml_data import dump_yaml, read_yaml

KEPT = {"algo": "ppo", "env": "CartPole-v1", "steps": 64, "n_steps": 32, "batch_size": 32}
SMALL = ["--seeds", "2", "--episodes", "1"]


@pytest.fixture
def run(presets, tmp_path, monkeypatch, capsys):
    """Runs a command, once a study has been adopted."""

    def run(*words):
        arguments = vars(parser().parse_args(words))
        arguments.pop("run")(**arguments)
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    layers = {"net_arch": [64, 64], "activation_fn": "ReLU"}
    best = KEPT | {"seed": 7, "gamma": 0.99, "policy": "MlpPolicy", "policy_kwargs": layers}
    Path("best.yaml").write_text(dump_yaml(best))
    run("adopt", ".", "unfinished")
    return run


def test_adopt_leaves_out_the_seed_and_the_defaults(run, presets):
    expected = KEPT | {"policy_kwargs": {"activation_fn": "ReLU"}}
    assert {f.name: read_yaml(f) for f in presets.iterdir()} == {"ppo-cartpole.yaml": expected}


def test_finished_runs_are_reused_unless_a_setting_changed(run, monkeypatch):
    command = ["scores", "cart", *SMALL, "--evaluations", "2"]
    table = run(*command)
    assert "| ppo-cartpole | preset | 64 |" in table
    monkeypatch.setattr(scores, "build_model", None)
    assert run(*command) == table
    with pytest.raises(TypeError, match="not callable"):
        run(*command, "--settings", "defaults")


def test_dependable_counts_the_final_scores_that_reach_the_threshold(run, monkeypatch):
    jobs, finals = [], iter([[475.0], [474.0], None, *[[500.0]] * 37])

    def curve(**job):
        jobs.append(job)
        return next(finals)

    monkeypatch.setattr(scores, "curve", curve)
    row = run("dependable").splitlines()[-1]
    seeds = [job["run"]["seed"] for job in jobs]
    assert row == f"| ppo-cartpole | 64 | 38 of 40 | diverged | 500 | {seeds[0]} |"
    assert (len(set(seeds)), {job["episodes"] for job in jobs}) == (40, {100})


def test_changed_settings_get_new_seeds():
    assert held_out_seeds(KEPT, 3) == held_out_seeds(dict(reversed(KEPT.items())), 40)[:3]
    assert set(held_out_seeds(KEPT, 40)).isdisjoint(held_out_seeds(KEPT | {"gamma": 0.9}, 40))


def test_the_summary_of_curves():
    finals, mean, _, best_of_mean, mean_of_best = scores.summary([[10, 2, 3], [0, 10, 5]])
    assert (finals, mean, best_of_mean, mean_of_best) == ("3.0, 5.0", "4.0", "6.0", "10.0")
    assert scores.summary([[1], None])[:2] == ["1.0, diverged", "-"]


@pytest.mark.parametrize(
    ("threshold", "ours", "theirs"), [(1, "(32)", "(256)"), (501, *["unsolved after"] * 2)]
)
def test_solve_stops_at_the_first_update_that_passes(run, monkeypatch, threshold, ours, theirs):
    monkeypatch.setattr(solve, "TASKS", {"CartPole-v1": 32})
    monkeypatch.setitem(dependable.SOLVED_AT, "CartPole-v1", threshold)
    *_, first, second = run("solve", *SMALL, "--steps", "300").splitlines()
    assert (first.count(ours), second.count(theirs)) == (2, 2)


def test_an_unsolved_run_is_slower_than_any_other():
    quick, slow = {"solved": False, "seconds": 1}, {"solved": True, "seconds": 5}
    assert solve.median_seconds([quick, slow, slow]) == 5
    assert solve.median_seconds([quick, quick, slow]) == math.inf


def test_the_zoos_side_has_its_normalisation_and_schedules():
    model, steps = solve.zoo_model("Acrobot-v1", 0)
    assert (model.n_envs, steps, model.get_vec_normalize_env().norm_obs) == (16, 10**6, True)
    assert solve.zoo_model("CartPole-v1", 0)[0].clip_range(0.5) == pytest.approx(0.1)


def test_the_story_is_drawn(run):
    sizes = [*SMALL, "--steps", "64", "--evaluations", "2"]
    assert run("story", "reinforce|critic", *sizes, "--image", "s.svg").count("final") == 4
    assert ElementTree.parse("s.svg").getroot().tag.endswith("svg")


def test_an_option_is_scored_on_and_off(run):
    table = run("ablation", "cartpole", *SMALL, "--steps", "64", "--evaluations", "2")
    assert "| `recompute_advantages`, or off | ppo, CartPole-v1 |" in table
    line = {"start": 3, "end": 1}
    assert [on_and_off(line, other) for other in ("its start", "its mean")] == [
        (line, 3),
        (line, 2),
    ]


def test_a_general_study_writes_a_preset_that_is_scored_on_other_envs(run, presets, monkeypatch):
    study = {key: value for key, value in KEPT.items() if key != "env"} | {
        "trials": 2,
        "space": {"learning_rate": [0.001]},
        "tasks": {"CartPole-v1": [32, 0, 500], "FrozenLake-v1": [32, 0, 1]},
        "held_out": {"Blackjack-v1": 32},
    }
    Path("ppo-discrete.yaml").write_text(dump_yaml(study))
    monkeypatch.setattr(general, "STUDIES", Path())
    run("generalize", "discrete")
    found = read_yaml(presets / "ppo-discrete.yaml")
    assert (found["learning_rate"], found["steps"], "env" in found) == (0.001, 64, False)
    assert "| ppo-discrete | Blackjack-v1 | 32 |" in run("unknown", "discrete", *SMALL)
