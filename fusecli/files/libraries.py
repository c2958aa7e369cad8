"""Lending an open file to a format's library, and putting what that library finds into our words."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fusecli.base import limits
from fusecli.base.dtypes import DType
from fusecli.base.errors import FileError, FusecliError, blame_file
from fusecli.files.source import COPY_AGAIN
from fusecli.files.stores import OpenFile


class FileStream(io.RawIOBase):
    """A file object with a position of its own. Where the file has shrunk it fails: HDF5 ignores a short read."""

    def __init__(self, file: OpenFile) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._file.status.st_size)[whence]
        if position < 0:
            raise OSError("an address lies before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        into = memoryview(buffer).cast("B")[: max(0, self._file.status.st_size - self._position)]
        self._file.read(self._position, into)
        self._position += len(into)
        return len(into)


@contextmanager
def decoding(path: str) -> Iterator[None]:
    try:
        with blame_file(path):
            yield
    except (FusecliError, MemoryError):
        raise
    except Exception as error:  # the libraries raise many types on damaged input
        raise FileError(f"truncated or damaged ({' '.join(str(error).split())})", COPY_AGAIN, path) from error


def unsupported(name: str) -> DType:
    """For what may be a feature but can't be read, which must never be passed over in silence."""
    return DType(name, 0, "unsupported", "", name)


def check_nesting(depth: int) -> None:
    if depth > limits.NESTING:
        raise FileError(f"it is nested deeper than the limit of {limits.NESTING} levels", "Save it with fewer levels.")
