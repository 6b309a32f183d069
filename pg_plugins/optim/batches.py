"""A tensordict as the arrays that a traced function takes, and back."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from tensordict import TensorDict, TensorDictBase
from tensordict.utils import NestedKey
from torch import Tensor

Arrays = Mapping[NestedKey, np.ndarray]


def as_arrays(batch: TensorDictBase) -> Arrays:
    """The batch's tensors, with no copy. Those on an accelerator stay there."""
    entries: Any = batch.items(include_nested=True, leaves_only=True)
    return {key: x.detach().numpy() if x.is_cpu else x.detach() for key, x in entries}


def as_batch(keys: Sequence[NestedKey], batch_dims: int, tensors: Sequence[Tensor]) -> TensorDict:
    return TensorDict(dict(zip(keys, tensors, strict=True)), tensors[0].shape[:batch_dims])
