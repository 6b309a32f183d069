"""What operators do besides giving a result: they draw random numbers, and write to modules."""

from collections.abc import Iterable

import torch
from torch import Tensor


class Effects:
    """The state that some operators change, as it was before they ran."""

    def __init__(self, written: Iterable[Tensor] = (), draws: bool = False) -> None:
        self._backups: list[tuple[Tensor, Tensor]] = []
        self._generator: Tensor | None = None
        self.add(written, draws)

    def __bool__(self) -> bool:
        return bool(self._backups) or self._generator is not None

    def add(self, written: Iterable[Tensor], draws: bool) -> None:
        self._backups += [(tensor.data, tensor.data.clone()) for tensor in written]
        if draws and self._generator is None:
            self._generator = torch.get_rng_state()

    def now(self) -> Effects:
        """The same state, as it is at present."""
        return Effects((tensor for tensor, _ in self._backups), self._generator is not None)

    def restore(self) -> None:
        if self._generator is not None:
            torch.set_rng_state(self._generator)
        for tensor, backup in reversed(self._backups):
            tensor.copy_(backup)
