"""SB3's zip layout, with a format version and limits on size."""

import io
import json
import zipfile
from collections.abc import Mapping
from typing import Any, BinaryIO

import torch

FORMAT_VERSION = 1
VERSION_MEMBER = "_pg_plugins_format"
# Stock SB3 takes a member with this prefix for the weights of an unknown object, and fails by name.
FEATURES_PREFIX = "needs pg_plugins for "

MAX_MEMBERS = 64
MAX_BYTES = 16 << 30
MAX_DATA_BYTES = 512 << 20
MAX_JSON_VALUES = 2_000_000
MAX_COMPRESSION = 100
ALWAYS_UNPACKED_BYTES = 64 << 20


def write(file: BinaryIO, from_sb3: BinaryIO, features: list[str]) -> None:
    """Write SB3's archive again, with the format version and the features that SB3 lacks."""
    members = {VERSION_MEMBER: str(FORMAT_VERSION).encode()}
    if features:
        members[f"{FEATURES_PREFIX}{', '.join(features)}.pth"] = _empty_state()
    with zipfile.ZipFile(from_sb3) as archive:
        members |= {name: archive.read(name) for name in archive.namelist()}
    pack(file, members)


def pack(file: BinaryIO, members: Mapping[str, bytes]) -> BinaryIO:
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file


def read(file: BinaryIO) -> dict[str, bytes]:
    """SB3's members of a checkpoint, once its size and version have been checked."""
    if not zipfile.is_zipfile(file):
        raise ValueError("it wasn't a zip-file, or it is cut short")
    members = unpack(file, MAX_MEMBERS)
    version = int(members.pop(VERSION_MEMBER, FORMAT_VERSION))
    if version > FORMAT_VERSION:
        raise ValueError(
            f"it has format version {version}, and this release reads up to {FORMAT_VERSION}: "
            "upgrade pg_plugins"
        )
    return {name: data for name, data in members.items() if not name.startswith(FEATURES_PREFIX)}


def unpack(file: BinaryIO, max_members: int) -> dict[str, bytes]:
    """Every member of a zip file that is no bomb."""
    limit = min(MAX_BYTES, max(ALWAYS_UNPACKED_BYTES, MAX_COMPRESSION * file.seek(0, io.SEEK_END)))
    with zipfile.ZipFile(file) as archive:
        infos = archive.infolist()
        if len(infos) > max_members:
            raise ValueError(f"it has {len(infos)} members, over the limit of {max_members}")
        if (size := sum(info.file_size for info in infos)) > limit:
            raise ValueError(f"it unpacks to {size} bytes, over the limit of {limit}")
        return {info.filename: _read_member(archive, info) for info in infos}


def entries(members: Mapping[str, bytes]) -> dict[str, Any]:
    """The model's attributes, as JSON values and pickles."""
    if "data" not in members:
        raise ValueError("its member 'data' is missing")
    text = members["data"]
    if len(text) > MAX_DATA_BYTES or sum(map(text.count, b",[{")) > MAX_JSON_VALUES:
        raise ValueError(
            f"its data is over the limit of {MAX_DATA_BYTES} bytes or {MAX_JSON_VALUES} values"
        )
    return dict(json.loads(text).items())


def _read_member(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> bytes:
    # A header may lie, and zipfile stops at the stated size only for these methods and a sized read.
    if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(f"its member {info.filename!r} is neither stored nor deflated")
    with archive.open(info) as member:
        return member.read(info.file_size)


def _empty_state() -> bytes:
    buffer = io.BytesIO()
    torch.save({}, buffer)
    return buffer.getvalue()
