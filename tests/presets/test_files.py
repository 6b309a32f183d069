"""The shipped presets."""

import re
from dataclasses import replace
from functools import reduce
from pathlib import Path

import gymnasium as gym
import pytest

from benchmarks.presets import general
from benchmarks.presets.adopt import trimmed
from benchmarks.presets.jobs import held_out_seeds
from benchmarks.presets.scores import preset_runs
from pg_plugins import preset
from pg_plugins.presets.catalog import FOLDER, file_of
from pg_plugins.runs.settings import read_config, read_settings
from pg_plugins.tuning.parameters import setting_of
from pg_plugins.tuning.plan import StudyPlan
from pg_plugins.tuning.space import SearchSpace

STUDIES = Path(__file__).parents[2] / "tuning"
FILES = {file.stem: read_config(file) for file in sorted(FOLDER.glob("*.yaml"))}
STAND_INS = {"discrete": "FrozenLake-v1", "continuous": "MountainCarContinuous-v0"}

pytestmark = pytest.mark.filterwarnings("ignore:BruteForceSampler is experimental")


@pytest.mark.parametrize("name", FILES)
def test_every_preset_is_found_and_builds(name):
    algo, task = name.split("-", 1)
    tuned = preset(algo, FILES[name].get("env") or STAND_INS[task])
    assert (tuned.name, FILES[name]["algo"]) == (name, algo)
    assert tuned.build().n_envs == FILES[name].get("n_envs", 1)
    assert "seed" not in FILES[name]


@pytest.mark.parametrize("name", FILES)
def test_a_preset_is_a_point_of_its_studys_space(name):
    data = FILES[name]
    if "env" in data:
        plan = StudyPlan.from_settings(read_settings(STUDIES / f"{name}.yaml"))
        space = SearchSpace(plan.settings, plan.space, gym.make(plan.settings.env))
        assert file_of(data["algo"], data["env"]).stem == name
    else:
        plan, space = general.plan_and_space(read_config(general.STUDIES / f"{name}.yaml"))
        data = data | {"env": plan.settings.env}
    params = {}
    for p in space.parameters:
        *outer, key = setting_of(p.name).split(".")
        value = reduce(lambda inner, k: inner.get(k, {}), outer, data).get(key, p.default)
        params[p.name] = replace(p, default=value).nearest_to_default()
    assert trimmed(replace(space.settings(params), steps=data["steps"])) == data


def test_no_study_comes_near_the_held_out_seeds():
    plans = [StudyPlan.from_settings(read_settings(file)) for file in STUDIES.glob("*.yaml")]
    first = min(min(plan.run_seeds("search")) for plan in plans)
    assert max(max(held_out_seeds(run, 1000)) for _, run in preset_runs("")) < first


def test_the_docs_give_the_share_of_each_preset_as_it_is_now():
    """The seeds follow from the settings, so a changed preset must be measured again."""
    page = (STUDIES.parent / "docs" / "presets.md").read_text()
    listed = dict(re.findall(r"^\| ([a-z2]+-\w+) \|.* \| (\d+) \|$", page, re.MULTILINE))
    runs = dict(preset_runs("|".join(f"^{name}$" for name in listed)))
    assert listed == {name: str(held_out_seeds(run, 1)[0]) for name, run in runs.items()}
