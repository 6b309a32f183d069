"""Moves numbers between the host and an accelerator."""

from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor

CUDA_TYPES = {"cuda"}  # The types of device that have pinned memory.
_MAX_PINNED_BYTES = 2**27  # Torch never gives pinned memory back to the system.


def on_device(array: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """The array as a tensor on the device. With CUDA, the host does not wait for the copy."""
    if isinstance(array, Tensor):
        return array.to(device)
    tensor = torch.from_numpy(np.require(array, requirements=["C", "W"]))
    if device.type in CUDA_TYPES and array.nbytes <= _MAX_PINNED_BYTES:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def take_rows(entries: Collection[Any], rows: np.ndarray) -> list[Any]:
    """A copy of these rows of each array or tensor, for which the host does not wait."""
    device = next((x.device for x in entries if isinstance(x, Tensor)), None)
    index = rows if device is None else on_device(rows, device)
    return [x[index if isinstance(x, Tensor) else rows] for x in entries]


def on_host(value: Any) -> Any:
    """The value with an array in place of each tensor, inside dicts, tuples and lists too."""
    if isinstance(value, Tensor):
        return value.numpy(force=True)
    if isinstance(value, dict):
        return {key: on_host(part) for key, part in value.items()}
    if isinstance(value, list) or (isinstance(value, np.ndarray) and value.dtype == object):
        return list(map(on_host, value))
    return tuple(map(on_host, value)) if isinstance(value, tuple) else value


def has_float64(device: torch.device) -> bool:
    """Whether the device has double precision, which Apple's MPS lacks."""
    try:
        torch.empty(0, dtype=torch.float64, device=device)
    except TypeError:
        return False
    return True
