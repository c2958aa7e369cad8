"""Where a tensor's bytes are: in an open file, in memory, or somewhere that takes work to reach.

Files aren't mapped: a mapped file that shrinks kills the process, and its pages count as resident memory.
"""

import os
import threading
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fusecli.base.errors import FileError, unreadable

# A read call costs as much as copying this much, so shorter gaps are read and dropped.
CALL_BYTES = 12 << 10
_WINDOW_BYTES = 1 << 20
_GAP_BYTES = 8 * CALL_BYTES  # picking items out of a read costs several calls more
# Threads that make short reads from the page cache at once spend their time passing the interpreter lock, so they
# take turns. A turn that is long in coming means a slow disk, where reading at once is better.
_SHORT_READS, _TURN_SECONDS = threading.Lock(), 0.05


class Place(NamedTuple):
    file: "OpenFile"
    address: int


class Store:
    """Bytes, addressed from 0, which threads may read at once."""

    def in_file(self, address: int) -> Place | None:
        """Where an address is, if all the bytes lie in one stretch of a file just as they are."""
        return None

    def read(self, address: int, into: memoryview) -> None:
        raise NotImplementedError

    def mark_used(self) -> None:
        """Told when something that outlives a read, such as a copy, will depend on these bytes."""

    def read_runs(self, addresses: list[int], sizes: list[int], into: memoryview) -> None:
        """Fill `into` with one run of bytes after another."""
        at = 0
        for address, size in zip(addresses, sizes, strict=True):
            self.read(address, into[at : (at := at + size)])

    def gather(self, addresses: np.ndarray, into: np.ndarray) -> None:
        """Fill each row of the bytes `into` from its address. Near neighbours are read in one call."""
        count, size = into.shape
        if size >= CALL_BYTES or np.ptp(addresses) >= count * CALL_BYTES:
            self.read_runs(addresses.tolist(), [size] * count, into.reshape(-1).data)
            return
        order = np.argsort(addresses)
        ordered = addresses[order]
        starts = np.flatnonzero(np.diff(ordered // _WINDOW_BYTES) | (np.diff(ordered) > size + _GAP_BYTES)) + 1
        for start, stop in zip([0, *starts.tolist()], [*starts.tolist(), count], strict=True):
            first = int(ordered[start])
            cover = np.empty(int(ordered[stop - 1]) + size - first, "u1")
            self.read(first, cover.data)
            _as_items(into)[order[start:stop]] = _windows(cover, size)[ordered[start:stop] - first]


def _windows(data: np.ndarray, size: int) -> np.ndarray:
    """An item of `size` bytes at every address of `data`."""
    return np.ndarray(len(data) - size + 1, f"V{size}", data, strides=1)


def _as_items(rows: np.ndarray) -> np.ndarray:
    return rows.view(f"V{rows.shape[1]}")[:, 0]


class OpenFile(Store):
    def __init__(self, path: str, descriptor: int) -> None:
        self.path, self.descriptor, self.status = path, descriptor, os.fstat(descriptor)

    def in_file(self, address: int) -> Place:
        return Place(self, address)

    def read(self, address: int, into: memoryview) -> None:
        try:
            while (got := os.preadv(self.descriptor, [into], address)) < len(into):
                if not got:
                    raise FileError(
                        "truncated while it was being read", "Let whatever writes it finish, then run again.", self.path
                    )
                into, address = into[got:], address + got
        except OSError as error:
            raise unreadable(self.path, error) from error

    def read_runs(self, addresses: list[int], sizes: list[int], into: memoryview) -> None:
        has_turn = len(into) < len(sizes) * CALL_BYTES and _SHORT_READS.acquire(timeout=_TURN_SECONDS)
        descriptor, at = self.descriptor, 0
        try:
            for address, size in zip(addresses, sizes, strict=True):
                if os.preadv(descriptor, [run := into[at : (at := at + size)]], address) < size:
                    self.read(address, run)
        except OSError as error:
            raise unreadable(self.path, error) from error
        finally:
            if has_turn:
                _SHORT_READS.release()


class MemoryStore(Store):
    def __init__(self, data: bytes | bytearray | np.ndarray) -> None:
        is_array = isinstance(data, np.ndarray)
        self.data = np.ascontiguousarray(data).reshape(-1).view("u1") if is_array else np.frombuffer(data, "u1")

    def read(self, address: int, into: memoryview) -> None:
        np.frombuffer(into, "u1")[:] = self.data[address : address + len(into)]

    def gather(self, addresses: np.ndarray, into: np.ndarray) -> None:
        _as_items(into)[:] = _windows(self.data, into.shape[1])[addresses]


class DeferredStore(Store):
    """A store that takes work to make, which is done only if it is read."""

    def __init__(self, make: Callable[[], Store]) -> None:
        self._make, self._lock = make, threading.Lock()
        self._made: Store | None = None

    def _store(self) -> Store:
        with self._lock:
            self._made = self._made or self._make()
            return self._made

    def in_file(self, address: int) -> Place | None:
        return self._store().in_file(address)

    def read(self, address: int, into: memoryview) -> None:
        self._store().read(address, into)

    def read_runs(self, addresses: list[int], sizes: list[int], into: memoryview) -> None:
        self._store().read_runs(addresses, sizes, into)

    def gather(self, addresses: np.ndarray, into: np.ndarray) -> None:
        self._store().gather(addresses, into)
