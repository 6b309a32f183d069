"""Puts a flat gradient in the parameters' `.grad`, as if `backward` had made new tensors."""

from collections.abc import Sequence
from operator import attrgetter, is_
from sys import getrefcount

from torch import Tensor

from pg_plugins._torch import count_storage_users, storage_handle
from pg_plugins.optim.gradient import Used, in_dtype_of, split_like

_gradient_of = attrgetter("grad")


class ShownGradient:
    """Copies the vector `gradient` into the `.grad` of the `parameters` that lie end to end in it.

    Making new tensors takes as long as a small update. So the last ones are overwritten, unless
    other code has kept a reference to one of them.
    """

    def __init__(self, parameters: Sequence[Tensor], gradient: Tensor) -> None:
        self._parameters, self._gradient = parameters, gradient
        self._views: list[Tensor | None] = []
        self._used: Used | None = None
        self._holders = 0

    def show(self, used: Used) -> None:
        """Sets every `.grad`, to None for a parameter that is not `used`."""
        in_place = used == self._used and all(
            map(is_, map(_gradient_of, self._parameters), self._views)
        )
        if in_place and self._count_holders() == self._holders:
            self._copy.copy_(self._gradient)
            return
        self._set_new_tensors(used)
        self._holders = self._count_holders()

    def _set_new_tensors(self, used: Used) -> None:
        self._copy = self._gradient.clone()
        parts = zip(self._parameters, split_like(self._copy, self._parameters), used, strict=True)
        for parameter, view, is_used in parts:
            parameter.grad = in_dtype_of(parameter, view) if is_used else None
        self._views = list(map(_gradient_of, self._parameters))
        all_views = all(x is None or x.dtype == self._copy.dtype for x in self._views)
        self._used = used if all_views else None

    def _count_holders(self) -> int:
        """Counts the references to the `.grad` tensors, and the tensors that share their memory."""
        shown = [view for view in self._views if view is not None]
        memory = storage_handle(self._copy.untyped_storage())
        return sum(map(getrefcount, shown)) + count_storage_users(memory)
