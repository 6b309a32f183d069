"""Sends a run's settings, curves and result to TensorBoard, MLflow or Weights & Biases.

Each library's own environment variables say where the data goes.
"""

import importlib
import json
import secrets
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from numbers import Real
from typing import Any

from stable_baselines3.common.logger import (
    HParam,
    KVWriter,
    TensorBoardOutputFormat,
    filter_excluded_keys,
)

from pg_plugins.runs.files import write_file
from pg_plugins.runs.folder import RunFolder
from pg_plugins.runs.settings import Settings

_SCORE = "result/mean_return"


class _TensorBoard(TensorBoardOutputFormat):
    def __init__(self, folder: RunFolder, settings: dict[str, Any]) -> None:
        super().__init__(str(folder.path / "tensorboard"))
        values = {"settings": HParam(_flat(settings), {_SCORE: 0})}
        self.write(values, dict.fromkeys(values, ()))

    def flush(self) -> None:
        """Each write has done so."""

    def finish(self, failed: bool) -> None:
        self.close()


class _MLflow:
    """Sends its numbers in batches, since one call takes longer than a small model's update."""

    def __init__(self, folder: RunFolder, settings: dict[str, Any]) -> None:
        import mlflow

        self._mlflow, self._metrics = mlflow, list[Any]()
        key = _key(folder)
        earlier = mlflow.search_runs(
            filter_string=f"tags.pg_plugins_key = '{key}'",
            search_all_experiments=True,
            output_format="list",
        )
        if earlier:
            mlflow.set_experiment(experiment_id=earlier[0].info.experiment_id)
        run_id = earlier[0].info.run_id if earlier else None
        self._id = mlflow.start_run(run_id, run_name=_name(folder)).info.run_id
        # MLflow lets no parameter change, and a run's steps and device may.
        params = _flat(settings)
        tags = {name: params.pop(name, None) for name in ("steps", "device")}
        mlflow.set_tags(tags | {"pg_plugins_key": key})
        if not earlier or not earlier[0].data.params:
            mlflow.log_params(params)

    def write(self, values: dict[str, Any], excluded: dict[str, Any], step: int) -> None:
        now, metric = time.time_ns() // 10**6, self._mlflow.entities.Metric
        numbers = _numbers(values, excluded)
        self._metrics += [metric(name, value, now, step) for name, value in numbers.items()]

    def flush(self) -> None:
        self._mlflow.MlflowClient().log_batch(self._id, self._metrics)
        self._metrics = []

    def finish(self, failed: bool) -> None:
        try:
            self.flush()
        finally:
            self._mlflow.end_run("KILLED" if failed else "FINISHED")


class _WandB:
    def __init__(self, folder: RunFolder, settings: dict[str, Any]) -> None:
        import wandb

        self._run = wandb.init(dir=folder.path, id=_key(folder), name=_name(folder), resume="allow")
        self._run.config.update(settings, allow_val_change=True)
        # W&B's own step cannot go back, as a run does when it resumes from its checkpoint.
        self._run.define_metric("*", step_metric="global_step")

    def write(self, values: dict[str, Any], excluded: dict[str, Any], step: int) -> None:
        self._run.log(_numbers(values, excluded) | {"global_step": step})

    def flush(self) -> None:
        """Its client sends in the background."""

    def finish(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


_TRACKERS = {"tensorboard": _TensorBoard, "mlflow": _MLflow, "wandb": _WandB}


def prepare(names: Iterable[str]) -> None:
    """Check that the libraries are there, before any work is done."""
    for name in names:
        try:
            library = importlib.import_module(name)
        except ImportError as error:
            raise ValueError(
                f"--track {name} needs the `{name}` extra: pip install '.[{name}]' in a clone"
            ) from error
        if name == "mlflow":  # This makes its database, which several seeds must not do at once.
            with _starting(name):
                library.search_experiments(max_results=1)


class Trackers(KVWriter):
    """An output of SB3's logger. A tracker that fails in mid-run costs a warning, not the run."""

    def __init__(self) -> None:
        self._open: dict[str, Any] = {}
        self._failed: set[str] = set()

    @contextmanager
    def opened(self, names: Iterable[str], folder: RunFolder, settings: Settings) -> Iterator[None]:
        failed = True
        try:
            for name in dict.fromkeys(names):
                with _starting(name):
                    self._open[name] = _TRACKERS[name](folder, settings.to_data())
            yield
            failed = False
        finally:
            self._each("finish", failed)

    def write(
        self, key_values: dict[str, Any], key_excluded: dict[str, Any], step: int = 0
    ) -> None:
        self._each("write", key_values, key_excluded, step)

    def evaluated(self, step: int, mean_return: float | None) -> None:
        if mean_return is not None:
            self.send({"eval/mean_reward": mean_return}, step)  # SB3's name for it

    def send(self, values: dict[str, Any], step: int) -> None:
        """Nested keys are joined with slashes."""
        values = _flat(values, "/")
        self.write(values, dict.fromkeys(values, ()), step)

    def flush(self) -> None:
        self._each("flush")

    def close(self) -> None:
        """The logger closes when training ends, but the result is still to come."""

    def _each(self, method: str, *arguments: Any) -> None:
        for name, tracker in self._open.items():
            try:
                getattr(tracker, method)(*arguments)
            except Exception as error:
                if name not in self._failed:
                    print(f"\nCannot send to {name}, but the run goes on: {error}", file=sys.stderr)
                self._failed.add(name)


@contextmanager
def _starting(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ValueError(f"cannot track with {name}: {error}") from error


def _key(folder: RunFolder) -> str:
    """What a resumed or extended run knows its earlier self by."""
    if not folder.tracking_key.exists():
        write_file(folder.tracking_key, secrets.token_hex(8))
    return "".join(filter(str.isalnum, folder.tracking_key.read_text()))


def _name(folder: RunFolder) -> str:
    path = folder.path.resolve()
    return f"{path.parent.name}-{path.name}" if path.name.startswith("seed-") else path.name


def _numbers(values: dict[str, Any], excluded: dict[str, Any]) -> dict[str, float]:
    """Those that SB3 would draw as curves."""
    shown = filter_excluded_keys(values, excluded, "tensorboard")
    return {name: float(value) for name, value in shown.items() if isinstance(value, Real)}


def _flat(data: dict[str, Any], separator: str = ".") -> dict[str, Any]:
    """One level of numbers and text."""
    flat: dict[str, Any] = {}
    for key, value in data.items():
        if isinstance(value, dict) and value:
            inner = _flat(value, separator)
            flat |= {f"{key}{separator}{name}": part for name, part in inner.items()}
        else:
            flat[key] = value if isinstance(value, Real | str) else json.dumps(value, default=str)
    return flat
