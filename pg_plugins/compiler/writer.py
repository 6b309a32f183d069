"""Writes a function in LLVM's assembly language, as Python code computes with `Value` objects.

In that language every value has a name and is assigned once. `x + y` here appends a line such as
`%v3 = fadd <8 x float> %v1, %v2`, which adds eight numbers at a time, and gives the value `%v3`.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partialmethod
from itertools import count

import numpy as np

BOOL, INT32, INT64 = np.dtype(bool), np.dtype(np.int32), np.dtype(np.int64)

# The instruction for floats, signed integers, unsigned integers and booleans.
_KINDS = "fiub"
_BINARY = {
    "add": ("fadd", "add", "add", "or"),
    "sub": ("fsub", "sub", "sub", None),
    "mul": ("fmul", "mul", "mul", "and"),
    "div": ("fdiv", None, None, None),
    "and": (None, "and", "and", "and"),
    "or": (None, "or", "or", "or"),
    "xor": (None, "xor", "xor", "xor"),
    "shift_left": (None, "shl", "shl", None),
    "shift_right": (None, "ashr", "lshr", None),
    "eq": ("fcmp oeq", "icmp eq", "icmp eq", "icmp eq"),
    "ne": ("fcmp une", "icmp ne", "icmp ne", "icmp ne"),
    "lt": ("fcmp olt", "icmp slt", "icmp ult", "icmp ult"),
    "le": ("fcmp ole", "icmp sle", "icmp ule", "icmp ule"),
}


def _type(dtype: np.dtype, width: int) -> str:
    names = {"b1": "i1", "f4": "float", "f8": "double"}
    element = names.get(dtype.str[1:], f"i{8 * dtype.itemsize}")
    return element if width == 1 else f"<{width} x {element}>"


@dataclass(frozen=True)
class Value:
    """One number, or a vector of `width` numbers that the CPU works on at once."""

    f: Function
    dtype: np.dtype
    width: int
    name: str

    def __str__(self) -> str:
        return f"{_type(self.dtype, self.width)} {self.name}"

    def like(self, other: Value | float) -> Value:
        """`other`, with the dtype and width of this value if it is a plain number."""
        return other if isinstance(other, Value) else self.f.constant(other, self.dtype, self.width)

    def binary(self, function: str, other: Value | float) -> Value:
        instruction = _BINARY[function][_KINDS.index(self.dtype.kind)]
        dtype = BOOL if "cmp" in str(instruction) else self.dtype
        return self.f.emit(dtype, self.width, f"{instruction} {self}, {self.like(other).name}")

    __add__ = partialmethod(binary, "add")
    __sub__ = partialmethod(binary, "sub")
    __mul__ = partialmethod(binary, "mul")
    __truediv__ = partialmethod(binary, "div")
    __lt__ = partialmethod(binary, "lt")
    __le__ = partialmethod(binary, "le")
    equals = partialmethod(binary, "eq")

    def where(self, condition: Value, other: Value | float) -> Value:
        """This value in the lanes where `condition` holds, and `other` in the rest."""
        return self.f.emit(
            self.dtype, self.width, f"select {condition}, {self}, {self.like(other)}"
        )

    def builtin(self, name: str, *others: Value | float) -> Value:
        """One of LLVM's functions on floats, such as `sqrt`."""
        operands, kind = [self, *map(self.like, others)], _type(self.dtype, self.width)
        lanes = f"v{self.width}" if self.width > 1 else ""
        function = f"{kind} @llvm.{name}.{lanes}f{8 * self.dtype.itemsize}"
        self.f.declarations.add(f"declare {function}({', '.join([kind] * len(operands))})")
        call = f"call {function}({', '.join(map(str, operands))})"
        return self.f.emit(self.dtype, self.width, call)

    def times_plus(self, factor: Value | float, term: Value | float) -> Value:
        """`self * factor + term`, in one instruction if the CPU has it."""
        return self.builtin("fmuladd", factor, term)

    def convert(self, instruction: str, dtype: np.dtype) -> Value:
        return self.f.emit(dtype, self.width, f"{instruction} {self} to {_type(dtype, self.width)}")

    def cast(self, dtype: np.dtype) -> Value:
        old, grows = self.dtype, dtype.itemsize > self.dtype.itemsize or self.dtype == BOOL
        if dtype == old:
            return self
        if dtype == BOOL:
            return self.binary("ne", 0)
        if dtype.kind == "f" and old.kind == "f":
            return self.convert("fpext" if grows else "fptrunc", dtype)
        if dtype.kind == "f":
            return self.convert("sitofp" if old.kind == "i" else "uitofp", dtype)
        if old.kind == "f":
            # LLVM assumes that the float fits in an integer, and so might drop the check of an
            # index. `freeze` makes it treat the result as some ordinary number even if not.
            whole = self.convert("fptosi", INT64)
            return self.f.emit(INT64, self.width, f"freeze {whole}").cast(dtype)
        if grows:
            return self.convert("sext" if old.kind == "i" else "zext", dtype)
        return self.convert("trunc" if dtype.itemsize < old.itemsize else "bitcast", dtype)

    def lanes(self, chosen: Iterable[int]) -> Value:
        """The value that is made of these lanes, which may repeat."""
        numbers = self.f.integers(chosen)
        if self.width > 1 and numbers.width == 1:
            return self.f.emit(self.dtype, 1, f"extractelement {self}, {numbers}")
        if numbers.width == 1:
            return self
        vector = self if self.width > 1 else self.f.join([self, self])
        shuffle = f"shufflevector {vector}, {vector}, {numbers}"
        return self.f.emit(self.dtype, numbers.width, shuffle)

    def repeat(self, width: int) -> Value:
        return self.lanes([0] * width)


@dataclass(frozen=True)
class Pointer:
    """An address. Adding to it counts in bytes."""

    f: Function
    name: str

    def __add__(self, offset: Value | int) -> Pointer:
        offset = offset if isinstance(offset, Value) else self.f.constant(offset, INT64)
        return Pointer(self.f, self.f.assign(f"getelementptr i8, ptr {self.name}, {offset}"))

    def load(self, dtype: np.dtype, width: int = 1) -> Value:
        stored = np.dtype(np.uint8) if dtype == BOOL else dtype
        load = f"load {_type(stored, width)}, ptr {self.name}, align 1"
        return self.f.emit(stored, width, load).cast(dtype)

    def store(self, value: Value) -> None:
        stored = value.cast(np.dtype(np.uint8)) if value.dtype == BOOL else value
        self.f.lines.append(f"store {stored}, ptr {self.name}, align 1")


class Function:
    """It takes the address of a list of 64-bit arguments, and returns 0 unless it fails."""

    def __init__(self) -> None:
        self.lines = ["start:"]
        self.declarations: set[str] = set()
        self._block, self._names, self._offsets = "start", count(), count(0, 8)

    def text(self, name: str) -> str:
        head = f"define i64 @{name}(ptr %arguments) nounwind {{"
        return "\n".join([head, *self.lines, "ret i64 0", "}"])

    def assign(self, instruction: str) -> str:
        name = f"%v{next(self._names)}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def emit(self, dtype: np.dtype, width: int, instruction: str) -> Value:
        return Value(self, dtype, width, self.assign(instruction))

    def next_integer(self) -> Value:
        return (Pointer(self, "%arguments") + next(self._offsets)).load(INT64)

    def next_pointer(self) -> Pointer:
        return Pointer(self, self.assign(f"inttoptr {self.next_integer()} to ptr"))

    def constant(self, number: float, dtype: np.dtype, width: int = 1) -> Value:
        if dtype.kind == "f":  # LLVM spells any float with the bits of a double.
            text = f"0x{np.float64(dtype.type(number)).view(np.uint64):016X}"
        else:
            text = str(int(number))
        single = Value(self, dtype, 1, text)
        return single if width == 1 else Value(self, dtype, width, f"splat ({single})")

    def integers(self, numbers: Iterable[int]) -> Value:
        lanes = [self.constant(number, INT32) for number in numbers]
        text = f"<{', '.join(map(str, lanes))}>"
        return lanes[0] if len(lanes) == 1 else Value(self, INT32, len(lanes), text)

    def join(self, numbers: Sequence[Value]) -> Value:
        """One value that has each of these in a lane."""
        if len(numbers) == 1:
            return numbers[0]
        # "poison" is LLVM's word for a value that has not been filled in.
        vector = replace(numbers[0], width=len(numbers), name="poison")
        for lane, number in enumerate(numbers):
            vector = self.emit(
                vector.dtype, vector.width, f"insertelement {vector}, {number}, i32 {lane}"
            )
        return vector

    def require(self, condition: Value, status: Value | int = 1) -> None:
        """Return `status` at once, unless the condition holds in every lane."""
        bits = f"i{condition.width}"
        lanes = self.assign(f"bitcast {condition} to {bits}")
        holds, n = self.assign(f"icmp eq {bits} {lanes}, -1"), next(self._names)
        self.lines.append(f"br i1 {holds}, label %holds{n}, label %fails{n}")
        self.lines += [f"fails{n}:", f"ret {self.constant(0, INT64).like(status)}"]
        self._begin(f"holds{n}")

    def loop(
        self, stop: Value, step: int, body: Callable[..., Sequence[Value] | None], *first: Value
    ) -> Sequence[Value]:
        """`for i in range(0, stop, step): totals = body(i, *totals)`, where `stop` is positive."""
        n, before, first = next(self._names), self._block, (stop.like(0), *first)
        self.lines.append(f"br label %loop{n}")
        self._begin(f"loop{n}")
        top = len(self.lines)
        i, *totals = [replace(x, name=f"%loop{n}.{k}") for k, x in enumerate(first)]
        results, following = body(i, *totals) or [], i + step
        self.lines.append(f"br {following < stop}, label %loop{n}, label %after{n}")
        # A name cannot be assigned twice, so each variable of a loop is a `phi` instruction. That
        # gives its first value on entry to the loop, and its second on every repeat.
        self.lines[top:top] = [
            f"{x.name} = phi {_type(x.dtype, x.width)} "
            f"[{entry.name}, %{before}], [{again.name}, %{self._block}]"
            for x, entry, again in zip([i, *totals], first, [following, *results], strict=True)
        ]
        self._begin(f"after{n}")
        return results

    def _begin(self, block: str) -> None:
        """Writes a label, which a `br` instruction can jump to."""
        self.lines.append(f"{block}:")
        self._block = block
