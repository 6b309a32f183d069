"""Operators that torch's kernels do better than NumPy's, once their tensors are large."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pg_plugins.tracing.builder import Builder, is_channels_last

aten = torch.ops.aten

_LARGE_ACTIVATION = 2**13  # elements
# Each takes torch one pass through memory, and NumPy several.
_BACKWARD = ("elu", "leaky_relu", "sigmoid", "silu", "tanh", "threshold")
_ONE_PASS = {aten.silu.default: aten.silu.out} | {
    op.default: op.grad_input for op in (getattr(aten, f"{name}_backward") for name in _BACKWARD)
}


def lower(b: Builder, op: Any, like: Any, args: tuple[Any, ...]) -> Tensor | None:
    """The operator's result through torch, or None where NumPy is as good."""
    if op in (aten.mm.default, aten.addmm.default):
        *bias, x, y = args
        if _is_large_product(x, y) and all(part.shape == like.shape[1:] for part in bias):
            # oneDNN falls back on a far slower loop for weights with gaps or repeats in memory.
            weight = y.t() if y.is_contiguous() else b.contiguous(y.t())
            return b.call_torch(
                _product, x, weight, b.contiguous(*bias) if bias else None, like=like
            )
    elif op in _ONE_PASS and like.numel() >= _LARGE_ACTIVATION:
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        if all(tensor.dtype == like.dtype for tensor in tensors):
            return b.call_torch(
                _into(op), *args, like=like, channels_last=is_channels_last(tensors[-1])
            )
    return None


def takes_images(op: Any, args: tuple[Any, ...]) -> bool:
    """Whether the operator should run with each pixel's channels side by side in memory."""
    name = op.overloadpacket.__name__
    if name in ("convolution", "convolution_backward"):
        return args[0].ndim == 4
    follows = "pool2d" in name or name.startswith("native_batch_norm")
    return follows and any(isinstance(x, Tensor) and is_channels_last(x) for x in args)


def channels_last(b: Builder, value: Tensor) -> Tensor:
    if value.ndim != 4:
        return b.contiguous(value)
    if value.is_contiguous(memory_format=torch.channels_last):
        # Torch's convolutions misread a layout in which an axis of size 1 has an unusual stride.
        layout = torch.channels_last if is_channels_last(value) else torch.contiguous_format
        return value.as_strided(value.shape, torch.empty_like(value, memory_format=layout).stride())
    if (pixels := _scaled_bytes(b, value)) is not None:
        return pixels
    return b.call_torch(_copy, value, like=value, channels_last=True)


def _scaled_bytes(b: Builder, value: Tensor) -> Tensor | None:
    """Pixels are rearranged more quickly as bytes, before they are cast and scaled."""
    match b.source(value, "div"):
        case (Tensor() as floats, float(scale)) if cast := b.source(floats, "_to_copy"):
            if cast[0].dtype == torch.uint8 and floats.is_floating_point():
                return b.map(np.divide, b.cast(channels_last(b, cast[0]), value.dtype), scale)
    return None


def _is_large_product(x: Tensor, y: Tensor) -> bool:
    """Whether it repays oneDNN's set-up, and the copy that it takes of a transposed `x`."""
    rows, (inner, columns) = len(x), y.shape
    least = 2**21 if x.is_contiguous() else 2**24
    thick = rows >= 8 and inner >= 16 and columns >= 32
    return x.dtype == torch.float32 and thick and rows * inner * columns >= least


def _copy(source: Tensor, out: Tensor) -> None:
    out.copy_(source)


def _product(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
    # Unlike MKL, oneDNN is at full speed on any maker's CPU.
    if torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled:
        out.copy_(torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], ""))
    else:
        out.copy_(torch.nn.functional.linear(x, weight, bias))


@cache
def _into(op: Any) -> Callable[..., Any]:
    writing = _ONE_PASS[op]
    keyword = writing._schema.arguments[-1].name
    return lambda *args: writing(*args[:-1], **{keyword: args[-1]})
