"""A tensordict as the arrays that a traced function takes, and back."""

from collections.abc import Iterable
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.utils import NestedKey

# A batch's entries. They are NumPy arrays on the host, and tensors on an accelerator.
Arrays = dict[NestedKey, Any]
# The pieces of a large batch, each with its weight in the mean over the whole.
WeightedBatches = Iterable[tuple[float, Arrays]]


def as_arrays(batch: TensorDictBase) -> Arrays:
    """The batch's tensors, with no copy. Those on an accelerator stay there."""
    entries: Any = batch.items(include_nested=True, leaves_only=True)
    return {key: x.detach().numpy() if x.is_cpu else x.detach() for key, x in entries}


def as_tensordict(
    keys: Iterable[NestedKey], entries: Iterable[Any], batch_dims: int = 1
) -> TensorDict:
    """A tensordict of arrays or tensors, with no copy. Their first axes are its batch size."""
    tensors = [x if torch.is_tensor(x) else torch.from_numpy(x) for x in entries]
    return TensorDict(dict(zip(keys, tensors, strict=True)), tensors[0].shape[:batch_dims])
