"""NumPy forms of torch's activation operators, and of those that autograd runs for them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pg_plugins.tracing import kernels
from pg_plugins.tracing.builder import Builder
from pg_plugins.tracing.operators import compare, rule


@rule("relu")
def _relu(b: Builder, like: Tensor, x: Tensor) -> Tensor:
    # NumPy's maximum is several times slower against a number than against an array.
    return b.map(kernels.relu, x)


@rule("sigmoid")
def _sigmoid(b: Builder, like: Tensor, x: Tensor) -> Tensor:
    decay = b.map(np.exp, b.map(np.negative, b.cast(x, like.dtype)))
    return b.map(np.reciprocal, b.map(np.add, decay, 1))


@rule("tanh_backward")
def _tanh_backward(b: Builder, like: Tensor, grad: Tensor, y: Tensor) -> Tensor:
    return b.map(np.multiply, grad, b.map(np.subtract, 1, b.map(np.square, y)))


@rule("threshold_backward")
def _threshold_backward(b: Builder, like: Tensor, grad: Tensor, x: Tensor, at: float) -> Tensor:
    # Multiplying the bits by 0 or 1 selects exactly, and is much quicker than NumPy's `where`.
    bits = torch.int32 if like.dtype == torch.float32 else torch.int64
    passes = b.map(np.invert, compare(np.less_equal, b, like, x, at))
    return b.map(np.multiply, grad.view(bits), b.cast(passes, bits)).view(like.dtype)


@rule("sigmoid_backward")
def _sigmoid_backward(b: Builder, like: Tensor, grad: Tensor, y: Tensor) -> Tensor:
    return b.map(np.multiply, b.map(np.multiply, grad, b.map(np.subtract, 1, y)), y)


@rule("silu")
def _silu(b: Builder, like: Tensor, x: Tensor) -> Tensor:
    return b.map(np.multiply, x, _sigmoid(b, like, x))


@rule("silu_backward")
def _silu_backward(b: Builder, like: Tensor, grad: Tensor, x: Tensor) -> Tensor:
    gate = _sigmoid(b, like, x)
    through_gate = b.map(np.multiply, _silu(b, like, x), b.map(np.subtract, 1, gate))
    return b.map(np.multiply, grad, b.map(np.add, gate, through_gate))


@rule("leaky_relu")
def _leaky_relu(b: Builder, like: Tensor, x: Tensor, slope: float = 0.01) -> Tensor | None:
    return b.map(kernels.maximum, x, b.map(np.multiply, x, slope)) if 0 < slope < 1 else None


@rule("leaky_relu_backward")
def _leaky_relu_backward(
    b: Builder, like: Tensor, grad: Tensor, x: Tensor, slope: float, _: bool
) -> Tensor:
    positive = b.cast(compare(np.greater, b, like, x, 0), like.dtype)
    slopes = b.map(np.add, b.map(np.multiply, positive, 1 - slope), slope)
    return b.map(np.multiply, grad, slopes)


@rule("elu")
def _elu(b: Builder, like: Tensor, x: Tensor, *scales: float) -> Tensor | None:
    if set(scales) - {1}:
        return None
    below = b.map(np.subtract, b.map(np.exp, b.map(kernels.negative_part, x)), 1)
    return b.map(np.add, _relu(b, like, x), below)


@rule("elu_backward")
def _elu_backward(b: Builder, like: Tensor, grad: Tensor, *arguments: Any) -> Tensor | None:
    *scales, is_result, x = arguments
    if is_result or set(scales) != {1}:
        return None
    return b.map(np.multiply, grad, b.map(np.exp, b.map(kernels.negative_part, x)))
