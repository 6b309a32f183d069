"""`pg-plugins compare`, on folders that are written here with known numbers."""

import base64
import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import yaml

from pg_plugins import PPO
from pg_plugins.cli import main
from pg_plugins.comparing.curves import read_curve
from pg_plugins.comparing.figures import band_of
from pg_plugins.comparing.groups import groups_by_env
from pg_plugins.comparing.runs import TRAINING, read_runs
from tests.cli import helpers

LOG = "time/total_timesteps,rollout/ep_rew_mean,time/time_elapsed\n"


@pytest.fixture
def compare(tmp_path, monkeypatch, capsys):
    """Returns what the command printed, with single spaces."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        assert main(["compare", *arguments]) == status
        printed = capsys.readouterr()
        assert printed.err.count("\n") == status
        return re.sub(" +", " ", printed.err or printed.out)

    return run


def write(name, scores, first_seed=0, **settings):
    """Each seed's return rises evenly to its score. A run with a score of None stops halfway."""
    settings = {"algo": "ppo", "env": "Toy-v0", "steps": 1000} | settings
    for seed, score in enumerate(scores, first_seed):
        (folder := Path(name, f"seed-{seed}")).mkdir(parents=True)
        (folder / "settings.yaml").write_text(yaml.dump(settings | {"seed": seed}))
        shares = [0.25, 0.5] if score is None else [0.25, 0.5, 1]
        rows = [f"{x * settings['steps']:.0f},{x * (score or 0)},{x * 8:.0f}\n" for x in shares]
        (folder / "progress.csv").write_text(f"{LOG}10,,0\n{''.join(rows)}")
        if score is not None:
            result = {"steps": settings["steps"], "mean_return": score}
            (folder / "result.yaml").write_text(yaml.dump(result))


def figure_texts(html):
    images = map(base64.b64decode, re.findall(r'base64,([^"]*)', html))
    return [list(ElementTree.fromstring(svg).itertext()) for svg in images]


def test_groups_scores_chances_and_settings(compare):
    write("slow", [1, 2, 3, 4, 100], gamma=0.9, ent_coef=0)
    write("fast", [3, 5, 6], gamma=0.99, ent_coef=0)
    write("more", [7, -50], 3, gamma=0.99, ent_coef=0.0, device="cuda", env_wrapper=None)
    write("other", [9], algo="a2c", env="Else-v0")
    Path("other/seed-0/evaluations.csv").write_text("steps,seconds,mean_return\n5,0.5,1\n9,0.7,9\n")
    text = compare("slow", "fast", "more", "other", "./slow/seed-1", "--out", "report.html")
    assert re.search(r"gamma=0.99 5 1,000 4.67 \[.*\nPPO, gamma=0.9 5 1,000 3.0 \[", text)
    assert "PPO, gamma=0.99 PPO, gamma=0.9 0.58 [" in text  # (2.5 + 4 + 4 + 4 + 0) / 25
    assert "A2C 1 1,000 9.000 other\n\nOne seed gives no interval." in text
    html = Path("report.html").read_text()
    assert "<tr><td>gamma</td><td>0.99</td><td>0.9</td></tr></table>" in html
    assert "ent_coef" not in html
    titles = ["Final returns", "Learning curves in training", "Final returns"]
    titles += ["Learning curves in evaluation", "Learning curves in training"]
    assert re.findall('alt="(.*?)"', html) == titles


def test_unfinished_and_diverged_runs(compare):
    write("a", [10, 30, None, float("nan")])
    write("b", [None], algo="a2c")
    write("c", [2], steps=2000)
    write("d", [float("inf")], algo="trpo")
    write("e", [5], algo="npg")
    Path("e/seed-0/result.yaml").rename("e/seed-0/result-1000.yaml")  # It is being extended.
    text = compare(".", "--out", "report.html")
    assert "PPO, steps=1000 3 of 4 1,000 14.00 [" in text  # The NaN counts as 2.
    for name in ("A2C", "TRPO", "NPG"):
        assert f"{name} 0 of 1 1,000 none" in text
    assert "not scored: a/seed-2, b/seed-0, e/seed-0." in text
    assert "worst on this env: a/seed-3, d/seed-0." in text
    assert "differ in length" in text
    [[finished, unfinished]] = groups_by_env(read_runs([Path("a"), Path("b")])).values()
    for column, end in enumerate([1000, 8]):
        x, middle, low, high = band_of(finished, TRAINING, column)
        assert (x[0], x[-1]) == (end / 4, end)
        np.testing.assert_allclose([low, middle, high], np.outer([10, 20, 30], x / end))
    assert band_of(unfinished, TRAINING, 0)[0, -1] == 500


def test_seeds_of_different_pace_keep_their_whole_curve(compare):
    write("run", [1, 1])
    Path("run/seed-0/progress.csv").write_text(f"{LOG}1,0,0.5\n2,10,1.5\n")
    Path("run/seed-1/progress.csv").write_text(f"{LOG}1,0,2.5\n2,20,3.5\n")
    [[group]] = groups_by_env(read_runs([Path("run")])).values()
    seconds, returns, *_ = band_of(group, TRAINING, 1)
    np.testing.assert_allclose(
        np.interp([0.5, 1, 2, 3, 3.5], seconds, returns), [0, 2.5, 5, 10, 15]
    )


def test_rows_within_a_whole_second_keep_their_order(compare):
    write("run", [1])
    Path("run/seed-0/progress.csv").write_text(f"{LOG}1,0,0\n2,5,0\n3,10,1\n4,15,1\n")
    [[group]] = groups_by_env(read_runs([Path("run")])).values()
    seconds, returns, *_ = band_of(group, TRAINING, 1)
    assert returns[[0, -1]].tolist() == [0, 15]
    np.testing.assert_allclose(returns, 10 * seconds)


def test_a_repeated_seed_is_not_a_further_sample(compare):
    write("before", [1, 2])
    write("after", [3, 4, 5])
    text = compare("before", "after")
    assert "PPO, after 3 1,000 4.000 [" in text
    assert "PPO, before 2 1,000 1.500 [" in text


def test_a_run_that_started_from_a_model_stands_apart(compare):
    write("runs", [1, 2])
    Path("runs/seed-1/origin.yaml").write_text("model: /old.zip")
    assert "PPO, from=/old.zip 1 1,000 2.000" in compare("runs")


def test_names_and_settings_stay_text(compare):
    write("<b>$\\x{$\x1b日本", [1], env="<i>&", note="<script>" * 9)
    write("_plain", [2], env="<i>&")
    assert "\x1b" not in compare(".", "--out", "report.html")
    html = Path("report.html").read_text()
    assert not re.search("<(b|i|script)>", html)
    assert "&lt;script&gt;" in html
    assert r"PPO, \_plain &amp; 1" in html
    for texts in figure_texts(html):
        assert "PPO, <b>$\\x{$\\x1b日本" in texts


def test_a_named_file_is_played(compare):
    write("run", [123], env="CliCountdown-v0")
    PPO("MlpPolicy", helpers.Countdown()).save("run/seed-0/best_model.zip")
    text = compare("run", "run/seed-0/best_model.zip")
    assert "PPO, model.zip 1 1,000 123.0 run" in text
    assert "PPO, best_model.zip 1 1,000 5.000 run" in text


def test_a_reported_score_is_used_without_playing(compare):
    write("run", [1], learning_rate=0.1 + 0.2)
    write("other", [1], learning_rate=1e-5 / 3)
    assert "learning_rate=3.33333e-06 " in compare("run", "other")
    folder = Path("run/seed-0")
    # A callback ended this run early.
    (folder / "result.yaml").write_text("{steps: 900, mean_return: 7, best: {mean_return: 8}}")
    (folder / "result-500.yaml").write_text("{steps: 500, mean_return: 3}")
    models = [folder / "best_model.zip", folder / "model-500.zip"]
    for model in models:
        model.touch()
    runs = read_runs([folder, *models])
    ends = [(run.score, run.settings["steps"], run.curves[TRAINING][-1, 0]) for run in runs]
    assert ends == [(7, 1000, 1000), (8, 1000, 1000), (3, 500, 500)]


def test_bad_input_gets_one_line_and_changes_nothing(compare):
    write("run", [1])
    Path("study.yaml").touch()
    Path("empty").mkdir()
    Path("link.html").symlink_to("run/seed-0/progress.csv")
    before = helpers.contents(Path("run/seed-0"))
    for out in ("run/seed-0/progress.csv", "link.html", "run"):
        assert "ends in .html" in compare("run", "--out", out, status=1)
    assert "study's own report" in compare("run", "--out", "report.html", status=1)
    assert helpers.contents(Path("run/seed-0")) == before
    assert "nothing at missing" in compare("run", "missing", status=1)
    assert "empty holds no run" in compare("empty", status=1)
    assert "neither a run's folder" in compare("run/seed-0/progress.csv", status=1)
    for text, cause in {f'{LOG}\n"2,048",1,1': "line 3: '2,048'", "a,b\n": "no column"}.items():
        Path("run/seed-0/progress.csv").write_text(text)
        assert cause in compare("run", status=1)
    Path("run/seed-0/progress.csv").write_text(f"{LOG}2.000,1,1".replace(",", ";"))
    assert "'2.000' is not a whole number" in compare("run", status=1)
    Path("run/seed-0/result.yaml").write_text("steps: 1000")
    assert "no number for mean_return" in compare("run", status=1)


@pytest.mark.parametrize(
    "text",
    [
        "steps,seconds,mean_return\n1000,0.5,-1.25\n200000,2,3\n",
        "\ufeffsteps;seconds;mean_return\r\n1000;0,5;-1,25\r\n2,00E+05;2;3\r\n;;\r\n",
        'My run,,\n\n"Mean Return", "steps","seconds",\n3,2E5,2,\n"-1.25", 1000.0,.5,\n',
        "steps\tseconds\tmean_return\r1000\t0.5\t-1.25\r200000\t2\t3",
    ],
)
def test_a_file_that_a_spreadsheet_saved(tmp_path, text):
    (path := tmp_path / "evaluations.csv").write_bytes(text.encode())
    curve = read_curve(path, ("steps", "seconds", "mean_return"))
    assert curve.tolist() == [[1000, 0.5, -1.25], [200_000, 2, 3]]
