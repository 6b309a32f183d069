"""Keeps the last good weights through an update that may overflow."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pg_plugins import _torch


class Backup:
    """A copy of some parameters and buffers. Make a new one if they move to other memory."""

    def __init__(self, parameters: Sequence[Tensor], buffers: Sequence[Tensor]) -> None:
        self._parameters, self._tensors = parameters, [*parameters, *buffers]
        self._tensors = [tensor for tensor in self._tensors if tensor.layout == torch.strided]
        self._live: list[Any] = [tensor.detach() for tensor in self._tensors]
        # NumPy handles a small array in a fraction of the time that torch takes.
        self._in_numpy = all(t.is_cpu and t.dtype != torch.bfloat16 for t in self._live)
        if self._in_numpy:
            self._live = [tensor.numpy() for tensor in self._live]
        self.save()

    def save(self) -> None:
        self._saved: list[Any] = list(
            map(np.ndarray.tobytes if self._in_numpy else Tensor.clone, self._live)
        )

    def restore(self) -> None:
        for tensor, live, saved in zip(self._tensors, self._live, self._saved, strict=True):
            if isinstance(saved, bytes):
                saved = torch.tensor(np.frombuffer(saved, live.dtype).reshape(live.shape))
            tensor.data.copy_(saved)

    def overflowed(self) -> bool:
        """Whether a parameter is not finite, or so large that its square is not."""
        if self._in_numpy:
            flat = np.concatenate([x.numpy(force=True) for x in self._parameters], axis=None)
            return not math.isfinite(np.vdot(flat, flat).real)
        norms = _torch.norm_of_each([x.detach() for x in self._parameters])
        return not torch.stack(norms).sum().isfinite()
