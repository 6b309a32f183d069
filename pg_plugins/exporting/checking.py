"""Compares an exported file with `predict`."""

from dataclasses import dataclass
from functools import reduce
from operator import getitem
from typing import Any

import numpy as np

from pg_plugins.exporting.ports import EPISODE_START, MASKS, Ports
from pg_plugins.exporting.wrappers import Wrappers
from pg_plugins.sb3.base import Algorithm
from pg_plugins.sb3.envs.structure import is_composite, leaves

_BATCH_SIZES = (1, 2, 64)
_TOLERANCE = 1e-4  # As a share of an output's largest value, if that is above 1.
_TIES = 0.02  # Where two choices tie, rounding decides. This share of a batch's may differ.


@dataclass(frozen=True)
class Case:
    """Random inputs, and what `predict` makes of them."""

    inputs: dict[str, np.ndarray]
    outputs: dict[str, np.ndarray]


def predictions(model: Algorithm, wrappers: Wrappers, ports: Ports) -> list[Case]:
    return [_case(model, wrappers, ports, ports.random_inputs(rows)) for rows in _BATCH_SIZES]


def _case(model: Algorithm, wrappers: Wrappers, ports: Ports, inputs: dict[str, Any]) -> Case:
    options = {MASKS: inputs[MASKS]} if model.use_masking else {}
    if states := [inputs[name] for name in ports.states]:
        options |= {"state": (states[0], states[-1]), EPISODE_START: inputs[EPISODE_START]}
    seen = wrappers.apply(ports.observation(inputs))
    actions, state = model.predict(seen, deterministic=True, **options)
    parts = [actions]
    if is_composite(ports.action_space):
        paths = [path for path, _ in leaves(ports.action_space)]
        parts = [np.array([reduce(getitem, path, each) for each in actions]) for path in paths]
    return Case(inputs, dict(zip(ports.outputs, [*parts, *(state or ())], strict=False)))


def check(content: bytes, cases: list[Case]) -> None:
    """Raise ValueError unless ONNX Runtime gives each case's outputs."""
    import onnxruntime  # It comes with the extra.

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4  # Errors are raised anyway.
    try:
        session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
        results = [session.run(list(case.outputs), case.inputs) for case in cases]
    except Exception as error:
        raise ValueError(f"ONNX Runtime cannot run this policy: {error}") from error
    for case, arrays in zip(cases, results, strict=True):
        for (name, expected), actual in zip(case.outputs.items(), arrays, strict=True):
            if not _agree(actual, expected):
                raise ValueError(
                    f"Nothing was written, since the exported `{name}` differs from that of "
                    "`predict`. A file cannot hold an overridden `predict`, random draws, or "
                    "what a layer remembers between calls."
                )


def _agree(actual: np.ndarray, expected: np.ndarray) -> bool:
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    if (expected % 1 == 0).all():
        return bool((actual != expected).mean() <= _TIES)
    return np.allclose(actual, expected, rtol=0, atol=_TOLERANCE * max(abs(expected).max(), 1))


def described(case: Case, ports: Ports) -> str:
    """A line for each input and output, with its type and shape."""
    width, lines = max(map(len, case.inputs | case.outputs)), []
    for kind, arrays in {"input": case.inputs, "output": case.outputs}.items():
        for name, array in arrays.items():
            shape = list(map(str, array.shape))
            shape[ports.batch_axis(name)] = "batch"
            lines.append(f"  {kind:6}  {name:{width}}  {array.dtype} [{', '.join(shape)}]")
    return "\n".join(lines)
