"""Stand-ins for the functions that pickles of plain values call, which check their arguments.

Each takes the pickled state first, then the call's arguments.
"""

import array
import datetime
import itertools
import math
import random
import re
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePosixPath, PureWindowsPath
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy._core.numeric import _frombuffer  # type: ignore[attr-defined]

from pg_plugins import _torch
from pg_plugins.sb3.checkpoints.parsing import Untrusted

CONSTANTS = {"builtins.Ellipsis": ...}
_BIT_GENERATORS = {
    f"numpy.random._{module}.{name}": getattr(np.random, name)
    for module, name in [
        *(("pcg64", "PCG64"), ("pcg64", "PCG64DXSM"), ("mt19937", "MT19937")),
        *(("philox", "Philox"), ("sfc64", "SFC64")),
    ]
}
_MAX_OBJECT_BYTES = 64 << 20
_PATHS = {
    "Posix": Path,
    "Windows": Path,
    "PurePosix": PurePosixPath,
    "PureWindows": PureWindowsPath,
}
_FACTORIES = {f"builtins.{cls.__name__}": cls for cls in (dict, float, int, list, set)}
# Names that only the stand-ins below may be handed.
ARGUMENTS = {
    *_BIT_GENERATORS,
    *_FACTORIES,
    "array.array",
    "numpy.ndarray",
    *("numpy.ma.MaskedArray", "numpy.ma.core.MaskedArray"),
    *("numpy.recarray", "numpy.rec.recarray", "numpy.record"),
    "numpy.random.bit_generator.SeedSequence",
    "numpy.random._pickle.__bit_generator_ctor",
}


def check_shape(shape: Any, n_bytes: int) -> None:
    """A stride of zero lets a few bytes pose as a tensor of any size."""
    if len(shape) > 64 or math.prod(map(int, shape)) > max(n_bytes, 1 << 16):
        raise ValueError("a tensor is larger than its data")


def _dtype(state: Any, code: str, *_: Any) -> np.dtype:
    """Made by NumPy's constructor: its `__setstate__` would let bytes be read as pointers."""
    order, subarray, names, fields, size = state[1:6]
    if subarray is not None:
        return np.dtype(subarray)
    if names is not None:
        formats, offsets = ([fields[name][column] for name in names] for column in (0, 1))
        return np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": size})
    if code in ("M8", "m8"):
        unit, count = state[8][1][:2]
        code += "" if unit == b"generic" else f"[{count}{unit.decode()}]"
    elif code != "numpy.record" and not re.fullmatch(r"[biufcOSUV]\d{1,6}", code):
        raise Untrusted(f"holds an array of type {code}")
    return np.dtype("O" if code[0] == "O" else code).newbyteorder(order)


def _array(state: Any, kind: str = "", *_: Any) -> np.ndarray:
    _, shape, dtype, fortran, data = state
    if not isinstance(data, list):  # `frombuffer` refuses a type that holds objects.
        flat = np.frombuffer(data, dtype)
        built = flat.reshape(shape, order="F" if fortran else "C").copy("K")
    elif dtype.itemsize * len(data) > _MAX_OBJECT_BYTES:
        raise ValueError("an array of objects is over the limit")
    else:
        built = np.fromiter(data, dtype, len(data)).reshape(shape)
    return built.view({"recarray": np.recarray}.get(kind.rpartition(".")[2], np.ndarray))


def _masked_array(state: Any, *_: Any) -> np.ndarray:
    *content, mask, fill_value = state
    data = _array(content)
    content[2::2] = np.ma.make_mask_descr(data.dtype), mask
    return np.ma.MaskedArray(data, _array(content), fill_value=fill_value)


def _fraction(_: None, *terms: Any) -> Fraction:
    """Older Pythons wrote it as text, in which an exponent could ask for a number of any size."""
    return Fraction(*map(int, terms[0].split("/") if isinstance(terms[0], str) else terms))


def _python_generator(state: Any) -> random.Random:
    generator = random.Random(0)
    generator.setstate(state)
    return generator


def _cycle(state: Any, rest: Any) -> Any:
    """It has what is left of one pass, and the items that it has seen."""
    seen, seen_all = state or ([], False)
    if not isinstance(rest, type(iter([]))):
        raise Untrusted("cycles through something without an end")
    left: list[Any] = list(rest)
    return itertools.cycle(left + (seen[: len(seen) - len(left)] if seen_all else seen))


def _seed_sequence(state: Any, *_: Any) -> np.random.SeedSequence:
    entropy, n_children, _, _, spawn_key = state
    entropy, spawn_key = written_out(entropy), written_out(spawn_key)
    return np.random.SeedSequence(entropy, spawn_key=spawn_key, n_children_spawned=n_children)


def _checked_position(state: dict[str, Any]) -> dict[str, Any]:
    """NumPy indexes its state with these unchecked."""
    if not (0 <= state["state"].get("pos", 0) <= 624 and 0 <= state.get("buffer_pos", 0) <= 4):
        raise ValueError("a generator's state is out of range")
    return state


def _bit_generator(state: Any, name: str) -> np.random.BitGenerator:
    # NumPy 1 wrote the bare name, and no seed sequence.
    (cls,) = (cls for path, cls in _BIT_GENERATORS.items() if name in (path, cls.__name__))
    state, seeds = state if isinstance(state, tuple) else (state, None)
    bits = cls(seeds)
    if state is not None:
        bits.state = _checked_position(state)
    return bits


def _generator(state: Any, bits: Any, *_: Any) -> np.random.Generator:
    return np.random.Generator(_bit_generator(state, bits) if isinstance(bits, str) else bits)


def _random_state(state: Any, bits: Any, *_: Any) -> np.random.RandomState:
    generator = np.random.RandomState(_generator(None, bits).bit_generator)
    generator.set_state(_checked_position(state))
    return generator


def _torch_generator(state: Any, device: torch.device) -> torch.Generator:
    generator = torch.Generator(device)
    generator.__setstate__(state)
    return generator


def _tensor(
    _: None, storage: Any, offset: int, shape: Any, stride: Any, requires_grad: bool, *hooks: Any
) -> torch.Tensor:
    memory = _torch.untyped_storage_of(storage)
    check_shape(shape, memory.nbytes())
    flat = torch.empty(0, dtype=storage.dtype, device="cpu").set_(memory)
    return flat.as_strided(shape, stride, offset).detach().requires_grad_(requires_grad)


def _iterator(position: int | None, items: Any) -> Any:
    """TorchRL's MLP keeps iterators over its settings."""
    rest = items[position:]
    return iter(rest if isinstance(rest, range) else list(rest))


def written_out(items: Any) -> Any:
    """A range or an iterator is a few bytes long in a file, however many items it gives."""
    if isinstance(items, range | Iterator):
        raise Untrusted(f"gives a {type(items).__name__} for a list")
    return items


def _stateless(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a constructor that checks its own arguments, and takes no more memory than they do."""
    return lambda _, *args: function(*args)


CALLS: dict[str, Callable[..., Any]] = {
    **{
        f"{cls.__module__}.{cls.__name__}": _stateless(cls)
        for cls in (
            *(datetime.date, datetime.datetime, datetime.time, datetime.timedelta),
            *(datetime.timezone, Decimal, itertools.count, range, slice),
        )
    },
    "_codecs.encode": lambda _, text, encoding: str.encode(text, "latin1"),
    "array._array_reconstructor": lambda _, cls, code, machine, data: array.array(
        code, bytes(memoryview(data))
    ),
    "builtins.bytearray": lambda _, data=b"": bytearray(memoryview(data)),
    "builtins.complex": lambda _, real, imaginary: complex(real, imaginary),
    "builtins.iter": _iterator,
    "collections.Counter": lambda _, counts: Counter(dict.copy(counts)),
    "collections.defaultdict": lambda _, factory="": defaultdict(_FACTORIES.get(factory)),
    "collections.OrderedDict": lambda _: OrderedDict(),
    "collections.deque": lambda _, items=(), maxlen=None: deque(written_out(items), maxlen),
    "fractions.Fraction": _fraction,
    "itertools.cycle": _cycle,
    "numpy.ma.core._mareconstruct": _masked_array,
    "random.Random": _python_generator,
    "re._compile": _stateless(re.compile),
    "types.SimpleNamespace": lambda state: SimpleNamespace(**state or {}),
    "numpy.dtype": _dtype,
    "numpy._core.multiarray._reconstruct": _array,
    "numpy._core.multiarray.scalar": lambda _, dtype, data: np.frombuffer(data, dtype)[0],
    "numpy._core.numeric._frombuffer": lambda _, *args: _frombuffer(*args),
    "numpy.random._pickle.__bit_generator_ctor": _bit_generator,
    "numpy.random._pickle.__generator_ctor": _generator,
    "numpy.random._pickle.__randomstate_ctor": _random_state,
    "numpy.random.bit_generator.__pyx_unpickle_SeedSequence": _seed_sequence,
    **{
        f"{module}.{system}Path": _stateless(cls)
        for module in ("pathlib", "pathlib._local")
        for system, cls in _PATHS.items()
    },
    "torch.Size": lambda _, sizes: torch.Size(written_out(sizes)),
    "torch.device": lambda _, *args: torch.device(*args),
    "torch._C.Generator": _torch_generator,
    "torch._utils._rebuild_parameter": lambda _, data, grad, hooks: torch.nn.Parameter(data, grad),
    "torch._utils._rebuild_tensor_v2": _tensor,
}
CALLS |= {name.replace("._core.", ".core."): call for name, call in CALLS.items()}  # NumPy 1.
