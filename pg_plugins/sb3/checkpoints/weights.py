"""Keeps torch's `weights_only` loader, and the networks that a file asks for, within bounds.

That loader runs no code, but it allocates whatever the file asks for, and it also accepts every
class that any library in the process has declared safe.
"""

import io
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook

from pg_plugins import _torch
from pg_plugins.sb3.checkpoints import archive
from pg_plugins.sb3.checkpoints.parsing import Name, Node, Parser, Untrusted
from pg_plugins.sb3.checkpoints.values import check_shape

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
LEGACY_PICKLES = 5  # Magic number, protocol, system, the storage, its key.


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
    for _ in range(LEGACY_PICKLES):
        pickles.append(parser.parse(stream))
        _check(pickles[-1], len(content))
    (reference,) = pickles[3].items
    return storage(reference, read_record(stream, reference) + stream.read())


def read_record(stream: io.BytesIO, reference: Node) -> bytes:
    """The next storage's bytes in a file of torch's legacy format."""
    length = int.from_bytes(stream.read(8), "little")
    data = stream.read(min(length * _dtype(reference).itemsize, sys.maxsize))
    if length != reference.items[4]:
        raise ValueError("a tensor differs in size from its data")
    return data


def storage(reference: Node, data: bytes) -> torch.storage.TypedStorage:
    """The memory that a pickle of torch's refers to by its type, key, device and length."""
    dtype = _dtype(reference)
    if reference.items[4] * dtype.itemsize != len(data):
        raise ValueError("a tensor differs in size from its data")
    memory = torch.UntypedStorage.from_buffer(data, byte_order="little", dtype=dtype)
    return _torch.typed_storage(wrap_storage=memory, dtype=dtype)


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


def _dtype(reference: Node) -> torch.dtype:
    return torch.serialization.StorageType(reference.items[1].qualname).dtype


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
