"""The record that fusecli keeps in the metadata of the files it writes."""

import json
import os
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from fusecli.base.errors import FileError
from fusecli.files.source import OpenFile

FORMAT_VERSION = 1
METADATA_KEY = "fusecli"
RESULT_OPERATIONS = ("aggregate", "fuse")
Record = dict[str, Any]


def to_metadata(record: Record) -> dict[str, str]:
    return {METADATA_KEY: json.dumps({"format": FORMAT_VERSION, **record}, separators=(",", ":"))}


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


def describe_file(file: OpenFile, result_folder: str) -> Record:
    """Where a source lies as seen from the result, so that both can move together, and what shows a change in it."""
    folder, name = os.path.split(file.path)
    path = os.path.join(_relative_folder(folder, result_folder, os.getcwd()), name).removeprefix("./")
    return {"path": path, "size": file.status.st_size, "mtime_ns": file.status.st_mtime_ns}


@lru_cache(maxsize=256)
def _relative_folder(folder: str, start: str, working_folder: str) -> str:
    folder, start = (os.path.realpath(os.path.join(working_folder, path)) for path in (folder, start))
    return os.path.relpath(folder, start)
