"""Writing tensors piece by piece, in any order. The safetensors library can only write whole arrays."""

import json
import math
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fusecli.base.dtypes import DType
from fusecli.base.errors import InputError
from fusecli.base.slicing import indices_of, joined_runs, starts_of
from fusecli.files.provenance import METADATA_KEY, compact_json
from fusecli.files.scratch import bytes_of, write_exactly
from fusecli.files.source import check_header_size
from fusecli.files.stores import CALL_BYTES

_PREALLOCATE_BYTES = 1 << 20
_COVER_BYTES = 8 << 20
Sink = Callable[[int, memoryview], None]  # is given an address and the bytes for it


class TensorSpec(NamedTuple):
    name: str
    dtype: DType
    shape: tuple[int, ...]
    axes: tuple[str, ...] = ()
    is_text: bool = False  # UTF-8 bytes, (rows, longest)
    is_optional: bool = False  # a file that can't hold it does without
    # Where other files' rows may be longer: the axes that a merge fills up, and the parts that the last one has.
    padded_axes: tuple[int, ...] = ()
    sections: tuple[int, ...] = ()

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.bits // 8


class Layout:
    """Where each tensor lies among a file's data, and the safetensors header that says so."""

    def __init__(self, specs: Sequence[TensorSpec]) -> None:
        self.specs, self.nbytes = specs, 0
        self.addresses: dict[str, int] = {}
        entries = {}
        for spec in sorted(specs, key=lambda spec: -spec.dtype.bits):  # widest first, so that every tensor is aligned
            name = spec.name
            if name in entries or name == "__metadata__" or name.encode(errors="replace").decode() != name:
                raise InputError(
                    f"the result can't hold a tensor named {name}: the name is taken or invalid",
                    "Use --output-name, or leave it out of --keep.",
                )
            self.addresses[name], self.nbytes = self.nbytes, self.nbytes + spec.nbytes
            ends = (self.addresses[name], self.nbytes)
            entries[name] = {"dtype": spec.dtype.name, "shape": spec.shape, "data_offsets": ends}
        self._entries = compact_json(entries)[1:]

    def header(self, record_json: str) -> bytes:
        text = f'{{"__metadata__":{{"{METADATA_KEY}":{json.dumps(record_json)}}},{self._entries}'.encode()
        text += b" " * (-len(text) % 8)
        check_header_size(len(text) + 8)
        return len(text).to_bytes(8, "little") + text


def checksum_of(stored: np.ndarray) -> int:
    """The sum of the elements' bits as unsigned numbers, of 32 bits at most. Pieces can be summed in any order."""
    return int(np.add.reduce(stored.view(f"u{min(4, stored.itemsize)}"), None, "u8"))


def file_sink(descriptor: int, start: int, nbytes: int) -> Sink:
    """For so many bytes from `start` on, which are zero until they are written."""
    if nbytes >= _PREALLOCATE_BYTES and hasattr(os, "posix_fallocate"):
        os.posix_fallocate(descriptor, start, nbytes)  # finds a full disk before the work, and makes writes faster
    else:
        os.ftruncate(descriptor, start + nbytes)
    return lambda address, data: write_exactly(descriptor, data, start + address)


def memory_sink(memory: bytearray) -> Sink:
    def write(address: int, data: memoryview) -> None:
        memory[address : address + len(data)] = data

    return write


class Writer:
    """Threads may share it. Each element is written at most once, and is otherwise zero."""

    def __init__(self, sink: Sink, addresses: Mapping[str, int], with_checksum: bool = True) -> None:
        self._sink, self._addresses, self._with_checksum = sink, addresses, with_checksum
        self._lock, self.checksum = threading.Lock(), 0

    def _count(self, stored: np.ndarray) -> None:
        if self._with_checksum:
            more = checksum_of(stored)
            with self._lock:
                self.checksum += more

    def write(self, name: str, first_element: int, stored: np.ndarray) -> None:
        if stored.size:
            stored = np.ascontiguousarray(stored).reshape(-1)
            self._count(stored)
            self._sink(self._addresses[name] + first_element * stored.itemsize, stored.view("u1").data)

    def write_runs(
        self, name: str, starts: np.ndarray, lengths: np.ndarray, stored: np.ndarray, fill_gaps: bool
    ) -> None:
        """`stored` is (items, elements); each run of so many items goes to the element `starts` says.

        With `fill_gaps`, nothing else belongs between the runs, so they may be written together with zeros.
        """
        if not stored.size:
            return
        stored = np.ascontiguousarray(stored)
        self._count(stored)
        size = stored[0].nbytes
        addresses, sizes = joined_runs(self._addresses[name] + starts * stored.itemsize, lengths * size)
        data, offsets = bytes_of(stored), starts_of(sizes)
        if not fill_gaps or int(addresses[-1] - addresses[0]) - offsets[-1] >= (len(sizes) - 1) * CALL_BYTES:
            for address, at, nbytes in zip(addresses.tolist(), offsets.tolist(), sizes.tolist(), strict=True):
                self._sink(address, data[at : at + nbytes])
            return
        items = np.frombuffer(data, f"V{size}")
        for runs in np.split(np.arange(len(sizes)), np.flatnonzero(np.diff(addresses // _COVER_BYTES)) + 1):
            first = int(addresses[runs[0]])
            places = indices_of((addresses[runs] - first) // size, sizes[runs] // size)
            cover = np.zeros(places[-1] + 1, items.dtype)
            cover[places] = items[offsets[runs[0]] // size :][: len(places)]
            self._sink(first, cover.view("u1").data)
