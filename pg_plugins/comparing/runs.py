"""Finds the runs that the user named, and reads what they left."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pg_plugins.comparing.curves import read_curve
from pg_plugins.runs.evaluation import evaluate
from pg_plugins.runs.folder import RunFolder
from pg_plugins.runs.log import RETURN, STEPS
from pg_plugins.runs.settings import read_config, read_settings
from pg_plugins.runs.yaml_data import unquoted

TRAINING, EVALUATION = "training", "evaluation"
_NO_EFFECT = ("device", "tensorboard_log", "verbose")  # These do not change what a run learns.


@dataclass(frozen=True)
class Run:
    """One seed's run.

    Attributes:
        settings: By their dotted names, without the seed. "model" is the scored file's name,
            and "from" is any model that the run started from.
        score: The model's mean return, or None if the run is unfinished.
        curves: Rows of steps, seconds and return, under `TRAINING` and `EVALUATION`.
    """

    path: Path
    seed: Any
    settings: dict[str, Any]
    score: float | None
    curves: dict[str, np.ndarray]

    @property
    def is_scored(self) -> bool:
        return self.score is not None and math.isfinite(self.score)


def read_runs(paths: Iterable[Path]) -> list[Run]:
    """Each path is a run's folder, a folder with runs in it, or a model file in a run's folder."""
    found: dict[tuple[Path, str], tuple[Path, bool]] = {}
    for path in paths:
        for model in _models(path):
            found.setdefault((model.parent.resolve(), model.name), (model, model == path))
    return [_read(*each) for each in found.values()]


def _models(path: Path) -> list[Path]:
    if not path.exists():
        raise ValueError(f"there is nothing at {path}")
    if not path.is_dir():
        if path.suffix.lower() != ".zip" or not RunFolder(path.parent).settings.exists():
            raise ValueError(f"{path} is neither a run's folder nor a model file in one")
        return [path]
    # A run's own folder may keep its earlier results. Others may hold runs, or folders of seeds.
    folders = [path] if _is_run(RunFolder(path)) else [*path.glob("*/"), *path.glob("*/seed-*/")]
    if not (runs := [run for run in map(RunFolder, sorted(folders)) if _is_run(run)]):
        raise ValueError(f"{path} holds no run of `pg-plugins train`")
    return [run.model for run in runs]


def _is_run(folder: RunFolder) -> bool:
    """A file of settings alone may be a config of the user's."""
    return folder.settings.exists() and (folder.log.exists() or folder.result.exists())


def _read(model: Path, is_named: bool) -> Run:
    folder = RunFolder(model.parent)
    settings = dict(_flattened(read_config(folder.settings)))
    for key in ("algo", "env"):
        if not isinstance(settings.get(key), str):
            raise ValueError(f"{folder.settings} names no {key}")
    if folder.origin.exists():
        settings["from"] = read_config(folder.origin).get("model")
    seed = settings.pop("seed", None)
    end, result = math.inf, folder.result
    if kept := re.fullmatch(r"model-(\d+)\.zip", model.name):  # The run went further since.
        end = settings["steps"] = int(kept[1])
        result = folder.kept(result, int(kept[1]))
    is_reported = kept or model in (folder.model, folder.best_model)
    score = _saved_score(result, model == folder.best_model) if is_reported else None
    if score is None and is_named:
        score = evaluate(model, read_settings(folder.settings, [("device", "cpu")])).mean_return
    curves = {
        EVALUATION: read_curve(folder.evaluations, ("steps", "seconds", "mean_return")),
        TRAINING: read_curve(folder.log, (STEPS, "time/time_elapsed", RETURN)),
    }
    curves = {
        kind: rows[np.isfinite(rows[:, 2]) & (rows[:, 0] <= end)] for kind, rows in curves.items()
    }
    return Run(folder.path, seed, settings | {"model": model.name}, score, curves)


def _flattened(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """An empty setting counts as missing, as it is from the runs of an earlier version."""
    for key, value in settings.items():
        if str(key).endswith("_kwargs") and isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        elif prefix or (key not in _NO_EFFECT and value not in (None, [], {})):
            yield f"{prefix}{key}", unquoted(value)


def _saved_score(file: Path, of_best: bool) -> float | None:
    """The return that a run's final report gave its last or its best model, if any."""
    if not file.exists():
        return None
    result = read_config(file).get("best") if of_best else read_config(file)
    if not isinstance(result, dict):
        return None
    if type(score := unquoted(result.get("mean_return"))) not in (int, float):
        raise ValueError(f"{file} has no number for mean_return")
    return float(score)
