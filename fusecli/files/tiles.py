"""An array that is decoded in boxes, and read as row-major bytes."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product

import numpy as np

from fusecli.base.slicing import Box, cut, extent
from fusecli.files import pieces
from fusecli.files.pieces import FileCache, single_piece
from fusecli.files.scratch import ScratchFile
from fusecli.files.stores import MemoryStore, Store
from fusecli.files.tensors import row_major_strides

_SLIVER_BYTES = 2 << 10
_SLIVER_COST = 16 << 10  # bytes that could be copied in the time that one takes
_RUN_COST = 256 << 10  # the same, for a run that is read on its own
_COVER_BYTES = 16 << 20


def tile_shape(shape: Sequence[int], chunk: Sequence[int], itemsize: int, most_chunks: int) -> tuple[int, ...]:
    """A box of whole chunks that is about as large as a piece, and longest on the last axes."""
    room, sides = min(most_chunks, pieces.PIECE_BYTES // (math.prod(chunk) * itemsize)), []
    for length, side in zip(reversed(shape), reversed(chunk), strict=True):
        chunks_along = -(-length // side)
        sides.append(side * max(1, min(room, chunks_along)))
        room //= chunks_along
    return tuple(sides[::-1])


class TiledStore(Store):
    """`decode` gives the values of one box of the grid of `tile`s. Threads may call it at once."""

    def __init__(
        self,
        cache: FileCache,
        shape: Sequence[int],
        itemsize: int,
        tile: Sequence[int],
        decode: Callable[[Box], np.ndarray],
    ) -> None:
        spans = [
            [slice(at, min(at + side, n)) for at in range(0, n, side)] for n, side in zip(shape, tile, strict=True)
        ]
        grid = [len(along) for along in spans]
        self._grid_strides = row_major_strides(grid, 1)
        self._pieces = [single_piece(cache, partial(decode, box)) for box in product(*spans)]
        pieces.link(self._pieces, [stride for stride, count in zip(self._grid_strides, grid, strict=True) if count > 1])
        # From here on, the last axis counts bytes.
        self._shape, self._tile = (*shape[:-1], shape[-1] * itemsize), (*tile[:-1], tile[-1] * itemsize)
        self._strides = row_major_strides(self._shape, 1)
        # Shuffled rows take a sliver from each of many tiles. Once that has cost as much as a row-major copy of the
        # whole would, the copy is made.
        is_worth_a_copy = grid[-1] > 1 and math.prod(self._shape) > pieces.CACHE_BYTES // 4
        self._slivers, self._most_slivers = 0, math.prod(self._shape) / _SLIVER_COST if is_worth_a_copy else math.inf
        self._row_major: Store | None = None
        self._lock = threading.Lock()

    def read(self, address: int, into: memoryview) -> None:
        if self._slivers <= self._most_slivers:
            self._read_tiles(address, into)
            return
        with self._lock:
            self._row_major = self._row_major or self._copy_to_scratch()
        self._row_major.read(address, into)

    def read_runs(self, addresses: list[int], sizes: list[int], into: memoryview) -> None:
        """Where a tile holds several rows, cutting their runs out of one box visits it once, and not for each."""
        box = self._box_around(addresses, sizes) if len(sizes) > 1 and self._tile[0] > 1 else None
        if not box or self._slivers > self._most_slivers:
            super().read_runs(addresses, sizes, into)
            return
        cover, (rows, steps, *_) = np.empty([extent(span) for span in box], "u1"), box
        self._read_box(box, cover)
        row, in_row = np.divmod(addresses, self._strides[0])
        in_cover = (row - rows.start) * cover.strides[0] + in_row - steps.start * self._strides[1]
        MemoryStore(cover).read_runs(in_cover.tolist(), sizes, into)

    def _box_around(self, addresses: list[int], sizes: list[int]) -> Box | None:
        """None if it would be large, or mostly unwanted."""
        if len(self._shape) < 2:
            return None
        (row_bytes, step_bytes, *_), side, starts = self._strides, self._tile[1], np.array(addresses)
        rows = slice(min(addresses) // row_bytes, -(-int((starts + sizes).max()) // row_bytes))
        first, stop = int((starts % row_bytes).min()), int((starts % row_bytes + sizes).max())
        if stop > row_bytes:  # a run goes on in the next row
            first = 0
        # It ends where tiles do, so that they count as used up and are dropped.
        steps = slice(first // (step_bytes * side) * side, min(-(-stop // (step_bytes * side)) * side, self._shape[1]))
        box = (rows, steps, *(slice(0, length) for length in self._shape[2:]))
        return box if math.prod(map(extent, box)) <= min(_COVER_BYTES, sum(sizes) + len(sizes) * _RUN_COST) else None

    def _copy_to_scratch(self) -> Store:
        scratch = ScratchFile()
        for span in cut(math.prod(self._shape), 4 * pieces.PIECE_BYTES):
            self._read_tiles(span.start, data := np.empty(extent(span), "u1").data)
            scratch.write(span.start, data)
        return scratch

    def _read_tiles(self, address: int, into: memoryview) -> None:
        data = np.frombuffer(into, "u1")
        for box in self._boxes(address, address + len(into)):
            lengths = [extent(span) for span in box]
            target, data = data[: math.prod(lengths)].reshape(lengths), data[math.prod(lengths) :]
            self._read_box(box, target)

    def _read_box(self, box: Box, target: np.ndarray) -> None:
        waiting = []
        for overlap in product(*map(_overlaps, box, self._shape, self._tile)):
            place, sides, in_tile, in_box = zip(*overlap, strict=True)
            piece = self._pieces[_dot(place, self._grid_strides)]
            copy = partial(_copy, piece, sides, in_tile, target[in_box])
            self._slivers += target[in_box].size < _SLIVER_BYTES
            # Threads that want the same tiles each decode those that no other has begun.
            if piece.decoder.is_busy:
                waiting.append(copy)
            else:
                copy()
        for copy in waiting:
            copy()

    def _boxes(self, start: int, stop: int) -> Iterator[Box]:
        """The boxes that a range of addresses is made of, in order."""
        while start < stop:
            axis = next(axis for axis, step in enumerate(self._strides) if start % step == 0 and start + step <= stop)
            corner = [start // stride % length for stride, length in zip(self._strides, self._shape, strict=True)]
            count = min((stop - start) // self._strides[axis], self._shape[axis] - corner[axis])
            lengths = [*[1] * axis, count, *self._shape[axis + 1 :]]
            yield tuple(slice(at, at + length) for at, length in zip(corner, lengths, strict=True))
            start += count * self._strides[axis]


def _overlaps(span: slice, length: int, side: int) -> Iterator[tuple[int, int, int, slice]]:
    """For each tile that a span of one axis meets: its index, its length, and where they meet in it and in the span."""
    for index in range(span.start // side, -(-span.stop // side)):
        corner = index * side
        start, stop = max(span.start, corner), min(span.stop, corner + side)
        yield index, min(side, length - corner), start - corner, slice(start - span.start, stop - span.start)


def _copy(piece: pieces.Piece, sides: Sequence[int], corner: Sequence[int], target: np.ndarray) -> None:
    strides = row_major_strides(sides, 1)
    start = _dot(corner, strides)
    cover = piece.part(start, start + _dot([length - 1 for length in target.shape], strides) + 1)
    target[...] = np.ndarray(target.shape, "u1", cover, strides=strides)


def _dot(indexes: Sequence[int], strides: Sequence[int]) -> int:
    return sum(index * stride for index, stride in zip(indexes, strides, strict=True))
