"""Keeps the last good weights through an update that may overflow."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


class Backup:
    """A copy of some parameters and buffers. It is for the memory that they have now."""

    def __init__(self, parameters: Sequence[Tensor], buffers: Sequence[Tensor]) -> None:
        self._live = [tensor.detach() for tensor in (*parameters, *buffers)]
        self._saved = [tensor.clone() for tensor in self._live]
        self._parameters = self._live[: len(parameters)]
        # On the CPU, NumPy does the same in a fraction of the time for each small tensor.
        self._arrays: list[np.ndarray] = []
        if all(t.is_cpu and t.is_contiguous() and t.dtype == torch.float32 for t in parameters):
            self._arrays = [tensor.numpy().reshape(-1) for tensor in self._parameters]

    def save(self) -> None:
        torch._foreach_copy_(self._saved, self._live)

    def restore(self) -> None:
        torch._foreach_copy_(self._live, self._saved)

    def overflowed(self) -> bool:
        """Whether a parameter is not finite, or so large that its square is not."""
        if self._arrays:
            flat = np.concatenate(self._arrays)
            return not math.isfinite(np.vdot(flat, flat))
        return not torch.stack(torch._foreach_norm(self._parameters)).sum().isfinite()
