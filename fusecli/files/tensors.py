"""Tensors whose shapes are known and whose elements are fetched on demand."""

import math
import threading
from collections.abc import Callable, Sequence
from itertools import product
from typing import IO

import numpy as np

from fusecli.base.dtypes import DType
from fusecli.base.errors import os_errors_as
from fusecli.base.minifloats import decode
from fusecli.base.slicing import Box, cut, extent
from fusecli.files.descriptor import read_exactly, runs, write_box

Starts = Sequence[int] | np.ndarray
Allocate = Callable[[int, str], np.ndarray]  # called as np.empty(count, dtype) is

# A read call costs as much as copying this much, so shorter gaps are read and dropped.
CALL_BYTES = 12 << 10
_WINDOW_BYTES = 1 << 20
# Threads that make short reads from the page cache at once spend their time passing the interpreter lock, so they
# take turns. A turn that is long in coming means a slow disk, where reading at once is better.
_SHORT_READS, _TURN_SECONDS = threading.Lock(), 0.05


class Tensor:
    def __init__(self, dtype: DType, shape: Sequence[int]) -> None:
        self.dtype, self.shape = dtype, tuple(shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.bits // 8

    def gather(self, starts: Starts, length: int, into: np.ndarray) -> None:
        """Fill the flat array `into` with `length` elements from each start, counted in row-major order."""
        raise NotImplementedError

    def read(self, shape: Sequence[int], box: Box, allocate: Allocate = np.empty) -> np.ndarray:
        """The stored bits of one box of this tensor, reshaped to `shape`."""
        lengths = [extent(piece) for piece in box]
        into = allocate(math.prod(lengths), self.dtype.storage)
        if into.size:
            self.gather(*runs(shape, box), into)
        return into.reshape(lengths)

    def values(self) -> np.ndarray:
        """The whole tensor as numbers."""
        size = math.prod(self.shape)
        return decode(self.read((size,), (slice(0, size),)), self.dtype).reshape(self.shape)


def _pick(flat: np.ndarray, starts: np.ndarray, length: int) -> np.ndarray:
    windows = np.ndarray((len(flat) - length + 1, length), flat.dtype, flat, strides=flat.strides * 2)
    return windows[starts]


class FileTensor(Tensor):
    """Row-major elements at an offset in an open file."""

    def __init__(
        self, dtype: DType, shape: Sequence[int], path: str, descriptor: int, offset: int, big_endian: bool = False
    ) -> None:
        super().__init__(dtype, shape)
        self._path, self._descriptor, self._offset, self._big_endian = path, descriptor, offset, big_endian

    def gather(self, starts: Starts, length: int, into: np.ndarray) -> None:
        with os_errors_as(self._path):
            if len(starts) == 1:
                read_exactly(self._descriptor, into.view("u1").data, self._offset + int(starts[0]) * into.itemsize)
            elif np.ptp(spread := np.asarray(starts)) * into.itemsize < len(starts) * CALL_BYTES:
                self._read_through(spread, length, into.reshape(-1, length))
            else:
                self._read_each(spread, length, into)
        if self._big_endian:
            into.byteswap(inplace=True)

    def _read_each(self, starts: np.ndarray, length: int, into: np.ndarray) -> None:
        data, size = into.view("u1").data, length * into.itemsize
        offsets = (self._offset + starts * into.itemsize).tolist()
        has_turn = size < CALL_BYTES and _SHORT_READS.acquire(timeout=_TURN_SECONDS)
        try:
            for at, offset in zip(range(0, len(data), size), offsets, strict=True):
                read_exactly(self._descriptor, data[at : at + size], offset)
        finally:
            if has_turn:
                _SHORT_READS.release()

    def _read_through(self, starts: np.ndarray, length: int, into: np.ndarray) -> None:
        order = np.argsort(starts, kind="stable")
        windows = starts[order] * into.itemsize // _WINDOW_BYTES
        for group in np.split(order, np.flatnonzero(np.diff(windows)) + 1):
            first, last = int(starts[group[0]]), int(starts[group[-1]])
            cover = np.empty(last + length - first, into.dtype)
            read_exactly(self._descriptor, cover.view("u1").data, self._offset + first * into.itemsize)
            into[group] = _pick(cover, starts[group] - first, length)


class MemoryTensor(Tensor):
    def __init__(self, dtype: DType, stored: np.ndarray) -> None:
        super().__init__(dtype, stored.shape)
        self._flat = np.ascontiguousarray(stored, dtype.storage).reshape(-1)

    def gather(self, starts: Starts, length: int, into: np.ndarray) -> None:
        if len(starts) == 1:
            into[:] = self._flat[starts[0] : starts[0] + length]
        else:
            into.reshape(-1, length)[:] = _pick(self._flat, np.asarray(starts), length)


class DeferredTensor(Tensor):
    """A tensor that takes work to make readable, which is done only if it is read."""

    def __init__(self, dtype: DType, shape: Sequence[int], make: Callable[[], Tensor]) -> None:
        super().__init__(dtype, shape)
        self._make, self._lock = make, threading.Lock()
        self._made: Tensor | None = None

    def gather(self, starts: Starts, length: int, into: np.ndarray) -> None:
        with self._lock:
            self._made = self._made or self._make()
        self._made.gather(starts, length, into)


def reverse_axes(tensor: Tensor, path: str, scratch: IO[bytes]) -> Tensor:
    """The transpose of `tensor`, written to `scratch` in boxes that are long at both ends, so both sides read well."""
    first, *middle, last = tensor.shape
    sides, room = [], (1 << 20) // (min(first, 1024) * min(last, 1024))
    for length in middle:
        sides.append(min(length, room))
        room //= sides[-1]
    first_side = min(first, 1024 * room)
    sides = [first_side, *sides, 1024 * max(1, room * min(first, 1024) // first_side)]
    shape = tensor.shape[::-1]
    for box in product(*map(cut, tensor.shape, sides)):
        values = tensor.read(tensor.shape, box)
        with os_errors_as(path, "can't be reordered in the temporary folder"):
            write_box(scratch.fileno(), 0, shape, box[::-1], values.T)
    return FileTensor(tensor.dtype, shape, path, scratch.fileno(), 0)
