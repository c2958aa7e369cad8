"""NumPy's .npy and .npz files. Pickled arrays are listed but never loaded."""

import io
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import IO

import numpy as np
from numpy.lib import format as npy

from fusecli.base import dtypes
from fusecli.base.errors import FileError, FusecliError
from fusecli.files.source import COPY_AGAIN, Source, check_expansion, check_tensor_count, truncated
from fusecli.files.stores import DeferredStore, MemoryStore, OpenFile, Store
from fusecli.files.tensors import Tensor, row_major_strides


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


def _tensor(header: tuple[tuple[int, ...], bool, np.dtype], store: Store, address: int) -> Tensor:
    shape, column_major, element = header
    strides = row_major_strides(shape[::-1], element.itemsize)[::-1] if column_major else None
    return Tensor(dtypes.from_common_name(element.name), shape, store, address, strides, not element.isnative)


def read_npy(source: Source, file: OpenFile) -> None:
    with _decoding(file), _stream(file) as stream:
        tensor = _tensor(_read_header(stream), file, stream.tell())
    if (needed := tensor.address + tensor.nbytes) > file.status.st_size:
        raise truncated(file, f"its header promises {needed:,}")
    if tensor.dtype.storage and needed < file.status.st_size:
        raise FileError(
            f"{file.status.st_size - needed:,} bytes follow its array, as after several np.save calls on one file",
            "Save one array a file, or use np.savez.",
        )
    source.add(source.stem, tensor)


def open_archive(source: Source, file: OpenFile) -> zipfile.ZipFile:
    with _decoding(file):
        archive = source.enter_context(zipfile.ZipFile(source.enter_context(_stream(file))))
    check_tensor_count(len(archive.infolist()))
    check_expansion(sum(member.file_size for member in archive.infolist()), file)
    return archive


def read_npz(source: Source, file: OpenFile) -> None:
    archive = open_archive(source, file)

    def load(member: zipfile.ZipInfo) -> Store:
        with _decoding(file):
            return MemoryStore(archive.read(member))

    for member in (member for member in archive.infolist() if member.filename.endswith(".npy")):
        with _decoding(file), archive.open(member) as stream:
            tensor = _tensor(_read_header(stream), DeferredStore(partial(load, member)), stream.tell())
            if tensor.address + tensor.nbytes > member.file_size:
                raise ValueError(f"{member.filename} is shorter than its shape {tensor.shape}")
        source.add(member.filename.removesuffix(".npy"), tensor)
