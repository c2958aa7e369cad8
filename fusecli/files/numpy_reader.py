"""NumPy's .npy and .npz files. Pickled arrays are listed but never loaded."""

import io
import math
import os
import struct
from collections.abc import Callable
from functools import lru_cache, partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.lib import format as npy

from fusecli.base import dtypes
from fusecli.base.dtypes import DType
from fusecli.base.errors import FileError
from fusecli.files.libraries import FileStream, decoding, unsupported
from fusecli.files.pieces import Decoder, FileCache, stream_store
from fusecli.files.source import Source, check_expansion, check_header_size, check_tensor_count, truncated
from fusecli.files.stores import DeferredStore, OpenFile, Store
from fusecli.files.tensors import Tensor, TextTensor, row_major_strides, text_tensor
from fusecli.files.windows import Window

if TYPE_CHECKING:
    from zipfile import ZipFile, ZipInfo

# The checksum of a stored member costs a pass over it, which a large one isn't given.
CHECKED_BYTES = 16 << 20
_USUAL_HEADER_BYTES = 128
_INFLATER_BYTES = 1 << 20


class _Header(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    element: np.dtype
    dtype: DType
    size: int
    end: int  # of the data; 0 for a pickle, whose size only it knows


def dtype_of(element: np.dtype) -> DType:
    if element.kind == "V" and _holds_floats(element):
        return unsupported("structured")
    return dtypes.from_common_name(element.name)


def _holds_floats(element: np.dtype) -> bool:
    return element.base.kind in "fc" or any(_holds_floats(field[0]) for field in (element.base.fields or {}).values())


def _read_header(first_bytes: Callable[[int], bytes]) -> _Header:
    head = first_bytes(_USUAL_HEADER_BYTES)
    length_end = 10 if head[6:7] == b"\1" else 12
    size = length_end + int.from_bytes(head[8:length_end], "little")
    check_header_size(size)
    return _parse_header(head[:size] if size <= len(head) else first_bytes(size))


@lru_cache(4096)  # NumPy's parser takes longer than all the rest of opening a file
def _parse_header(text: bytes) -> _Header:
    stream = io.BytesIO(text)
    parse = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    shape, column_major, element = parse(stream)
    if any(length < 0 for length in shape):
        raise ValueError(f"its shape is {shape}")
    order = -1 if column_major else 1
    strides = row_major_strides(shape[::order], element.itemsize)[::order]
    end = 0 if element.hasobject else len(text) + math.prod(shape) * element.itemsize
    return _Header(shape, strides, element, dtype_of(element), len(text), end)


def _tensor(header: _Header, store: Store, path: str) -> Tensor:
    if header.element.kind in "US" and len(header.shape) <= 1:
        return TextTensor(header.shape, partial(_load_text, header, store, path))
    return Tensor(header.dtype, header.shape, store, header.size, header.strides, not header.element.isnative)


def _load_text(header: _Header, store: Store, path: str) -> np.ndarray:
    with decoding(path):
        texts = Window(store, header.size, header.end - header.size).load().view(header.element)
        if header.element.kind == "S":
            return texts
        code_points = texts.view(header.element.byteorder + "u4")
        if code_points.max(initial=0) < 128:  # five times as fast as NumPy's own conversion of ASCII
            return code_points.astype("u1").view(f"S{texts.itemsize // 4}")
        return text_tensor(texts.tolist()).values()


def read_npy(source: Source, file: OpenFile) -> None:
    with decoding(file.path):
        header = _read_header(lambda nbytes: os.pread(file.descriptor, nbytes, 0))
    if header.end > file.status.st_size:
        raise truncated(file, f"its header promises {header.end:,}")
    if 0 < header.end < file.status.st_size:
        raise FileError(
            f"{file.status.st_size - header.end:,} bytes follow its array, as after several np.save calls on one file",
            "Save one array a file, or use np.savez.",
        )
    source.add(source.stem, _tensor(header, file, file.path))


def open_archive(source: Source, file: OpenFile) -> "ZipFile":
    import zipfile

    with decoding(file.path):
        archive = source.enter_context(zipfile.ZipFile(FileStream(file)))
    check_tensor_count(len(archive.infolist()))
    check_expansion(sum(member.file_size for member in archive.infolist()), file)
    return archive


def read_npz(source: Source, file: OpenFile) -> None:
    members = _Members(source, file)
    for member in (member for member in members.archive.infolist() if member.filename.endswith(".npy")):
        with decoding(file.path):
            header = _read_header(partial(members.first_bytes, member))
            if header.end > member.file_size:
                raise ValueError(f"{member.filename} is shorter than its shape {header.shape}")
        store = DeferredStore(partial(members.store, member))
        source.add(member.filename.removesuffix(".npy"), _tensor(header, store, file.path))


class _Members:
    def __init__(self, source: Source, file: OpenFile) -> None:
        self.archive, self._file, self._cache = open_archive(source, file), file, FileCache(file.path)
        self._inflaters: list[Decoder] = []
        source.callback(self._cache.close)
        source.push(self._check_the_rest)

    def first_bytes(self, member: "ZipInfo", nbytes: int) -> bytes:
        with self.archive.open(member) as stream:
            return stream.read(nbytes)

    def store(self, member: "ZipInfo") -> Store:
        if member.compress_type:
            open_member = partial(self.archive.open, member)
            store, inflater = stream_store(self._cache, member.file_size, open_member, _INFLATER_BYTES)
            self._inflaters.append(inflater)
            return store
        with decoding(self._file.path):
            if member.file_size <= CHECKED_BYTES:
                with self.archive.open(member) as stream:
                    while stream.read(1 << 18):
                        pass
            if member.compress_size != member.file_size:
                raise ValueError(f"{member.filename} has two sizes")
            # The member's own header, of 30 bytes, ends in the lengths of the two fields that follow it.
            lengths = struct.unpack("<HH", os.pread(self._file.descriptor, 4, member.header_offset + 26))
        return Window(self._file, member.header_offset + 30 + sum(lengths), member.file_size)

    def _check_the_rest(self, error_type: object, _error: object, _traceback: object) -> None:
        """Damage to a compressed member may show only in its checksum, so one that was begun is read to its end."""
        if error_type is None:
            for inflater in self._inflaters:
                inflater.finish()
