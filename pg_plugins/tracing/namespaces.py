"""Quick checks that chosen names in some dicts still stand for what they did."""

from collections.abc import Sequence, Set
from typing import Any

from torch._C._dynamo.guards import dict_version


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


class Attributes:
    """The entries of small dicts, such as those that hold an object's attributes.

    Comparing a whole dict with a copy is quickest. Once other code is seen to keep its own state
    in one, that one is checked by name.
    """

    def __init__(self, entries: Sequence[Entries]) -> None:
        self._by_name: list[Entries] = []
        self._compare_whole(entries)

    def hold(self) -> bool:
        if not _equal(self._dicts, self._copies):
            if not all(map(Entries.hold, self._whole)):
                return False
            pairs = zip(self._whole, self._copies, strict=True)
            self._by_name += [x for x, copy in pairs if not _equal([x.namespace], [copy])]
            self._compare_whole([x for x in self._whole if x not in self._by_name])
        return all(map(Entries.hold, self._by_name))

    def _compare_whole(self, entries: Sequence[Entries]) -> None:
        self._whole, self._dicts = entries, [each.namespace for each in entries]
        self._copies = [namespace.copy() for namespace in self._dicts]


class Definitions:
    """The entries of large dicts that seldom change: those of Python modules and of classes."""

    def __init__(self, entries: Sequence[Entries]) -> None:
        self._entries, self._dicts = entries, [each.namespace for each in entries]
        self._versions = list(map(dict_version, self._dicts))

    def hold(self) -> bool:
        versions = list(map(dict_version, self._dicts))
        if versions != self._versions:
            compared = zip(self._entries, versions, self._versions, strict=True)
            if not all(entries.hold() for entries, now, before in compared if now != before):
                return False
            self._versions = versions
        return True


def _equal(some: list[Any], others: list[Any]) -> bool:
    try:
        return some == others
    except Exception:  # A user's new value, such as an array, may refuse to be compared.
        return False
