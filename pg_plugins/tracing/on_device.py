"""Calls a function on an accelerator, where nothing is traced and the host should not wait."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pg_plugins.functional.transfers import on_device
from pg_plugins.tracing.validation import unvalidated

Outputs = Sequence[Any]


class OnDevice:
    """The counterpart of :class:`pg_plugins.tracing.Traced`, with its methods.

    It takes arrays or tensors, and its results stay on the device. Distributions do not validate
    their arguments, since that waits for the device.
    """

    met_foreign_code = False  # It does not look.

    def __init__(
        self, function: Callable[..., Outputs], device: torch.device, gradients: bool = False
    ) -> None:
        self._function, self._device, self._gradients = function, device, gradients
        self.status = f"eager: it runs on {device.type}"

    def alongside(self, function: Callable[..., Outputs], *constants: Hashable) -> OnDevice:
        """Another function, which is given `constants` first."""
        return OnDevice(partial(function, *constants), self._device, self._gradients)

    def check(self) -> bool:
        """Always False: nothing watches the modules, so they may have changed."""
        return False

    def unchecked(self, *arrays: np.ndarray | Tensor) -> Outputs:
        tensors = [on_device(array, self._device) for array in arrays]
        with torch.inference_mode(False), torch.set_grad_enabled(self._gradients), unvalidated():
            return self._function(*tensors)

    __call__ = unchecked

    def over_rows(self, *arrays: np.ndarray | Tensor) -> Callable[[np.ndarray], Outputs]:
        """`unchecked`, as a function of which rows of `arrays` to use."""

        def call(rows: np.ndarray) -> Outputs:
            index = on_device(rows, self._device)
            return self.unchecked(*(x[index] if isinstance(x, Tensor) else x[rows] for x in arrays))

        return call
