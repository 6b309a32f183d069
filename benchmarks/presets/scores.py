"""Each preset's scores on seeds that no study used."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.presets.jobs import held_out_seeds, results
from benchmarks.timing import header, row
from pg_plugins.functional.errors import NotFinite
from pg_plugins.presets import catalog
from pg_plugins.presets.api import with_preset
from pg_plugins.runs.models import build_model
from pg_plugins.runs.settings import Settings, read_config
from pg_plugins.tuning.callbacks import CurveCallback
from pg_plugins.tuning.envs import Envs
from pg_plugins.tuning.plan import EVALUATION_OFFSET
from pg_plugins.tuning.verdict import Verdict

SOURCES = {"preset": catalog.find_preset, "general": catalog.general, "defaults": None}


def settings_from(source: str, given: dict[str, Any]) -> dict[str, Any]:
    if (choose := SOURCES[source]) is None:
        return Settings.from_data(given).to_data()
    settings, match = with_preset(given, choose)
    if match.name is None:
        raise ValueError(f"there is no {source} file for {settings.algo} on {settings.env}")
    return settings.to_data()


def preset_runs(
    pattern: str, steps: int | None = None, source: str = "preset"
) -> Iterator[tuple[str, dict[str, Any]]]:
    """The name of each matching preset for one env, and the run that `source` makes of it."""
    for file in sorted(catalog.FOLDER.glob("*.yaml")):
        data = read_config(file)
        if "env" in data and re.search(pattern, file.stem):
            given = {"algo": data["algo"], "env": data["env"], "steps": steps or data["steps"]}
            yield file.stem, settings_from(source, given)


def curve(run: dict[str, Any], evaluations: int, episodes: int) -> list[float] | None:
    """Mean returns of deterministic episodes on other envs, or None if the run diverged."""
    settings = Settings.from_data(run)
    envs = Envs(settings, None)
    with envs.for_training(settings.n_envs) as env, envs.for_evaluation(episodes) as own:
        callback = CurveCallback(own, evaluations, episodes, run["seed"] + EVALUATION_OFFSET)
        try:
            build_model(settings, env).learn(settings.steps, callback, log_interval=None)
        except NotFinite:
            return None
    return callback.curve


def curves_of(
    run: dict[str, Any], seeds: list[int], out: Path, workers: int, **scoring: int
) -> list[list[float] | None]:
    return results(curve, [{"run": run | {"seed": seed}} | scoring for seed in seeds], out, workers)


def summary(curves: list[list[float] | None]) -> list[str]:
    finals = ", ".join("diverged" if c is None else f"{c[-1]:.1f}" for c in curves)
    if None in curves:  # Leaving those out would flatter the rest.
        return [finals, *"----"]
    points = np.array(curves)
    last = points[:, -1]
    middle = Verdict.from_scores(last, last).tuned
    bests = points.mean(0).max(), points.max(1).mean()
    return [finals, f"{last.mean():.1f}", str(middle), *(f"{best:.1f}" for best in bests)]


def scores(
    pattern: str,
    out: Path,
    workers: int,
    seeds: int,
    steps: int | None,
    source: str,
    **scoring: int,
) -> None:
    """Score each env's presets along their learning curves. Other settings get the same steps."""
    header(
        *("Preset", "Settings", "Steps", "Final, by seed", "Mean", "Interquartile mean [95%]"),
        *("Best of the mean curve", "Mean of each seed's best"),
    )
    for name, run in preset_runs(pattern, steps, source):
        curves = curves_of(run, held_out_seeds(run, seeds), out, workers, **scoring)
        row([name, source, f"{run['steps']:,}", *summary(curves)])
