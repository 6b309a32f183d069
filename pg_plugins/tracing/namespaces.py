"""Quick checks that chosen names in some dicts still stand for what they did."""

from collections.abc import Sequence, Set
from itertools import count
from typing import Any

from torch._C._dynamo.guards import dict_version

_TICKS = count()
_CLOCKS: tuple[dict[None, int], ...] = ({}, {})


class Entries:
    """The `names` in a namespace, each of which must keep its value or stay absent."""

    def __init__(self, namespace: dict[str, Any], names: Set[str]) -> None:
        self.namespace, self.names = namespace, names
        self._present = [name for name in namespace if name in names]
        self._values = [namespace[name] for name in self._present]
        self._absent = frozenset(names).difference(self._present)

    def hold(self) -> bool:
        values = list(map(self.namespace.get, self._present))
        return values == self._values and self._absent.isdisjoint(self.namespace)


class QuietDicts:
    """Dicts that seldom change. Usually one look at `changes_so_far` is enough for all of them.

    Args:
        attributes: Those of objects. They are small, and often change and then change back.
        definitions: Those of classes and of Python's modules.
        whole: Those that must stay just as they are.
    """

    def __init__(
        self,
        attributes: Sequence[Entries],
        definitions: Sequence[Entries],
        whole: Sequence[dict[Any, Any]],
    ) -> None:
        self._attributes, self._definitions = attributes, definitions
        self._small, self._large = (
            [x.namespace for x in each] for each in (attributes, definitions)
        )
        self._empty, self._whole = [x for x in whole if not x], [x for x in whole if x]
        self._copies = [x.copy() for x in self._whole]
        self._small_copies = [x.copy() for x in self._small]
        for each in (*self._small, *whole):
            dict_version(each)  # From now on, its changes are counted.
        self._versions, self._seen = list(map(dict_version, self._large)), changes_so_far()

    def hold(self) -> bool:
        if (now := changes_so_far()) == self._seen:
            return True
        if not _equal(self._small, self._small_copies):
            if not all(map(Entries.hold, self._attributes)):
                return False
            self._small_copies = [x.copy() for x in self._small]
        if (versions := list(map(dict_version, self._large))) != self._versions:
            compared = zip(self._definitions, versions, self._versions, strict=True)
            if not all(entries.hold() for entries, new, old in compared if new != old):
                return False
        if any(self._empty) or self._whole != self._copies:
            return False
        self._versions, self._seen = versions, now
        return True


def _equal(some: list[Any], others: list[Any]) -> bool:
    try:
        return some == others
    except Exception:  # A user's new value, such as an array, may refuse to be compared.
        return False


def changes_so_far() -> int:
    """A number that moves whenever any dict changes whose version has ever been asked for.

    Torch numbers the changes to all those dicts in one series, so this makes a change of its own
    and subtracts those that it has made. With two clocks, separate series would move it too.
    """
    tick = next(_TICKS)
    clock = _CLOCKS[tick & 1]
    clock[None] = tick
    return dict_version(clock) - tick
