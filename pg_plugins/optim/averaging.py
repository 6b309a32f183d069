"""Means over the rows of all ranks, from each rank's mean over its own."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pg_plugins.optim.gradient import FlatGradient
from pg_plugins.optim.stats import Stats
from pg_plugins.ranks import ALONE, Ranks

_SLOTS = 32  # for the statistics that travel with a gradient


class Share(NamedTuple):
    """The fraction of a batch's rows that this rank holds."""

    ranks: Ranks
    weight: float

    def mean(self, own: Any) -> Any:
        """The mean over all ranks' rows, given that over this rank's."""
        return own if self.ranks.size == 1 else self.ranks.sum(self.weight * np.asarray(own))

    def solved(
        self,
        solve: Callable[[Callable[[Tensor], Tensor]], Tensor | None],
        product: Callable[[Tensor], Tensor],
        like: Tensor,
    ) -> Tensor | None:
        """What `solve` makes of the mean of the ranks' `product`s, whose results are `like` this.

        Machines round differently, so one's solver may stop a step sooner than another's. Each
        message counts those that go on, and a product of zero then stops the rest.
        """
        if self.ranks.size == 1:
            return solve(product)
        all_go_on = True

        def mean_product(v: Tensor) -> Tensor:
            nonlocal all_go_on
            message = torch.cat([self.weight * product(v), like.new_ones(1)])
            self.ranks.sum_in_place(message)
            all_go_on = message[-1].item() == self.ranks.size
            return message[:-1] * all_go_on

        solution = solve(mean_product)
        if all_go_on:
            self.ranks.sum_in_place(like.new_zeros(len(like) + 1))
        return self.ranks.broadcast(solution)


WHOLE = Share(ALONE, 1.0)


class GradientMean:
    """Averages a gradient and its statistics over the ranks, in one all-reduce.

    The message holds the gradient, which parameters have one, the statistics, and whether a rank
    has news: an error, or statistics with new names. Only news takes a second exchange.
    """

    def __init__(self, gradient: FlatGradient) -> None:
        self._gradient, self._names = gradient, tuple[str, ...]()
        self._sizes = [len(gradient.vector), len(gradient.parameters) + _SLOTS + 1]
        dtype = torch.promote_types(gradient.vector.dtype, torch.float32)
        self._message = gradient.vector.new_empty(sum(self._sizes), dtype=dtype)

    def __call__(self, share: Share, stats: Stats, error: Exception | None) -> dict[str, float]:
        """Replaces the gradient with the mean. A rank without rows gives no `stats`."""
        gradient, (vector, rest) = self._gradient, self._message.split(self._sizes)
        own = {name: share.weight * value for name, value in stats.items()}
        has_news = bool(error) or not self._names or tuple(own) not in ((), self._names)
        numbers = [0.0] * self._sizes[1]
        if own:
            torch.mul(gradient.vector, share.weight, out=vector)
            given = [*gradient.used, *(() if has_news else own.values())]
            numbers[: len(given)] = given
        else:
            vector.zero_()
        numbers[-1] = has_news
        rest.copy_(torch.tensor(numbers, dtype=rest.dtype, device="cpu"))

        share.ranks.sum_in_place(self._message)
        gradient.vector.copy_(vector)
        numbers, count = rest.real.tolist(), len(gradient.parameters)
        gradient.used = tuple(map(bool, numbers[:count]))
        if not numbers[-1]:
            return dict(zip(self._names, numbers[count:], strict=False))
        everyones = share.ranks.gather_or_raise(own, error)
        names = tuple({name: None for stats in everyones for name in stats})
        self._names = names if len(names) <= _SLOTS else ()
        return {name: sum(stats.get(name, 0.0) for stats in everyones) for name in names}
