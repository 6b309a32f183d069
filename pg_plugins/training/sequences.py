"""A rollout for recurrent networks, whose minibatches keep the steps in order."""

from collections.abc import Iterator
from typing import Self

import torch
from tensordict import TensorDictBase

from pg_plugins.optim.batches import Arrays, as_arrays
from pg_plugins.training.rollout import Rollout


class Sequences(Rollout):
    """A minibatch is ``[envs, steps]``, and starts from the memory stored with its first step."""

    batch_dims = 2

    @classmethod
    def of_tensordict(cls, data: TensorDictBase) -> Self:
        """Time is the dimension named ``"time"``, or else the last."""
        time = data.names.index("time") if "time" in data.names else data.ndim - 1
        data = data.movedim(time, 0)
        return cls(as_arrays(data.reshape(len(data), -1)))

    def own_minibatches(self, batch_size: int | None) -> Iterator[Arrays]:
        """As many envs' whole sequences as fit in one, or else one piece of a sequence."""
        steps, envs = next(iter(self.entries.values())).shape[:2]
        size = batch_size or self.size
        length = min(size, steps)
        places = [
            (slice(start, start + length), group.numpy())
            for start in range(0, steps, length)
            for group in torch.randperm(envs, device="cpu").split(size // length)
        ]
        for index in torch.randperm(len(places), device="cpu"):
            yield {key: x[places[index]].swapaxes(0, 1) for key, x in self.entries.items()}
