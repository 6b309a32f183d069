"""Scratch attributes: those that known code sets at every call, such as SB3's latest distribution.

A replay does not set them by itself. Foreign code may read them, so a stage hands them on beside an
island's arguments, and whatever the island leaves in them comes back beside its result.
"""

from collections.abc import Callable
from typing import Any

from pg_plugins.tracing.survey import Slot


class Scratch:
    """Keeps a recording's shadows apart from the real values of the attributes in `slots`.

    Args:
        is_input: Whether a value is one of the function's inputs. Its caller sets those itself.
    """

    def __init__(self, slots: list[Slot], is_input: Callable[[Any], bool]) -> None:
        self._slots, self._is_input = slots, is_input
        self.note_real_values()

    def note_real_values(self) -> None:
        self._real = [holder.get(name) for holder, name in self._slots]

    def with_shadows(self) -> list[Slot]:
        """Those that known code has set since, and that a stage must hand on."""
        pairs = zip(self._slots, self._real, strict=True)
        changed = [(x, name) for (x, name), real in pairs if x.get(name) is not real]
        return [(holder, name) for holder, name in changed if not self._is_input(holder[name])]

    def put_back_real_values(self) -> None:
        pairs = zip(self._slots, self._real, strict=True)
        self._taken = [(x, name, x[name], real) for (x, name), real in pairs if name in x]
        for holder, name, _, real in self._taken:
            holder[name] = real

    def put_back_inputs(self) -> None:
        """After an island, unless it has set the attribute itself."""
        for holder, name, shadow, real in self._taken:
            if holder.get(name) is real and self._is_input(shadow):
                holder[name] = shadow
