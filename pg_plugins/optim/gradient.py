"""The gradient of some parameters as one long vector, and its clip."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import reduce

import torch
from torch import Tensor

Used = tuple[bool, ...]  # whether each parameter has a gradient
Gradients = Sequence[Tensor | None]  # one for each parameter


class FlatGradient:
    """The parameters' gradients lie end to end in `vector`.

    Attributes:
        used: Which parameters have a gradient. The others' parts are zeros.
        limit: The largest norm that `store_clipped` lets through.
    """

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.parameters = parameters
        dtypes = [p.dtype for p in parameters if p.requires_grad] or [torch.get_default_dtype()]
        size, dtype = sum(p.numel() for p in parameters), reduce(torch.promote_types, dtypes)
        self.vector = parameters[0].new_zeros(size, dtype=dtype)
        self.used: Used = (False,) * len(parameters)
        self.limit, self._limit_value = self.vector.real.new_zeros(()), math.nan
        self.views = list(split_like(self.vector, parameters))

    def set_limit(self, limit: float) -> None:
        if limit != self._limit_value:
            self.limit.fill_(limit)
            self._limit_value = limit

    def joined(self, gradients: Gradients) -> Tensor:
        """A new vector of these."""
        if all(gradient is None for gradient in gradients):
            return torch.zeros_like(self.vector)
        pairs = zip(self.views, gradients, strict=True)
        parts = [view.new_zeros(view.shape) if x is None else x for view, x in pairs]
        return torch.cat([part.reshape(-1) for part in parts])

    def store_clipped(self, vector: Tensor) -> Tensor:
        """Returns the norm before the clip."""
        norm = torch.linalg.vector_norm(vector)
        self.vector.copy_(vector * (self.limit / (norm + 1e-6)).clamp(max=1.0))
        return norm

    def add(self, gradients: Gradients) -> None:
        used = list(self.used)
        for n, gradient in enumerate(gradients):
            if gradient is not None:
                self.views[n].add_(gradient)
                used[n] = True
        self.used = tuple(used)

    def given_by(self, backward: Callable[[], None], held: Sequence[Tensor]) -> Gradients:
        """What a backward pass gives the parameters that are not `held`. `.grad` is put back."""
        skipped, before = set(map(id, held)), [p.grad for p in self.parameters]
        try:
            for parameter in self.parameters:
                parameter.grad = None
            backward()
            return [None if id(p) in skipped else p.grad for p in self.parameters]
        finally:
            for parameter, gradient in zip(self.parameters, before, strict=True):
                parameter.grad = gradient

    def accumulate(self) -> None:
        """Add it to the parameters' `.grad`, as `backward` would."""
        for parameter, view, used in zip(self.parameters, self.views, self.used, strict=True):
            if used:
                kept = 0 if parameter.grad is None else parameter.grad
                parameter.grad = kept + in_dtype_of(parameter, view)


def split_like(vector: Tensor, like: Sequence[Tensor]) -> Iterator[Tensor]:
    """The consecutive parts of `vector` that have the shapes of `like`."""
    for part, tensor in zip(vector.split([x.numel() for x in like]), like, strict=True):
        yield part.view(tensor.shape)


def in_dtype_of(parameter: Tensor, gradient: Tensor) -> Tensor:
    """The vector's dtype is the widest of any parameter's."""
    return (gradient if parameter.is_complex() else gradient.real).to(parameter.dtype)
