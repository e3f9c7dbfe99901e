"""The one stored format: named arrays and JSON notes, as safetensors with a checksum."""

import functools
import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from simple_rl.core.errors import DamageError, Error
from simple_rl.storage import migrate
from simple_rl.storage.migrate import VERSION

KEY = "simple_rl"  # A single key, because safetensors orders several at random.
NARROW = {
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
}

Arrays = dict[str, NDArray[Any]]
_type_name = functools.cache(str)  # NumPy takes longer over it than zlib does over an array.


class Archive(NamedTuple):
    arrays: Arrays
    notes: dict[str, Any]


def pack(kind: str, arrays: Mapping[str, NDArray[Any]], notes: Mapping[str, Any]) -> bytes:
    # safetensors writes wrong bytes for an array that is not contiguous.
    contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    header = {"kind": kind, "version": VERSION, "notes": notes}
    header["checksum"] = _checksum(header, contiguous)
    return safetensors.numpy.save(contiguous, {KEY: json.dumps(header)})


def unpack(kind: str, content: bytes, path: Path) -> Archive:
    try:
        arrays = {name: _array(**view) for name, view in safetensors.deserialize(content)}
        length = int.from_bytes(content[:8], "little")
        header = json.loads(json.loads(content[8 : 8 + length])["__metadata__"][KEY])
        whole = header.pop("checksum") == _checksum(header, arrays)
    except (safetensors.SafetensorError, ValueError, KeyError) as error:
        raise DamageError(f"{path} is damaged, or is no simple-rl {kind}") from error
    if not whole:
        raise DamageError(f"{path} is damaged: its checksum does not match")
    if header["kind"] != kind:
        raise Error(f"{path} holds a {header['kind']}, not a {kind}")
    _check_version(header["version"], path)
    return Archive(*migrate.archive(kind, arrays, header["notes"], header["version"]))


def _array(dtype: str, shape: list[int], data: bytearray) -> NDArray[Any]:
    """safetensors writes the narrow floats of ml_dtypes, but its reader for NumPy lacks them."""
    kind = NARROW.get(dtype) or (
        "?" if dtype == "BOOL" else f"<{dtype[0].lower()}{int(dtype[1:]) // 8}"
    )
    return np.frombuffer(data, kind).reshape(shape)


def _check_version(version: int, path: Path) -> None:
    if version > VERSION:
        raise Error(f"{path} has format version {version}; this simple-rl reads up to {VERSION}")


def read_json(path: Path) -> tuple[dict[str, Any], int]:
    """A small record that `json_bytes` made, and its format version."""
    try:
        record: dict[str, Any] = json.loads(path.read_bytes())
        version = record.pop("version")
        whole = record.pop("checksum") == _checksum(record, {})
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise DamageError(f"{path} is damaged") from error
    if not whole:
        raise DamageError(f"{path} is damaged: its checksum does not match")
    _check_version(version, path)
    return record, version


def json_bytes(record: Mapping[str, Any]) -> bytes:
    return json.dumps({"version": VERSION, **record, "checksum": _checksum(record, {})}).encode()


def _checksum(header: Mapping[str, Any], arrays: Arrays) -> int:
    checksum = zlib.crc32(json.dumps(header).encode())
    for name, array in sorted(arrays.items()):
        checksum = zlib.crc32(f"{name} {_type_name(array.dtype)} {array.shape}".encode(), checksum)
        checksum = zlib.crc32(array.reshape(-1).view(np.uint8).data, checksum)
    return checksum
