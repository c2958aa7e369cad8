"""Runs of bytes that stay where they are until they are wanted."""

import codecs
import os
import sys

from fusecli.base.errors import FileError, FusecliError, blame_file
from fusecli.files.source import COPY_AGAIN
from fusecli.files.stores import MemoryStore, OpenFile, Store

CHUNK_BYTES = 1 << 20


class Span:
    """`head` is a copy of its first bytes, which saves reading a short one."""

    __slots__ = ("address", "head", "size", "store")
    __setstate__ = None  # else a pickle's BUILD opcode could move it

    def __init__(self, store: Store, address: int, size: int, head: bytes = b"") -> None:
        self.store, self.address, self.size, self.head = store, address, size, head

    def part(self, start: int, size: int) -> "Span":
        if not 0 <= start <= start + size <= self.size:
            raise EOFError("a length in it points past its end")
        return Span(self.store, self.address + start, size)

    def read(self, start: int = 0, most: int = sys.maxsize) -> bytes:
        if len(self.head) == self.size:
            return self.head[start : start + most]
        size = min(most, self.size - start)
        if isinstance(self.store, OpenFile):
            data = os.pread(self.store.descriptor, size, self.address + start)
            if len(data) == size:
                return data
        buffer = bytearray(size)
        self.store.read(self.address + start, memoryview(buffer))
        return bytes(buffer)


class LongText(Span):
    """A string in UTF-8, or one of Python 2's, which may hold any bytes."""

    __slots__ = ()

    def as_latin1(self) -> Span:
        """Protocol 2 lacks bytes, and saves them as the string that has those code points."""
        chunks = (self.read(start, CHUNK_BYTES) for start in range(0, self.size, CHUNK_BYTES))
        data = bytearray()
        for text in codecs.iterdecode(chunks, "utf-8"):
            data += text.encode("latin-1")
        return in_memory(data)


def in_memory(data: bytes | bytearray) -> Span:
    return Span(MemoryStore(data), 0, len(data))


class report_damage(blame_file):
    """A context for taking a file's records apart, where a wrong type, count or value may raise anything."""

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if error is None:
            return
        if isinstance(error, Exception) and not isinstance(error, FusecliError | MemoryError | OSError):
            raise FileError(f"damaged ({str(error)[:160]})", COPY_AGAIN, self._file) from error
        super().__exit__(_type, error, _traceback)
