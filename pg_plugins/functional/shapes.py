"""Shape checks, so that nothing broadcasts by accident."""

from collections.abc import Sequence

from torch import Tensor


def require_same_shape(**tensors: Tensor) -> None:
    """Raise ``ValueError`` unless all shapes are equal: ``[B]`` against ``[B, 1]`` is an error."""
    if len({tuple(tensor.shape) for tensor in tensors.values()}) > 1:
        shapes = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in tensors.items())
        raise ValueError(f"Expected equal shapes, got {shapes}.")


def for_each_agent(x: Tensor, shape: Sequence[int]) -> Tensor:
    """``x``, repeated along the last axes of ``shape`` if it is a whole team's and lacks them."""
    if x.ndim == len(shape):
        return x
    return x.reshape(*x.shape, *[1] * (len(shape) - x.ndim)).expand(*shape)
