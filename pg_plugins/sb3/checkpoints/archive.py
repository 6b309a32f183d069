"""SB3's zip layout, with a format version and limits on size."""

import io
import json
import zipfile
from collections.abc import Mapping
from typing import Any, BinaryIO

from stable_baselines3.common.save_util import save_to_zip_file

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


def write(
    data: dict[str, Any], states: dict[str, Any], variables: dict[str, Any], features: list[str]
) -> bytes:
    """SB3's archive, with the format version and the features that SB3 lacks."""
    # First, so that SB3's `set_parameters` fails before it has changed any weights.
    refusal: dict[str, Any] = {FEATURES_PREFIX + ", ".join(features): {}} if features else {}
    buffer = io.BytesIO()
    save_to_zip_file(buffer, data, refusal | states, variables)
    with zipfile.ZipFile(buffer, "a") as archive:
        archive.writestr(VERSION_MEMBER, str(FORMAT_VERSION))
    return buffer.getvalue()


def pack(members: Mapping[str, bytes]) -> io.BytesIO:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer


def read(file: BinaryIO) -> dict[str, bytes]:
    """SB3's members of a checkpoint, once its size and version have been checked."""
    members = _own_members(unpack(file, MAX_MEMBERS)) if zipfile.is_zipfile(file) else {}
    version = int(members.pop(VERSION_MEMBER, FORMAT_VERSION))
    if version > FORMAT_VERSION:
        raise ValueError(
            f"it has format version {version}, and this release reads up to {FORMAT_VERSION}: "
            "upgrade pg_plugins"
        )
    # Each `.pth` member is a zip file too, so a file cut short may still open as one.
    if not any(name.endswith(".pth") for name in members):
        raise ValueError("it wasn't a zip-file of a model, or it is cut short")
    if "tensors.pth" in members:  # This was its name before SB3 0.9.
        members["pytorch_variables.pth"] = members.pop("tensors.pth")
    return {name: data for name, data in members.items() if not name.startswith(FEATURES_PREFIX)}


def unpack(file: BinaryIO, max_members: int) -> dict[str, bytes]:
    """Every member of a zip file, after checking that it does not unpack to a huge size."""
    limit = min(MAX_BYTES, max(ALWAYS_UNPACKED_BYTES, MAX_COMPRESSION * file.seek(0, io.SEEK_END)))
    with zipfile.ZipFile(file) as archive:
        infos = archive.infolist()
        if len(infos) > max_members:
            raise ValueError(f"it has {len(infos)} members, over the limit of {max_members}")
        if (size := sum(info.file_size for info in infos)) > limit:
            raise ValueError(f"it unpacks to {size} bytes, over the limit of {limit}")
        return {info.filename: _read_member(archive, info) for info in infos if not info.is_dir()}


def entries(members: Mapping[str, bytes]) -> dict[str, Any]:
    """The model's attributes, as JSON values and pickles."""
    if "data" not in members:
        raise ValueError("its member 'data' is missing")
    text = members["data"]
    if len(text) > MAX_DATA_BYTES or count_values(text) > MAX_JSON_VALUES:
        raise ValueError(
            f"its data is over the limit of {MAX_DATA_BYTES} bytes or {MAX_JSON_VALUES} values"
        )
    try:
        return dict(json.loads(text).items())
    except (ValueError, AttributeError, RecursionError) as error:
        raise ValueError(f"its member 'data' is no JSON object: {error}") from error


def count_values(text: bytes) -> int:
    """An upper bound on the number of values in this JSON text."""
    return sum(map(text.count, b",[{"))


def _own_members(members: dict[str, bytes]) -> dict[str, bytes]:
    """Unzipping and zipping again on a desktop adds a folder, and on macOS some hidden files."""
    members = {name: data for name, data in members.items() if not name.startswith("__MACOSX/")}
    folders = [name.removesuffix("data") for name in members if f"/{name}".endswith("/data")]
    if len(folders) > 1:
        raise ValueError(f"it holds several models, in {folders}")
    return {name.removeprefix("".join(folders)): data for name, data in members.items()}


def _read_member(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> bytes:
    # A header may lie: zipfile stops at the stated size only for these methods and a sized read.
    if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(f"its member {info.filename!r} is neither stored nor deflated")
    with archive.open(info) as member:
        return member.read(info.file_size)
