"""Lets NumPy code run on tensors, so that an export records the very code that `predict` runs."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.lib.mixins import NDArrayOperatorsMixin
from torch import Tensor

_TORCH_NAMES = {"transpose": "permute"}
_NUMPY_TYPES = {
    getattr(torch, name): np.dtype(name)
    for name in np.sctypeDict
    if isinstance(getattr(torch, name, None), torch.dtype) and name[-1].isdigit()
} | {torch.bool: np.dtype(bool)}
_TORCH_TYPES = {theirs: ours for ours, theirs in _NUMPY_TYPES.items()}


class TensorArray(NDArrayOperatorsMixin):
    """A tensor that follows NumPy's protocols for other kinds of array, and its rules for types."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.dtype = tensor, _NUMPY_TYPES[tensor.dtype]
        self.shape, self.ndim = tuple(tensor.shape), tensor.ndim

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any) -> TensorArray:
        dtype = np.result_type(*(getattr(x, "dtype", x) for x in inputs))
        # ONNX Runtime has little arithmetic on narrow types.
        wide = _TORCH_TYPES[np.promote_types(dtype, "float32" if dtype.kind == "f" else "int64")]
        tensors = (
            x.tensor.to(wide) if isinstance(x, TensorArray) else torch.tensor(x, dtype=wide)
            for x in inputs
        )
        return TensorArray(getattr(torch, ufunc.__name__)(*tensors)).astype(dtype)

    def __array_function__(
        self, function: Callable[..., Any], types: Any, args: Any, kwargs: Any
    ) -> TensorArray:
        name = _TORCH_NAMES.get(function.__name__, function.__name__)
        return TensorArray(getattr(torch, name)(self.tensor, *args[1:], **kwargs))

    def __getitem__(self, index: Any) -> TensorArray:
        return TensorArray(self.tensor[index])

    def __deepcopy__(self, memo: Any) -> TensorArray:
        return self  # Nothing here writes to a tensor.

    def astype(self, dtype: Any, copy: bool = True) -> TensorArray:
        return TensorArray(self.tensor.to(_TORCH_TYPES[np.dtype(dtype)]))

    def reshape(self, shape: Any) -> TensorArray:
        return TensorArray(self.tensor.reshape(shape))

    def round(self) -> TensorArray:
        return TensorArray(self.tensor.round())
