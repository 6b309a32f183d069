"""The tutorial's commands, in order, on budgets too small to learn anything."""

import re
import shlex
from pathlib import Path

from tests.scripts import run_script

PAGE = (Path(__file__).parents[2] / "docs/tutorial.md").read_text()
SMALL = {
    "--steps 20000": "--steps 32 --set n_steps=32 --set batch_size=32 --set n_epochs=1",
    "--seeds 5": "--seeds 2",
    "--episodes 100": "--episodes 2",
    "--trials 20": "--trials 1 --set finalist_seeds=1 --set test_seeds=1 --set episodes=1",
}


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.S | re.M)


def test_each_step_works_on_what_the_one_before_left(tmp_path):
    (tmp_path / "docking.py").write_text(*blocks("python"))
    commands = "".join(blocks("sh")[1:])
    for large, small in SMALL.items():
        commands = commands.replace(large, small)
    calls = [f"assert not main({shlex.split(line)[1:]})" for line in commands.splitlines()]
    run_script("\n".join(["from pg_plugins.cli import main", *calls, *blocks("py")]), tmp_path)
    assert re.search(r"\[\[ ?-?\d\.", (tmp_path / "stdout.txt").read_text().splitlines()[-1])
    assert "Probability of improvement" in (tmp_path / "report.html").read_text()
