"""Rewrites the `.pth` members that torch's safe loader refuses although they hold only data.

These are files in the format of torch before 1.6, and optimisers with a NumPy number as a setting.
"""

import io
from typing import Any

import numpy as np
import torch

from pg_plugins.sb3.checkpoints import archive, weights
from pg_plugins.sb3.checkpoints.parsing import Node
from pg_plugins.sb3.checkpoints.unpickling import Unpickler


def rewritten(content: bytes) -> bytes:
    """The same weights as the present torch saves them, or `content` if there is no need."""
    zipped = content.startswith(b"PK\x03\x04")
    if zipped and b"multiarray\nscalar" not in content:
        return content
    reader, stream = _Reader(), io.BytesIO(content)
    if zipped:
        members = archive.unpack(stream, weights.MAX_TENSORS)
        reader.records = {name.rpartition("/")[2]: data for name, data in members.items()}
        root = reader.parser.parse(io.BytesIO(reader.records["data.pkl"]))
    else:
        *_, root, keys = (reader.parser.parse(stream) for _ in range(weights.LEGACY_PICKLES))
        references = _references(root)
        reader.records = {key: weights.read_record(stream, references[key]) for key in keys.items}
    result = io.BytesIO()
    torch.save(reader.build(root), result)
    return result.getvalue()


class _Reader(Unpickler):
    def __init__(self) -> None:
        super().__init__()
        self.records: dict[str, Any] = {}

    def _build_node(self, node: Node) -> Any:
        if node.kind == "storage":
            (reference,) = node.items
            if isinstance(data := self.records[key := reference.items[2]], bytes):
                self.records[key] = weights.storage(reference, data)  # Tensors may share it.
            return self.records[key]
        built = super()._build_node(node)
        return built.item() if isinstance(built, np.generic) else built


def _references(value: Any) -> dict[str, Node]:
    """The storages that a pickle refers to, by their keys."""
    if not isinstance(value, Node) or value.kind == "new":
        return {}
    if value.kind == "storage":
        return {value.items[0].items[2]: value.items[0]}
    return {key: node for child in value.children() for key, node in _references(child).items()}
