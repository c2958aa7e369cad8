"""NumPy's .npy and .npz files. Pickled arrays are listed but never loaded."""

import io
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import IO

import numpy as np
from numpy.lib import format as npy

from fusecli.base import dtypes
from fusecli.base.errors import FileError, FusecliError
from fusecli.files.formats import COPY_AGAIN, truncated
from fusecli.files.source import OpenFile, Source, check_expansion, check_tensor_count
from fusecli.files.tensors import DeferredTensor, FileTensor, MemoryTensor, Tensor, reverse_axes


@contextmanager
def _decoding(file: OpenFile) -> Iterator[None]:
    try:
        yield
    except (FusecliError, MemoryError):
        raise
    except Exception as error:  # NumPy's header parser and zipfile raise many types on damaged input
        raise FileError(f"truncated or damaged ({error})", COPY_AGAIN, file.path) from error


def _read_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    read = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    header = read(stream)
    if any(length < 0 for length in header[0]):
        raise ValueError(f"its shape is {header[0]}")
    return header


def _stream(file: OpenFile) -> IO[bytes]:
    stream = io.FileIO(file.descriptor, closefd=False)
    stream.seek(0)
    return stream


def read_npy(source: Source, file: OpenFile, name: str) -> None:
    with _decoding(file), _stream(file) as stream:
        shape, column_major, element = _read_header(stream)
        offset = stream.tell()
    dtype = dtypes.from_common_name(element.name)
    column_major = column_major and len(shape) > 1
    stored = FileTensor(
        dtype, shape[::-1] if column_major else shape, file.path, file.descriptor, offset, not element.isnative
    )
    if (needed := offset + stored.nbytes) > file.status.st_size:
        raise truncated(file, f"its header promises {needed:,}")
    if dtype.storage and needed < file.status.st_size:
        raise FileError(
            f"{file.status.st_size - needed:,} bytes follow its array, as after several np.save calls on one file",
            "Save one array a file, or use np.savez.",
        )

    def reorder() -> Tensor:
        return reverse_axes(stored, file.path, source.enter_context(tempfile.TemporaryFile()))

    source.add(name, DeferredTensor(dtype, shape, reorder) if column_major else stored)


def open_archive(source: Source, file: OpenFile) -> zipfile.ZipFile:
    with _decoding(file):
        archive = source.enter_context(zipfile.ZipFile(source.enter_context(_stream(file))))
    check_tensor_count(len(archive.infolist()))
    check_expansion(sum(member.file_size for member in archive.infolist()), file)
    return archive


def read_npz(source: Source, file: OpenFile) -> None:
    archive = open_archive(source, file)

    def load(member: zipfile.ZipInfo, dtype: dtypes.DType) -> Tensor:
        with _decoding(file), archive.open(member) as stream:
            return MemoryTensor(dtype, npy.read_array(stream, allow_pickle=False))

    for member in (member for member in archive.infolist() if member.filename.endswith(".npy")):
        with _decoding(file), archive.open(member) as stream:
            shape, _, element = _read_header(stream)
            dtype = dtypes.from_common_name(element.name)
            tensor = DeferredTensor(dtype, shape, partial(load, member, dtype))
            if tensor.nbytes > member.file_size:
                raise ValueError(f"{member.filename} is shorter than its shape {shape}")
        source.add(member.filename.removesuffix(".npy"), tensor)
