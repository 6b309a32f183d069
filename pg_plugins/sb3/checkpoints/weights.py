"""Keeps torch's `weights_only` loader, and the networks that a file asks for, within bounds.

That loader runs no code, but it allocates whatever the file asks for, and it also accepts every
class that any library in the process has declared safe.
"""

import io
import math
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook

from pg_plugins.sb3.checkpoints import archive
from pg_plugins.sb3.checkpoints.parsing import Name, Node, Parser, Untrusted

MAX_TENSORS = 100_000
SPARE_PARAMETERS = 1 << 25

_TENSOR = Name("torch._utils", "_rebuild_tensor_v2")
_CALLS = {
    _TENSOR,
    Name("torch._utils", "_rebuild_parameter"),
    Name("collections", "OrderedDict"),
    Name("torch", "Size"),
    Name("torch", "device"),
    Name("__builtin__", "set"),
}
_LEGACY_PICKLES = 5  # Magic number, protocol, system, the storage, its key.


def check_member(content: bytes) -> None:
    """Refuse a `.pth` file that holds more than tensors and plain data."""
    # Any other start would send torch to its legacy reader, past the pickles checked here.
    if not content.startswith(b"PK\x03\x04"):
        raise ValueError("it is not in torch's zip format")
    parser = Parser()
    for name, record in archive.unpack(io.BytesIO(content), MAX_TENSORS).items():
        if name.lower().endswith(".pkl"):
            _check(parser.parse(io.BytesIO(record)), len(content))


def load_storage(content: bytes, parser: Parser) -> torch.storage.TypedStorage:
    """A tensor's memory, which torch nests in a pickle as a file in its legacy format.

    Read here, because the newest torch loads that format only from files that it may trust.
    """
    stream = io.BytesIO(content)
    pickles = []
    for _ in range(_LEGACY_PICKLES):
        pickles.append(parser.parse(stream))
        _check(pickles[-1], len(content))
    (reference,) = pickles[3].items
    _, kind, _, _, length, _ = reference.items
    dtype = torch.serialization.StorageType(kind.qualname).dtype
    stated, data = int.from_bytes(stream.read(8), "little"), stream.read()
    if stated != length or length * dtype.itemsize != len(data):
        raise ValueError("a tensor differs in size from its data")
    memory = torch.UntypedStorage.from_buffer(data, byte_order="little", dtype=dtype)
    return torch.storage.TypedStorage(wrap_storage=memory, dtype=dtype, _internal=True)


def check_shape(shape: Any, n_bytes: int) -> None:
    """A stride of zero lets a few bytes pose as a tensor of any size."""
    if len(shape) > 64 or math.prod(map(int, shape)) > max(n_bytes, 1 << 16):
        raise ValueError("a tensor is larger than its data")


@contextmanager
def parameter_limit(n_bytes: int) -> Iterator[None]:
    """Stop this thread from building networks that `n_bytes` of weights could never fill."""
    thread, limit = threading.get_ident(), n_bytes + SPARE_PARAMETERS
    total = 0

    def count(module: torch.nn.Module, name: str, parameter: torch.Tensor) -> None:
        nonlocal total
        if threading.get_ident() == thread and not torch.nn.parameter.is_lazy(parameter):
            total += max(parameter.numel(), 1024)  # Tiny layers are not free either.
            if total > limit:
                raise MemoryError("its settings describe networks far larger than its weights")

    with register_module_parameter_registration_hook(count):
        yield


def _check(value: Any, n_bytes: int) -> None:
    if isinstance(value, Name):
        if value not in _CALLS and not re.fullmatch(r"torch\.\w+Storage", str(value)):
            raise Untrusted(f"refers to {value}")
    elif isinstance(value, Node):
        if value.kind == "new" or (value.kind == "call" and value.target not in _CALLS):
            raise Untrusted(f"calls {value.target}")
        if value.target == _TENSOR:
            check_shape(value.args[2].items, n_bytes)
        for child in value.children():
            _check(child, n_bytes)
