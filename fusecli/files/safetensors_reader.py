"""Safetensors files and sharded indexes of them."""

import json
import math
import os
from collections import defaultdict
from contextlib import suppress

from safetensors import SafetensorError, safe_open

from fusecli.base import dtypes
from fusecli.base.errors import FileError, os_errors_as
from fusecli.files.formats import SAFETENSORS, identify
from fusecli.files.source import COPY_AGAIN, Source, check_header_size, check_tensor_count, truncated
from fusecli.files.stores import OpenFile
from fusecli.files.tensors import Tensor

_Header = tuple[list[tuple[str, dtypes.DType, list[int], int]], dict[str, str]]
# The small files of a batch have few different headers, and parsing one takes longer than the arithmetic.
_SHORT_HEADER_BYTES, _HEADERS_KEPT = 2048, 2048
_parsed: dict[tuple[bytes, int], _Header] = {}


def read_file(source: Source, file: OpenFile) -> None:
    source.tensors, source.metadata = _read_header(file)


def _read_header(file: OpenFile) -> tuple[dict[str, Tensor], dict[str, str]]:
    head = os.pread(file.descriptor, _SHORT_HEADER_BYTES, 0)
    data_start = 8 + int.from_bytes(head[:8], "little")
    if data_start > file.status.st_size:
        raise truncated(file, f"its header alone needs {data_start:,}")
    check_header_size(data_start)
    if data_start > _SHORT_HEADER_BYTES:
        entries, metadata = _parse(file, data_start)
    else:
        key = (head[:data_start], file.status.st_size)
        if len(_parsed) > _HEADERS_KEPT:
            _parsed.clear()
        entries, metadata = _parsed[key] = _parsed.get(key) or _parse(file, data_start)
    return {name: Tensor(dtype, shape, file, address) for name, dtype, shape, address in entries}, metadata


def _parse(file: OpenFile, data_start: int) -> _Header:
    entries, address = [], data_start
    try:
        # This path names the very file that is open, even if it was replaced or never had a name.
        with safe_open(f"/dev/fd/{file.descriptor}", "numpy", backend="pread") as opened:
            names = opened.offset_keys()
            check_tensor_count(len(names))
            # The library has checked that the data has no holes, so each tensor starts where the last one ended.
            for name in names:
                entry = opened.get_slice(name)
                if (dtype := dtypes.BY_NAME.get(entry.get_dtype())) is None:
                    raise FileError(f"{name} has the unknown type {entry.get_dtype()}", "Save the file without it.")
                entries.append((name, dtype, shape := entry.get_shape(), address))
                address += math.prod(shape) * dtype.bits // 8
            return entries, opened.metadata() or {}
    except SafetensorError as error:
        raise _diagnose(file, data_start, error) from error
    except FileNotFoundError:
        os.close(os.dup(file.descriptor))  # the library reports any failure to open so; this raises the true one
        raise


def _diagnose(file: OpenFile, data_offset: int, error: Exception) -> FileError:
    with suppress(ValueError, TypeError, LookupError, AttributeError, RecursionError):
        header = json.loads(os.pread(file.descriptor, data_offset - 8, 8))
        ends = [entry["data_offsets"][1] for name, entry in header.items() if name != "__metadata__"]
        if (needed := data_offset + max(ends)) > file.status.st_size:
            return truncated(file, f"its header promises {needed:,}")
    return FileError(f"a damaged safetensors file ({error})", COPY_AGAIN)


def read_index(source: Source, file: OpenFile) -> None:
    check_header_size(file.status.st_size)
    try:
        weight_map = json.loads(os.pread(file.descriptor, file.status.st_size, 0))["weight_map"]
        names_by_shard = defaultdict(list)
        for name, shard in weight_map.items():
            names_by_shard[os.fspath(shard)].append(name)
    except (ValueError, RecursionError) as error:
        raise FileError(f"truncated or damaged JSON ({error})", COPY_AGAIN) from error
    except (KeyError, TypeError, AttributeError) as error:
        raise FileError("this JSON has no weight_map from tensors to files", "Name a sharded index.") from error
    check_tensor_count(len(weight_map))

    for shard, names in names_by_shard.items():
        path = _shard_path(file.path, shard)
        with os_errors_as(path, f"unreadable shard of {file.path}"):
            if identify(opened := source.open(path)) != SAFETENSORS:
                raise FileError(
                    "this shard isn't a safetensors file", "Name the .pt shard that holds your tensors instead."
                )
            tensors, _ = _read_header(opened)
        for name in names:
            if name not in tensors:
                raise FileError(f"{name} isn't in {shard}, where the index puts it", "Copy the whole set again.")
            source.add(name, tensors[name])


def _shard_path(index_path: str, shard: str) -> str:
    # The name is judged, not where its links lead: in a Hugging Face cache every file links out to a blob.
    if os.path.isabs(shard) or ".." in shard.split("/") or "\0" in shard:
        raise FileError(f"the shard {shard} lies outside the index's folder", "Keep the shards beside their index.")
    return os.path.join(os.path.dirname(index_path), shard)
