"""The record that fusecli keeps in the metadata of the files it writes."""

import json
import os
from collections.abc import Mapping
from functools import lru_cache, partial
from typing import Any

import numpy as np

from fusecli.base.dtypes import U8
from fusecli.base.errors import FileError
from fusecli.base.text import portable
from fusecli.files.stores import OpenFile
from fusecli.files.tensors import Tensor, TextTensor

FORMAT_VERSION = 1
METADATA_KEY = "fusecli"
RESULT_OPERATIONS = ("aggregate", "fuse")
Record = dict[str, Any]


compact_json = json.JSONEncoder(separators=(",", ":")).encode


def to_json(record: Record) -> str:
    return compact_json({"format": FORMAT_VERSION, **record})


def from_metadata(metadata: Mapping[str, str]) -> Record:
    """The file's record, which is empty if fusecli didn't write the file."""
    if METADATA_KEY not in metadata:
        return {}
    try:
        record = json.loads(metadata[METADATA_KEY])
        newer = record["format"] > FORMAT_VERSION
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise FileError(
            "its fusecli metadata is damaged", "Make the file again, or save it without metadata."
        ) from error
    if newer:
        raise FileError(
            f"it has format version {record['format']}, and this fusecli reads up to {FORMAT_VERSION}",
            "Upgrade fusecli.",
        )
    return record


def with_text(tensors: Mapping[str, Tensor], record: Record) -> Mapping[str, Tensor]:
    """Safetensors has no text, so a result holds it as bytes (rows, longest), and lists those tensors."""
    listed = {name: tensors[name] for name in record.get("text", ()) if name in tensors}
    as_bytes = {name: tensor for name, tensor in listed.items() if tensor.dtype == U8 and len(tensor.shape) == 2}
    return {**tensors, **{name: as_text(tensor) for name, tensor in as_bytes.items()}} if as_bytes else tensors


def as_text(padded_bytes: Tensor) -> TextTensor:
    return TextTensor(padded_bytes.shape[:1], partial(_strings, padded_bytes))


def _strings(padded_bytes: Tensor) -> np.ndarray:
    rows, longest = padded_bytes.shape
    return np.ascontiguousarray(padded_bytes.values()).view(f"S{longest}") if longest else np.zeros(rows, "S1")


def describe_file(file: OpenFile, result_folder: str) -> Record:
    """Where a source lies as seen from the result, so that both can move together, and what shows a change in it."""
    folder, slash, name = file.path.rpartition(os.sep)
    path = portable(f"{_relative_folder(folder or slash, result_folder, os.getcwd())}/{name}".removeprefix("./"))
    return {"path": path, "size": file.status.st_size, "mtime_ns": file.status.st_mtime_ns}


@lru_cache(maxsize=256)
def _relative_folder(folder: str, start: str, working_folder: str) -> str:
    folder, start = (os.path.realpath(os.path.join(working_folder, path)) for path in (folder, start))
    return os.path.relpath(folder, start)
