"""A model's deterministic `predict`, as one ONNX file that needs only ONNX Runtime.

`wrappers` and `ports` decide what the file takes and gives. `graph` records `predict`, with
`arrays` for the NumPy code around the policy, and `checking` compares the result with `predict`.
"""

import os
import warnings
from copy import copy, deepcopy
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import torch

from pg_plugins.exporting.checking import check, described, predictions
from pg_plugins.exporting.graph import converted
from pg_plugins.exporting.ports import Ports
from pg_plugins.exporting.wrappers import Wrappers
from pg_plugins.sb3.base import Algorithm
from pg_plugins.sb3.checkpoints.files import writing
from pg_plugins.sb3.generators import Generators
from pg_plugins.sb3.policy_calls import SCRATCH

__all__ = ["export"]


@dataclass(frozen=True)
class Exported:
    """A table of the file's inputs and outputs, and sentences on what the file lacks."""

    table: str
    notes: list[str]


def export(model: Algorithm, path: str | os.PathLike[str]) -> None:
    """Write the model's deterministic ``predict`` to an ``.onnx`` file, for any size of batch.

    The file is first checked against ``predict``, and ``ValueError`` is raised if they differ.
    There is a warning for what it cannot hold, such as an env wrapper. The model is not changed.
    """
    for note in write_onnx(model, Path(path)).notes:
        warnings.warn(note, stacklevel=2)


def write_onnx(model: Algorithm, path: Path) -> Exported:
    """`export`, which returns its warnings."""
    if not all(map(find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise ImportError("exporting needs the `export` extra: pip install 'pg-plugins[export]'")
    if not isinstance(model, Algorithm):
        raise TypeError(
            f"export takes a model of pg_plugins, not {type(model)}. Its classes load SB3's files."
        )
    if path.is_dir() or path.resolve().suffix.lower() != ".onnx":
        raise ValueError(f"{path.resolve()} must be a file whose name ends in .onnx")
    if not all(weight.isfinite().all() for weight in model.policy.parameters()):
        raise ValueError("The model has diverged: some of its weights are NaN or infinite.")
    generators = Generators(torch.device("cpu"))
    generators.adopt_global_states(None)
    with generators.in_use(None):  # This undoes any draws that the user's layers make.
        twin, wrappers = _twin(model), Wrappers(model)
        ports = Ports(twin, wrappers.observation_space)
        cases = predictions(twin, wrappers, ports)
        content = converted(twin, wrappers, ports)
        check(content, cases)
    with writing(path) as file:
        file.write(content)
    return Exported(described(cases[-1], ports), wrappers.notes)


def _twin(model: Algorithm) -> Algorithm:
    """A model that predicts the same, with a copy of the policy in evaluation mode on the CPU."""
    calls, twin = model._policy_calls(), copy(model)
    with calls.lock:
        # What the latest call left behind may hold a graph, which cannot be copied.
        latest = [x for name, x in vars(calls.policy.action_dist).items() if name in SCRATCH]
        copies = {id(x): x.detach().cpu() if torch.is_tensor(x) else None for x in latest}
        copies[id(calls.policy.optimizer)] = None
        twin.policy = deepcopy(calls.policy, copies).cpu().requires_grad_(False)
    twin.policy.set_training_mode(False)
    twin.trace, twin._views = False, []
    return twin
