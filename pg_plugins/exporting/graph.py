"""Deterministic `predict` as a torch module, and its conversion to ONNX."""

import builtins
import io
import logging
import traceback
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from pg_plugins.exporting.arrays import TensorArray
from pg_plugins.exporting.ports import EPISODE_START, MASKS, Ports
from pg_plugins.exporting.wrappers import Wrappers
from pg_plugins.sb3.base import Algorithm
from pg_plugins.sb3.envs.mixed_actions import action_parts
from pg_plugins.sb3.envs.structure import is_composite
from pg_plugins.sb3.policy_calls import env_actions
from pg_plugins.tracing.validation import unvalidated

_OPSET = 18  # The oldest that torch's exporter writes, so most runtimes read it.
_EXAMPLE_ROWS = 11  # Torch would take a batch of one row to be of a fixed size.


class Prediction(nn.Module):
    """Calls what `Predictor.predict` calls, without its checks of the inputs."""

    def __init__(self, model: Algorithm, wrappers: Wrappers, ports: Ports) -> None:
        super().__init__()
        self.policy, self._calls = model.policy, model._policy_calls()
        self._codec, self._wrappers, self._ports = model._space_translator.codec, wrappers, ports
        self.example = ports.random_inputs(_EXAMPLE_ROWS)

    def forward(self, tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        inputs = dict(zip(self.example, tensors, strict=True))
        with unvalidated(), patch.object(builtins, "len", _symbolic_len):
            given = *self._observation(inputs), *self._context(inputs)
            actions, *memory = self._calls.prediction(True, *given)
        states = (state.transpose(0, 1) for state in memory[: len(self._ports.states)])
        return *self._env_actions(actions), *states

    def _observation(self, inputs: Mapping[str, Tensor]) -> list[Tensor]:
        arrays = {name: TensorArray(tensor) for name, tensor in inputs.items()}
        seen, keys = self._wrappers.apply(self._ports.observation(arrays)), self._calls.actor_keys
        seen = self._codec.encode(seen, keys) if self._codec else seen
        return [seen.tensor] if keys is None else [seen[key].tensor for key in keys]

    def _context(self, inputs: Mapping[str, Tensor]) -> list[Tensor]:
        """In the order of `context_keys`. Nothing reads the critic's states, or a GRU's second."""
        states = [inputs[name].transpose(0, 1) for name in self._ports.states]
        memory = [*(states * 4)[:4], inputs[EPISODE_START]] if states else []
        return [*memory, inputs[MASKS]] if "action_mask" in self._calls.context_keys else memory

    def _env_actions(self, tensor: Tensor) -> list[Tensor]:
        policy, space = self._calls.policy, self._ports.action_space
        actions: Any = env_actions(policy, policy.action_space, TensorArray(tensor))  # type: ignore[arg-type]
        parts: Any = action_parts(space, actions)
        if not is_composite(space):
            parts = [self._codec.decode(actions) if self._codec else actions]
        return [part.tensor for part in parts]


def _symbolic_len(sized: Any, builtin: Any = len) -> Any:
    """Python's own `len` must give an int, which would fix the size of the batch in the file."""
    return sized.shape[0] if isinstance(sized, Tensor) and sized.ndim else builtin(sized)


def converted(model: Algorithm, wrappers: Wrappers, ports: Ports) -> bytes:
    """The content of the ONNX file."""
    module, batch = Prediction(model, wrappers, ports), torch.export.Dim.DYNAMIC
    example = tuple(map(torch.tensor, module.example.values()))
    shapes = tuple({ports.batch_axis(name): batch} for name in module.example)
    try:
        # Exporting a recurrent layer would turn torch's validation off for the whole process.
        with _quietly(), unvalidated():
            program = torch.export.export(
                module, (example,), dynamic_shapes=(shapes,), strict=False
            )
            result: Any = torch.onnx.export(program, opset_version=_OPSET, verbose=False)
    except Exception as error:
        raise ValueError(f"ONNX cannot hold this policy: {_first_cause(error)}") from error
    _label(result.model, [*module.example, *ports.outputs], ports)
    result.model.doc_string = " ".join(wrappers.notes)
    return result.model_proto.SerializeToString()


def _label(model: Any, names: list[str], ports: Ports) -> None:
    """Name the inputs, the outputs and their batch axes, and drop the paths of source files."""
    from onnx_ir.passes import common  # It comes with the extra.

    for value, name in zip([*model.graph.inputs, *model.graph.outputs], names, strict=True):
        value.name, value.shape = name, value.shape.copy()
        value.shape[ports.batch_axis(name)] = "batch"
    common.NameFixPass()(model)  # A key of the observation may be the name of an inner value.
    common.ClearMetadataAndDocStringPass()(model)


@contextmanager
def _quietly() -> Iterator[None]:
    """Torch's exporter warns of its own workings, and prints a whole graph when it fails."""
    level = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)


def _first_cause(error: BaseException) -> str:
    """What went wrong, and the last line outside torch that led to it."""
    while error.__cause__:
        error = error.__cause__
    cause = f"{type(error).__name__}: {str(error).strip().partition('\n')[0]:.300}"
    if "DataDependent" in type(error).__name__:
        cause = "its Python code depends on a tensor's values. Use torch.where in place of `if`"
    frames = traceback.extract_tb(error.__traceback__)
    own = [x for x in frames if not Path(x.filename).is_relative_to(Path(torch.__file__).parent)]
    return f"{cause} ({own[-1].filename}, line {own[-1].lineno})" if own else cause
