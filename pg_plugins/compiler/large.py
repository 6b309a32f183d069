"""Large products and convolutions, which stay in torch's oneDNN kernels."""

from typing import Any

import torch
from torch import Tensor

from pg_plugins._torch import onednn_linear
from pg_plugins.compiler.builder import Builder, is_channels_last

aten = torch.ops.aten


def lower(b: Builder, op: Any, like: Any, args: tuple[Any, ...]) -> Tensor | None:
    """The result of a large product, or None for any other operator."""
    if op not in (aten.mm.default, aten.addmm.default):
        return None
    *bias, x, y = args
    if not _is_large_product(x, y) or any(part.shape != like.shape[1:] for part in bias):
        return None
    # oneDNN falls back on a far slower loop for weights with gaps or repeats in memory.
    weight = y.t() if y.is_contiguous() else b.contiguous(y.t())
    return b.call(_product, x, weight, b.contiguous(*bias) if bias else None, like=like)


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
    return b.copy(value, "pixels")


def _scaled_bytes(b: Builder, value: Tensor) -> Tensor | None:
    """Pixels are rearranged more quickly as bytes, before they are cast and scaled."""
    match b.source(value, "div"):
        case (Tensor() as floats, float(scale)) if cast := b.source(floats, "_to_copy"):
            if cast[0].dtype == torch.uint8 and floats.is_floating_point():
                return b.map("div", b.cast(channels_last(b, cast[0]), value.dtype), scale)
    return None


def _is_large_product(x: Tensor, y: Tensor) -> bool:
    """Whether it repays oneDNN's set-up, and the copy that it takes of a transposed `x`."""
    rows, (inner, columns) = len(x), y.shape
    least = 2**21 if x.is_contiguous() and inner * columns > 2**14 else 2**24
    thick = rows >= 8 and inner >= 16 and columns >= 32
    return x.dtype == torch.float32 and thick and rows * inner * columns >= least


def _product(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
    # Unlike MKL, oneDNN is at full speed on any maker's CPU.
    if torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled:
        out.copy_(onednn_linear()(x, weight, bias, "none", [], ""))
    else:
        out.copy_(torch.nn.functional.linear(x, weight, bias))
