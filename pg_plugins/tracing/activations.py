"""NumPy forms of torch's activation operators, and of those that autograd runs for them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pg_plugins.tracing import kernels
from pg_plugins.tracing.builder import Builder
from pg_plugins.tracing.operators import rule


@rule("relu", promotes=True)
def _relu(b: Builder, like: Tensor, x: Tensor) -> Tensor:
    # NumPy's maximum is several times slower against a number than against an array.
    return b.map(kernels.relu, x)


@rule("sigmoid", promotes=True)
def _sigmoid(b: Builder, like: Tensor, x: Tensor) -> Tensor:
    decay = b.map(np.exp, b.map(np.negative, x))
    return b.map(np.reciprocal, b.map(np.add, decay, 1))


@rule("tanh_backward", promotes=True)
def _tanh_backward(b: Builder, like: Tensor, grad: Tensor, y: Tensor) -> Tensor:
    return b.map(np.multiply, grad, b.map(np.subtract, 1, b.map(np.square, y)))


@rule("threshold_backward", promotes=True)
def _threshold_backward(b: Builder, like: Tensor, grad: Tensor, x: Tensor, at: float) -> Tensor:
    # Multiplying the bits by 0 or 1 selects exactly, and is much quicker than NumPy's `where`.
    bits = getattr(torch, f"int{8 * like.element_size()}")
    passes = b.map(np.invert, b.map(np.less_equal, x, at, dtype=torch.bool))
    return b.map(np.multiply, grad.view(bits), b.cast(passes, bits)).view(like.dtype)


@rule("sigmoid_backward", promotes=True)
def _sigmoid_backward(b: Builder, like: Tensor, grad: Tensor, y: Tensor) -> Tensor:
    return b.map(np.multiply, b.map(np.multiply, grad, b.map(np.subtract, 1, y)), y)


@rule("silu", promotes=True)
def _silu(b: Builder, like: Tensor, x: Tensor) -> Tensor:
    return b.map(np.multiply, x, _sigmoid(b, like, x))


@rule("silu_backward", promotes=True)
def _silu_backward(b: Builder, like: Tensor, grad: Tensor, x: Tensor) -> Tensor:
    gate = _sigmoid(b, like, x)
    through_gate = b.map(np.multiply, _silu(b, like, x), b.map(np.subtract, 1, gate))
    return b.map(np.multiply, grad, b.map(np.add, gate, through_gate))


@rule("leaky_relu", promotes=True)
def _leaky_relu(b: Builder, like: Tensor, x: Tensor, slope: float = 0.01) -> Tensor | None:
    if not 1e-30 < slope < 1:  # A smaller slope may round to 0, and 0 times infinity is NaN.
        return None
    return b.map(kernels.maximum, x, b.map(np.multiply, x, slope))


@rule("leaky_relu_backward", promotes=True)
def _leaky_relu_backward(
    b: Builder, like: Tensor, grad: Tensor, x: Tensor, slope: float, _: bool
) -> Tensor | None:
    if not 0 < slope < 1:
        return None
    positive = b.cast(b.map(np.greater, x, 0, dtype=torch.bool), like.dtype)
    slopes = b.map(np.add, b.map(np.multiply, positive, 1 - slope), slope)
    return b.map(np.multiply, grad, slopes)


@rule("elu", promotes=True)
def _elu(b: Builder, like: Tensor, x: Tensor, *scales: float) -> Tensor | None:
    if set(scales) - {1}:
        return None
    below = b.map(np.subtract, b.map(np.exp, b.map(kernels.negative_part, x)), 1)
    return b.map(np.add, _relu(b, like, x), below)


@rule("elu_backward", promotes=True)
def _elu_backward(b: Builder, like: Tensor, grad: Tensor, *arguments: Any) -> Tensor | None:
    *scales, is_result, x = arguments
    if is_result or set(scales) != {1}:
        return None
    return b.map(np.multiply, grad, b.map(np.exp, b.map(kernels.negative_part, x)))
