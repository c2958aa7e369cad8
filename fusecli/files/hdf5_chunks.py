"""Reading a dataset's chunks without the HDF5 library, which serves one thread at a time and is slow for each chunk."""

import math
import zlib
from array import array
from collections.abc import Sequence
from typing import Any

import h5py
import numpy as np

from fusecli.base.slicing import Box, extent
from fusecli.files.stores import OpenFile, Store
from fusecli.files.tensors import row_major_strides
from fusecli.files.windows import JoinedStore, Window

_SHUFFLE, _DEFLATE = h5py.h5z.FILTER_SHUFFLE, h5py.h5z.FILTER_DEFLATE
_NOTED_AT_ONCE = 1 << 16


def filters_of(dataset: h5py.h5d.DatasetID) -> list[int]:
    creation = dataset.get_create_plist()
    return [creation.get_filter(index)[0] for index in range(creation.get_nfilters())]


def can_index(dataset: h5py.Dataset) -> bool:
    # The library reports wrong places for chunks where the one unlimited axis isn't the first.
    unlimited_axes = [axis for axis, most in enumerate(dataset.maxshape) if most is None]
    return (
        dataset.chunks is not None
        and hasattr(dataset.id, "chunk_iter")
        and (len(unlimited_axes) != 1 or unlimited_axes == [0])
        and filters_of(dataset.id) in ([], [_DEFLATE], [_SHUFFLE, _DEFLATE])
    )


class ChunkIndex:
    """Where a dataset's chunks are. The size is 0 for one that was never written, or that skipped a filter."""

    def __init__(self, file: OpenFile, dataset: h5py.Dataset) -> None:
        self._file, self._shape, self._chunk = file, dataset.shape, dataset.chunks
        self._element, self._filters = dataset.dtype, filters_of(dataset.id)
        self._chunk_bytes = math.prod(self._chunk) * self._element.itemsize
        grid = [-(-length // side) for length, side in zip(self._shape, self._chunk, strict=True)]
        self._addresses, self._sizes = np.zeros(grid, "i8"), np.zeros(grid, "i8")
        noted = array("q")  # a Python object for each of a million chunks would fill the memory

        def note(chunk: Any) -> None:
            noted.extend(chunk[0] + chunk[1:])
            if len(noted) > _NOTED_AT_ONCE:
                self._enter(noted)
                del noted[:]

        dataset.id.chunk_iter(note)
        self._enter(noted)

    def _enter(self, noted: Sequence[int]) -> None:
        *corners, skipped_filters, addresses, sizes = np.array(noted).reshape(-1, len(self._shape) + 3).T
        places = tuple(corner // side for corner, side in zip(corners, self._chunk, strict=True))
        is_plain = skipped_filters == 0 if self._filters else sizes == self._chunk_bytes
        if (addresses + sizes > self._file.status.st_size).any():
            raise ValueError("a chunk lies past the end of the file")
        self._addresses[places], self._sizes[places] = addresses, sizes * is_plain

    def in_place(self) -> Store | None:
        """A store over the file itself, if each chunk is a run of the dataset's row-major bytes."""
        cut_axis = next((axis for axis, side in enumerate(self._chunk) if side > 1), len(self._chunk))
        if self._filters or self._chunk[cut_axis + 1 :] != self._shape[cut_axis + 1 :] or not self._sizes.all():
            return None
        strides = row_major_strides(self._shape, self._element.itemsize)
        corners = np.ix_(*(np.arange(0, n, side) for n, side in zip(self._shape, self._chunk, strict=True)))
        starts = np.ravel(sum(corner * stride for corner, stride in zip(corners, strides, strict=True)))
        addresses = self._addresses.ravel()
        # Chunks that follow each other in the file too are one extent, and take one call.
        firsts = np.flatnonzero(np.r_[True, np.diff(addresses) != np.diff(starts)])
        bounds, extents = np.append(starts[firsts], [self._shape[0] * strides[0]]).data, addresses[firsts].data
        if len(extents) == 1:
            return Window(self._file, extents[0], bounds[1])
        read = self._file.read
        return JoinedStore(bounds, lambda index, address, into: read(extents[index] + address, into))

    def read(self, box: Box) -> np.ndarray | None:
        """A box that starts and ends where chunks do; None if the library must read it, or say what is wrong."""
        in_grid = tuple(slice(s.start // side, -(-s.stop // side)) for s, side in zip(box, self._chunk, strict=True))
        addresses, sizes = self._addresses[in_grid], self._sizes[in_grid]
        if not sizes.all():
            return None
        data = np.empty(sizes.sum(), "u1")
        self._file.read_runs(addresses.ravel().tolist(), sizes.ravel().tolist(), data.data)
        try:
            data = self._inflate(data.data, sizes.ravel().tolist()) if self._filters else data
        except zlib.error:
            return None
        return _tile(data.view(self._element), sizes.shape, self._chunk)[tuple(slice(extent(span)) for span in box)]

    def _inflate(self, stored: memoryview, sizes: list[int]) -> np.ndarray:
        chunks = np.empty((len(sizes), self._chunk_bytes), "u1")
        for chunk, size in zip(chunks, sizes, strict=True):
            inflater = zlib.decompressobj()
            data, stored = inflater.decompress(stored[:size], self._chunk_bytes + 1), stored[size:]
            if len(data) != self._chunk_bytes or not inflater.eof:
                raise zlib.error
            chunk.data[:] = data
        if _SHUFFLE not in self._filters:
            return chunks.ravel()
        # A shuffled chunk holds the first byte of every element, then the second, and so on.
        planes = chunks.reshape(len(sizes), self._element.itemsize, -1).swapaxes(0, 1)
        return np.stack(list(planes), axis=-1).ravel()


def _tile(chunks: np.ndarray, grid: Sequence[int], chunk: Sequence[int]) -> np.ndarray:
    """Chunks that follow each other, laid side by side."""
    rank = len(grid)
    lines = chunks.view(f"V{chunk[-1] * chunks.itemsize}").reshape(*grid, *chunk[:-1], 1)  # copied as one item each
    tile = np.ascontiguousarray(lines.transpose([axis + shift for axis in range(rank) for shift in (0, rank)]))
    return tile.reshape(-1).view(chunks.dtype).reshape([count * side for count, side in zip(grid, chunk, strict=True)])
