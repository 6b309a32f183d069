"""Shape checks, so that nothing broadcasts by accident."""

from torch import Tensor


def require_same_shape(**tensors: Tensor) -> None:
    """Raise ``ValueError`` unless all shapes are equal: ``[B]`` against ``[B, 1]`` is an error."""
    if len({tuple(tensor.shape) for tensor in tensors.values()}) > 1:
        shapes = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in tensors.items())
        raise ValueError(f"Expected equal shapes, got {shapes}.")
