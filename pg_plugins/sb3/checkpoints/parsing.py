"""Reads a pickle into an inert description: nothing is imported, called or hashed."""

import pickletools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, BinaryIO, NamedTuple

MAX_VALUES = 2_000_000
MAX_DEPTH = 150

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_LITERALS = {
    *("BININT", "BININT1", "BININT2", "LONG1", "LONG4", "BINFLOAT"),
    *("SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8"),
    *("SHORT_BINBYTES", "BINBYTES", "BINBYTES8", "BYTEARRAY8"),
}
_EMPTY = {"EMPTY_LIST": "list", "EMPTY_DICT": "dict", "EMPTY_SET": "set", "EMPTY_TUPLE": "tuple"}
# How many values an opcode takes from the stack; the others take all since the last mark.
_COUNTS = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "APPEND": 1, "SETITEM": 2, "BINPERSID": 1}
_NEW = dict.fromkeys(("TUPLE", "TUPLE1", "TUPLE2", "TUPLE3"), "tuple")
_NEW |= {"FROZENSET": "frozenset", "BINPERSID": "storage"}
_FILL = {"APPEND", "APPENDS", "SETITEM", "SETITEMS", "ADDITEMS"}


class Untrusted(Exception):
    """The file asks for something that only a trusted file may have."""


class Name(NamedTuple):
    """A class or function that the pickle refers to."""

    module: str
    qualname: str

    def __str__(self) -> str:
        return f"{self.module}.{self.qualname}"


@dataclass(eq=False, repr=False, slots=True)
class Node:
    """A container, a "call" of `target`, or a "new" instance of it made without a constructor."""

    kind: str
    items: list[Any] = field(default_factory=list)  # A mapping's keys and values alternate.
    target: Any = None
    args: Sequence[Any] = ()
    state: Any = None
    body: Any = None  # What fills a function that was pickled by value. It is no child.

    def get(self, key: str) -> Any:
        """The value for `key` in a mapping, or None."""
        keys = self.items[::2]
        return self.items[2 * keys.index(key) + 1] if key in keys else None

    def children(self) -> list[Any]:
        return [self.target, *self.args, *self.items, self.state]


class Parser:
    """Parses pickles, which share one budget of values."""

    def __init__(self, file_size: int = 0) -> None:
        # A byte of a normal pickle counts at most twice: when it is read and when it is measured.
        self._limit = self._budget = MAX_VALUES + 2 * file_size

    def parse(self, stream: BinaryIO) -> Any:
        stack: list[Any] = []
        marks: list[int] = []
        memo: dict[int, Any] = {}
        for opcode, argument, _ in pickletools.genops(stream):
            self._spend(1)
            _step(opcode.name, argument, stack, marks, memo)
        (root,) = stack
        return self.measured(root)

    def measured(self, value: Any) -> Any:
        """`value`, once it is known to be within the limits."""
        self._measure(value, {}, 0)
        return value

    def _measure(self, value: Any, sizes: dict[Node, int | None], depth: int) -> None:
        """Count values against the budget. A shared one counts at each use, as in hashing."""
        if depth > MAX_DEPTH:
            raise ValueError(f"a pickle is nested deeper than the limit of {MAX_DEPTH}")
        if not isinstance(value, Node):
            self._spend(1 + (len(value) >> 10 if isinstance(value, str | bytes | bytearray) else 0))
        elif value not in sizes:
            before = self._budget
            sizes[value] = 1 if value.kind == "new" else None  # Only objects may close a cycle.
            for child in value.children():
                self._measure(child, sizes, depth + 1)
            sizes[value] = before - self._budget
        elif (size := sizes[value]) is None:
            raise Untrusted("contains itself")
        else:
            self._spend(size)

    def _spend(self, values: int) -> None:
        self._budget -= values
        if self._budget < 0:
            raise ValueError(f"its pickles are over the limit of {self._limit} values")


def _step(op: str, argument: Any, stack: list[Any], marks: list[int], memo: dict[int, Any]) -> None:
    if op in _LITERALS or op in _CONSTANTS:
        stack.append(_CONSTANTS.get(op, argument))
    elif op in ("MEMOIZE", "BINPUT", "LONG_BINPUT"):
        memo[len(memo) if argument is None else argument] = stack[-1]
    elif op in ("BINGET", "LONG_BINGET"):
        stack.append(memo[argument])
    elif op == "MARK":
        marks.append(len(stack))
    elif op in _EMPTY:
        stack.append(Node(_EMPTY[op]))
    elif op in _NEW or op in _FILL or op == "POP_MARK":
        start = len(stack) - _COUNTS[op] if op in _COUNTS else marks.pop()
        items, stack[start:] = stack[start:], []
        if op in _NEW:
            stack.append(Node(_NEW[op], items))
        elif op in _FILL:
            stack[-1].items += items
    elif op in ("GLOBAL", "STACK_GLOBAL"):
        module, name = argument.split(" ") if argument else (stack.pop(-2), stack.pop())
        if not (isinstance(module, str) and isinstance(name, str)):
            raise ValueError("a pickled name is not text")
        stack.append(Name(module, name))
    elif op in ("REDUCE", "NEWOBJ"):
        args, target = stack.pop(), stack.pop()
        stack.append(Node("call" if op == "REDUCE" else "new", target=target, args=args.items))
    elif op == "NEWOBJ_EX":
        keywords, args, target = stack.pop(), stack.pop(), stack.pop()
        stack.append(Node("new", target=target, args=[*args.items, keywords]))
    elif op == "BUILD":
        state = stack.pop()
        stack[-1].state = state
    elif op == "POP":
        dropped = stack.pop()
        if isinstance(dropped, Node) and str(dropped.target).endswith("._function_setstate"):
            function, body = dropped.args
            function.body = body
    elif op not in ("PROTO", "FRAME", "STOP"):
        raise Untrusted(f"uses the pickle opcode {op}")
