"""Stand-ins for the functions that pickles of plain values call, which check their arguments.

Each takes the pickled state first, then the call's arguments.
"""

import re
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy._core.numeric import _frombuffer  # type: ignore[attr-defined]

from pg_plugins.sb3.checkpoints.parsing import Untrusted
from pg_plugins.sb3.checkpoints.weights import check_shape

_BIT_GENERATORS = {
    f"numpy.random._{module}.{name}": getattr(np.random, name)
    for module, name in [
        *(("pcg64", "PCG64"), ("pcg64", "PCG64DXSM"), ("mt19937", "MT19937")),
        *(("philox", "Philox"), ("sfc64", "SFC64")),
    ]
}
_FACTORIES = {f"builtins.{cls.__name__}": cls for cls in (dict, float, int, list, set)}
# Names that only the stand-ins below may be handed.
ARGUMENTS = {
    *_BIT_GENERATORS,
    *_FACTORIES,
    "numpy.ndarray",
    "numpy.random.bit_generator.SeedSequence",
    "numpy.random._pickle.__bit_generator_ctor",
}


def _dtype(state: Any, code: str, *_: Any) -> np.dtype:
    # Object and structured types would let the file's bytes be read as pointers.
    if not re.fullmatch(r"[biufcSU]\d{1,6}", code):
        raise Untrusted(f"holds an array of type {code}")
    return np.dtype(code).newbyteorder(state[1])


def _array(state: Any, *_: Any) -> np.ndarray:
    _, shape, dtype, fortran, data = state
    return np.frombuffer(data, dtype).reshape(shape, order="F" if fortran else "C").copy("K")


def _seed_sequence(state: Any, *_: Any) -> np.random.SeedSequence:
    entropy, n_children, _, _, spawn_key = state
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
    memory = storage._untyped_storage
    check_shape(shape, memory.nbytes())
    flat = torch.empty(0, dtype=storage.dtype, device="cpu").set_(memory)
    return flat.as_strided(shape, stride, offset).detach().requires_grad_(requires_grad)


def _iterator(position: int | None, items: list[Any]) -> Any:
    """TorchRL's MLP keeps iterators over its settings."""
    return iter(items[position:])


CALLS: dict[str, Callable[..., Any]] = {
    "builtins.complex": lambda _, real, imaginary: complex(real, imaginary),
    "builtins.iter": _iterator,
    "builtins.slice": lambda _, *bounds: slice(*bounds),
    "collections.Counter": lambda _, counts: Counter(counts),
    "collections.defaultdict": lambda _, factory="": defaultdict(_FACTORIES.get(factory)),
    "collections.OrderedDict": lambda _: OrderedDict(),
    "collections.deque": lambda _, items=(), maxlen=None: deque(items, maxlen),
    "numpy.dtype": _dtype,
    "numpy._core.multiarray._reconstruct": _array,
    "numpy._core.multiarray.scalar": lambda _, dtype, data: np.frombuffer(data, dtype)[0],
    "numpy._core.numeric._frombuffer": lambda _, *args: _frombuffer(*args),
    "numpy.random._pickle.__bit_generator_ctor": _bit_generator,
    "numpy.random._pickle.__generator_ctor": _generator,
    "numpy.random._pickle.__randomstate_ctor": _random_state,
    "numpy.random.bit_generator.__pyx_unpickle_SeedSequence": _seed_sequence,
    **{
        f"{module}.{system}Path": lambda _, *parts: Path(*parts)
        for module in ("pathlib", "pathlib._local")
        for system in ("Posix", "Windows")
    },
    "torch.Size": lambda _, sizes: torch.Size(sizes),
    "torch.device": lambda _, *args: torch.device(*args),
    "torch._C.Generator": _torch_generator,
    "torch._utils._rebuild_parameter": lambda _, data, grad, hooks: torch.nn.Parameter(data, grad),
    "torch._utils._rebuild_tensor_v2": _tensor,
}
CALLS |= {name.replace("._core.", ".core."): call for name, call in CALLS.items()}  # NumPy 1.
