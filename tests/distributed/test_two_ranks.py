"""Two real ranks on loopback. One pair of processes runs all the scenarios."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from filelock import FileLock

from pg_plugins import PPO
from tests.distributed.same_data import CASES

ROOT = Path(__file__).parents[2]


def python(*arguments, cwd=ROOT):
    variables = os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, *map(str, arguments)]
    run = subprocess.run(
        command, cwd=cwd, env=variables, capture_output=True, text=True, timeout=600
    )
    assert run.returncode == 0, run.stderr
    return run


def torchrun(script, folder, *arguments):
    (folder / "train.py").write_text(script)
    return python("-m", "tests.distributed.torchrun", "train.py", *arguments, cwd=folder)


class Pair:
    """Index it with a scenario's name for what each rank returned."""

    def __init__(self, folder):
        self.folder = folder
        self.exit_codes = python("-m", "tests.distributed.pair", folder).stdout.strip()
        self.outputs = [(folder / f"output{n}.txt").read_text() for n in range(2)]
        self.results = [pickle.loads((folder / f"results{n}.pickle").read_bytes()) for n in (0, 1)]

    def __getitem__(self, name):
        found = [results[name] for results in self.results]
        for result in found:
            if isinstance(result, Exception):
                raise result
        return found


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """The test workers share one run."""
    base = tmp_path_factory.getbasetemp()
    base = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    with FileLock(base / "pair.lock"):
        if not (saved := base / "pair.pickle").exists():
            saved.write_bytes(pickle.dumps(Pair(tmp_path_factory.mktemp("pair"))))
    return pickle.loads(saved.read_bytes())


@pytest.mark.parametrize("case", CASES)
def test_two_ranks_make_the_update_of_one_process(pair, case):
    (first, alone), (second, _) = pair[case]
    np.testing.assert_array_equal(first["change"], second["change"])
    assert np.abs(alone["change"]).max() > 1e-3
    np.testing.assert_allclose(first["change"], alone["change"], rtol=2e-3, atol=2e-5)
    assert first["logs"] == pytest.approx(alone["logs"], rel=2e-3, abs=2e-5)
    assert {"train/grad_norm", "train/entropy_loss"} <= first["logs"].keys()
    assert first["episodes"] == second["episodes"] == alone["episodes"] != []
    assert first["steps"] == second["steps"]
    assert first["may_split"] or "pieces" not in case
    if not case.startswith("REINFORCE"):  # whose envs idle for as long as their own rank plays
        assert first["steps"] == alone["steps"]


def test_the_ranks_can_agree_on_values(pair):
    first, second = pair["api"]
    assert first[:-1] == (0, 2, True, False, {"from": 0}, [0, 1], 7)
    assert second[:-1] == (1, *first[1:-1])
    assert first[-1].startswith("ZeroDivisionError")
    assert second[-1].startswith("RuntimeError: Rank 0 failed with ZeroDivisionError")


def test_lazy_layers_buffers_and_optimisers_are_identical_without_a_seed(pair):
    np.testing.assert_equal(*pair["identical_state"])


def test_no_two_ranks_draw_the_same_numbers(pair):
    first, second = pair["streams"]
    for case in first.keys() - {"one process"}:
        assert len({*first[case], *second[case]}) == 8, case
    assert first["seeded"] == first["again"] == first["one process"]
    assert second["seeded"] == second["again"]


def test_a_rank_may_have_no_rows(pair):
    first, second = pair["rank_without_rows"]
    np.testing.assert_equal(first, second)
    assert all(np.isfinite(state).all() and steps >= 20 for state, steps, _ in first)


def test_a_minibatch_costs_one_exchange_and_a_step_none(pair):
    (few, many), path = pair["exchanges"][0]
    assert many - few == 8 - 2
    assert (path["gradient"], path["optimizer"]) == ("traced", "fused")
    assert pair["TRPO"][0][0]["path"]["natural gradient"] == "traced"


def test_vec_normalize_counts_each_observation_of_each_rank_once(pair):
    (seen, *first), (more, *second) = pair["vec_normalize"]
    np.testing.assert_equal(first, second)
    every = np.array(seen + more, dtype=np.float64)
    expected = {"mean": every.mean(0), "var": every.var(0), "count": len(every)}
    for name, value in expected.items():
        np.testing.assert_allclose(first[0][name], value, rtol=1e-4)
    assert first[1]["count"] == pytest.approx(72, abs=0.001)


def test_a_callback_on_one_rank_stops_all(pair):
    first, second = pair["stops"]
    np.testing.assert_equal(first, second)
    assert max(first[0][0], first[1][0]) < 1000
    assert first["threshold"][0] == 2 * 12 + 2 * 16  # Rank 1 finishes its second rollout.


@pytest.mark.parametrize(
    ("case", "own", "others"),
    [
        ("observation", "NotFinite: The observation", "NotFinite: Rank 1 failed"),
        ("overflow", "NotFinite: The update overflowed", "NotFinite: Rank 1 failed"),
        ("env", "ZeroDivisionError", "RuntimeError: Rank 1 failed with ZeroDivisionError"),
    ],
)
def test_an_error_on_one_rank_is_raised_on_all_and_they_can_go_on(pair, case, own, others):
    first, second = (found[case] for found in pair["errors"])
    assert first[0].startswith(others)
    assert second[0].startswith(own)
    assert first[1]
    np.testing.assert_equal(first[1:], second[1:])


def test_ranks_that_differ_are_refused_by_name(pair):
    first, second = pair["refusals"]
    assert first == second
    for name, error in first.items():
        assert error.startswith("BadSetting")
        assert name in error


def test_only_rank_0_writes_and_prints(pair):
    first, second = pair["files"]
    saved = ["rl_model_64_steps", "rl_model_vecnormalize_64_steps"]
    assert first == ["alone", "best_model", "evaluations", "events", *saved]
    assert second == []
    assert "total_timesteps" in pair.outputs[0]
    assert "64/64" in pair.outputs[0]
    assert pair.outputs[1] == ""


def test_all_ranks_load_what_was_just_saved_and_draw_new_numbers(pair):
    first, second = pair["save_and_load"]
    for state in (*first["states"], *second["states"]):
        np.testing.assert_array_equal(state, first["states"][0])
    np.testing.assert_array_equal(first["after"], second["after"])
    assert first["steps"] == second["steps"] == 64
    assert len({x for found in (first, second) for x in found["first"] + found["resumed"]}) == 16
    assert all(found["missing"].startswith("FileNotFoundError") for found in (first, second))


def test_a_solver_that_stops_sooner_on_one_rank_stops_all(pair):
    assert pair["solvers_that_disagree"] == [[3.0, 0.0]] * 2


def test_a_killed_rank_ends_the_other_with_an_error(pair):
    assert pair.exit_codes == "[1, -9]"
    assert "RankLost: Rank 0 was waiting for the others. One may have ended" in pair.outputs[0]


def test_the_checkpoint_resumes_in_one_process(pair):
    model = PPO.load(pair.folder / "model", gym.make("CartPole-v1"))
    assert not model.distributed
    assert model.learn(8, reset_num_timesteps=False).num_timesteps == 32 + 8


def test_distributed_needs_torchrun(pair):
    with pytest.raises(ValueError, match=r"torchrun.*not set: RANK, WORLD_SIZE"):
        PPO("MlpPolicy", "CartPole-v1", distributed=True)
    with pytest.raises(ValueError, match="torchrun"):
        PPO.load(pair.folder / "model", distributed=True)


def test_the_documented_script_runs_and_resumes_under_torchrun(pair, tmp_path):
    (tmp_path / "model.zip").write_bytes((pair.folder / "model.zip").read_bytes())
    script = (ROOT / "docs/more-machines.md").read_text().split("```py\n")[2].split("```")[0]
    run = torchrun(script.replace("1_000_000", "100").replace("100_000", "1"), tmp_path)
    assert "Warning" not in run.stderr
    assert PPO.load(tmp_path / "model").num_timesteps == 32 + 2 * 8 * 8
