"""Keeps the last good weights through an update that may overflow."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


class Backup:
    """A copy of some parameters and buffers. It is for the memory that they have now."""

    def __init__(self, parameters: Sequence[Tensor], buffers: Sequence[Tensor]) -> None:
        self._live: list[Any] = [tensor.detach() for tensor in (*parameters, *buffers)]
        # NumPy handles a small array in a fraction of the time that torch takes.
        self._in_numpy = all(t.is_cpu and t.dtype != torch.bfloat16 for t in self._live)
        if self._in_numpy:
            self._live = [tensor.numpy() for tensor in self._live]
        self._parameters = self._live[: len(parameters)]
        self.save()

    def save(self) -> None:
        self._saved = list(map(np.ndarray.tobytes if self._in_numpy else Tensor.clone, self._live))

    def restore(self) -> None:
        for live, saved in zip(self._live, self._saved, strict=True):
            if isinstance(saved, bytes):
                saved = np.frombuffer(saved, live.dtype).reshape(live.shape)
            live[...] = saved

    def overflowed(self) -> bool:
        """Whether a parameter is not finite, or so large that its square is not."""
        if self._in_numpy:
            flat = np.concatenate(self._parameters, axis=None)
            return not math.isfinite(np.vdot(flat, flat))
        return not torch.stack(torch._foreach_norm(self._parameters)).sum().isfinite()
