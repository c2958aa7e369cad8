"""Stores that are a part of another store, or are made of several."""

from bisect import bisect_right
from collections.abc import Callable, Sequence

import numpy as np

from fusecli.files.stores import Place, Store


class Window(Store):
    """`nbytes` of a store, from `address` on."""

    def __init__(self, store: Store, address: int, nbytes: int) -> None:
        self.store, self.address, self.nbytes = store, address, nbytes

    def in_file(self, address: int) -> Place | None:
        return self.store.in_file(self.address + address)

    def read(self, address: int, into: memoryview) -> None:
        self.store.read(self.address + address, into)

    def read_runs(self, addresses: list[int], sizes: list[int], into: memoryview) -> None:
        self.store.read_runs([self.address + address for address in addresses], sizes, into)

    def part(self, start: int, stop: int) -> "Window":
        if not 0 <= start <= stop <= self.nbytes:
            raise ValueError(f"bytes {start:,} to {stop:,} are wanted of a buffer of {self.nbytes:,}")
        return Window(self.store, self.address + start, stop - start)

    def load(self) -> np.ndarray:
        data = np.empty(self.nbytes, "u1")
        self.read(0, data.data)
        return data


class JoinedStore(Store):
    """Part i holds the bytes from `bounds[i]` up to `bounds[i + 1]`; `read_part(i, address in it, into)` reads it."""

    def __init__(self, bounds: Sequence[int], read_part: Callable[[int, int, memoryview], None]) -> None:
        self._bounds, self._read_part = bounds, read_part

    def read(self, address: int, into: memoryview) -> None:
        while len(into):
            index = bisect_right(self._bounds, address) - 1
            size = min(len(into), self._bounds[index + 1] - address)
            self._read_part(index, address - self._bounds[index], into[:size])
            address, into = address + size, into[size:]


def joined(bounds: Sequence[int], parts: Sequence[Store]) -> Store:
    return JoinedStore(bounds, lambda index, address, into: parts[index].read(address, into))
