"""A tensordict as the arrays that a traced function takes, and back."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.utils import NestedKey, is_non_tensor
from torch import Tensor

# A batch's entries. They are NumPy arrays on the host, and tensors on an accelerator.
Arrays = dict[NestedKey, Any]
# The pieces of a large batch, each with its weight in the mean over the whole.
WeightedBatches = Iterable[tuple[float, Arrays]]
# A nested tensordict with more batch axes than its parent, such as that of a group of agents, has
# an entry of this name and of its batch size.
_BATCH_SIZE = "_batch_size"


def as_arrays(batch: TensorDictBase) -> Arrays:
    """The batch's tensors, with no copy. Those on an accelerator stay there."""
    return {key: x.detach().numpy() if x.is_cpu else x.detach() for key, x in _entries(batch)}


def as_tensordict(
    keys: Iterable[NestedKey], entries: Iterable[Any], batch_dims: int = 1
) -> TensorDict:
    """A tensordict of arrays or tensors, with no copy. Their first axes are its batch size."""
    tensors = [x if torch.is_tensor(x) else torch.from_numpy(x) for x in entries]
    named: dict[Any, Any] = dict(zip(keys, tensors, strict=True))
    batch = TensorDict(named, tensors[0].shape[:batch_dims])
    for key in named:
        if key[-1] == _BATCH_SIZE:
            batch[key[:-1]].batch_size = batch.pop(key).shape
    return batch


def _entries(batch: TensorDictBase, path: tuple[str, ...] = ()) -> Iterator[tuple[Any, Tensor]]:
    entry: Any
    for name, entry in batch.items():
        key: Any = (*path, name)
        if isinstance(entry, Tensor):
            yield key if path else name, entry
        elif not is_non_tensor(entry):
            if entry.ndim > batch.ndim:
                yield (*key, _BATCH_SIZE), torch.zeros(entry.shape, dtype=torch.bool)
            yield from _entries(entry, key)
