"""Tensors whose shapes are known and whose elements are fetched on demand."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, lru_cache, partial
from itertools import product

import numpy as np

from fusecli.base import dtypes
from fusecli.base.dtypes import DType
from fusecli.base.minifloats import decode
from fusecli.base.slicing import Box, boxes, cut
from fusecli.files.scratch import ScratchFile
from fusecli.files.stores import CALL_BYTES, DeferredStore, MemoryStore, Store

Allocate = Callable[[int, str], np.ndarray]  # called as np.empty(count, dtype) is
RAGGED = -1  # the length of an axis that differs from row to row

_NOWHERE = Store()
_COPIED_ELEMENTS = 1 << 20


@lru_cache(maxsize=1024)
def _row_major_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    strides = []
    for length in reversed(shape):
        strides.append(itemsize)
        itemsize *= length
    return tuple(strides[::-1])


def row_major_strides(shape: Sequence[int], itemsize: int) -> tuple[int, ...]:
    return _row_major_strides(tuple(shape), itemsize)


class Tensor:
    """Like a NumPy array over a store: `address` and `strides` count bytes, and no stride is negative.

    Without a store, a tensor can be listed but not read.
    """

    def __init__(
        self,
        dtype: DType,
        shape: Sequence[int],
        store: Store = _NOWHERE,
        address: int = 0,
        strides: Sequence[int] | None = None,
        big_endian: bool = False,
    ) -> None:
        self.dtype, self.shape, self.store, self.address = dtype, tuple(shape), store, address
        self.strides = _row_major_strides(self.shape, dtype.bits // 8) if strides is None else tuple(strides)
        self.big_endian = big_endian

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.bits // 8

    @property
    def is_row_major(self) -> bool:
        wanted = row_major_strides(self.shape, self.dtype.itemsize)
        return all(n == 1 or have == want for n, have, want in zip(self.shape, self.strides, wanted, strict=True))

    def view(self, shape: Sequence[int], strides: Sequence[int], skipped_bytes: int = 0) -> "Tensor":
        return Tensor(self.dtype, shape, self.store, self.address + skipped_bytes, strides, self.big_endian)

    def reshape(self, shape: Sequence[int]) -> "Tensor":
        return self.row_major().view(shape, row_major_strides(shape, self.dtype.itemsize))

    def typed(self) -> "Tensor":
        """A column of a CSV table is text until this makes it numbers, if it holds only numbers."""
        return self

    def transpose(self, order: Sequence[int]) -> "Tensor":
        return self.view([self.shape[axis] for axis in order], [self.strides[axis] for axis in order])

    def read(self, box: Box, allocate: Allocate = np.empty) -> np.ndarray:
        """The stored bits of a box. They are read in the store's order, so the array may be a transposed view."""
        lengths = [piece.stop - piece.start for piece in box]
        address = self.address + sum([piece.start * stride for piece, stride in zip(box, self.strides, strict=True)])
        order = sorted(range(len(box)), key=self.strides.__getitem__, reverse=True)
        into = allocate(math.prod(lengths), self.dtype.storage)
        outer, run_bytes = [axis for axis in order if lengths[axis] > 1], into.itemsize
        while outer and self.strides[outer[-1]] == run_bytes:
            run_bytes *= lengths[outer.pop()]
        addresses: int | np.ndarray = address
        for axis in outer:
            addresses = np.add.outer(addresses, np.arange(lengths[axis]) * self.strides[axis])
        self.gather(addresses, into)
        if order == sorted(order):
            return into.reshape(lengths)
        return into.reshape([lengths[axis] for axis in order]).transpose(np.argsort(order).tolist())

    def gather(self, addresses: int | np.ndarray, into: np.ndarray, sizes: np.ndarray | None = None) -> None:
        """Fill the flat array `into` with a run from each address. Without `sizes` in bytes, the runs are equal."""
        if not into.size:
            return
        if isinstance(addresses, int):
            self.store.read(addresses, into.view("u1").data)
        elif sizes is None:
            self.store.gather(addresses.ravel(), into.view("u1").reshape(addresses.size, -1))
        else:
            self.store.read_runs(addresses.tolist(), sizes.tolist(), into.view("u1").data)
        if self.big_endian:
            into.byteswap(inplace=True)

    def pieces(self, most_elements: int) -> Iterator[Callable[[], np.ndarray]]:
        """Reads that cover the tensor's stored bits, in the order of its store."""
        in_order = self.transpose(sorted(range(len(self.shape)), key=self.strides.__getitem__, reverse=True))
        return (partial(in_order.read, box) for box in boxes(in_order.shape, most_elements))

    def values(self) -> np.ndarray:
        """The whole tensor as numbers."""
        stored = self.read(tuple(slice(0, length) for length in self.shape))
        return decode(stored.ravel(), self.dtype).reshape(self.shape)

    def row_major(self) -> "Tensor":
        """This tensor, or a copy of it that is made when it is first read: in TMPDIR, unless it is small."""
        if self.is_row_major:
            return self
        self.store.mark_used()
        return Tensor(self.dtype, self.shape, DeferredStore(self._copy))

    def _copy(self) -> Store:
        if math.prod(self.shape) <= _COPIED_ELEMENTS:
            return MemoryStore(self.read(tuple(slice(0, length) for length in self.shape)))
        # Boxes are long on the fastest axes of both the original and the copy, so both sides make few calls.
        axes, sides = range(len(self.shape)), [1] * len(self.shape)
        by_stride = sorted(axes, key=self.strides.__getitem__)
        for order, wanted in ((by_stride, CALL_BYTES // 12), (axes[::-1], _COPIED_ELEMENTS)):
            for axis in order:
                room = max(1, wanted // math.prod(sides)) * sides[axis]
                sides[axis] = min(self.shape[axis], room)
        scratch = ScratchFile()
        for box in product(*map(cut, self.shape, sides)):
            scratch.write_box(0, self.shape, box, self.read(box))
        return scratch


def tensor_of(values: np.ndarray) -> Tensor:
    """For an array of numbers."""
    dtype = dtypes.from_common_name(values.dtype.name)
    return Tensor(dtype, values.shape, MemoryStore(values), big_endian=not values.dtype.isnative)


class TextTensor(Tensor):
    """A string, of shape (), or one for each row."""

    def __init__(self, shape: Sequence[int], load: Callable[[], np.ndarray]) -> None:
        super().__init__(dtypes.TEXT, shape)
        self._load = load

    @cached_property
    def _encoded(self) -> np.ndarray:
        return self._load().reshape(self.shape)

    def values(self) -> np.ndarray:
        """UTF-8, as NumPy's bytes type (S), which pads with zeros."""
        self.store.mark_used()
        return self._encoded

    def reshape(self, shape: Sequence[int]) -> "TextTensor":
        return TextTensor(shape, self.values)


def text_tensor(texts: Sequence[str]) -> TextTensor:
    return TextTensor((len(texts),), lambda: np.array([text.encode(errors="surrogateescape") for text in texts], "S"))


class RaggedTensor(Tensor):
    """Rows of different lengths: (rows, RAGGED) or (rows, RAGGED, width). A row's steps follow each other."""

    mean_steps: float  # of a row; it may be an estimate

    @property
    def nbytes(self) -> int:
        return round(self.shape[0] * self.mean_steps) * math.prod(self.shape[2:]) * self.dtype.itemsize

    def locate(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's address in the store, and its number of steps."""
        raise NotImplementedError

    def pieces(self, most_elements: int) -> Iterator[Callable[[], np.ndarray]]:
        step_elements = math.prod(self.shape[2:])
        for rows in cut(self.shape[0], int(most_elements / max(1, self.mean_steps * step_elements))):
            yield partial(self._read_rows, np.arange(rows.start, rows.stop), step_elements)

    def _read_rows(self, rows: np.ndarray, step_elements: int) -> np.ndarray:
        addresses, counts = self.locate(rows)
        into = np.empty(int(counts.sum()) * step_elements, self.dtype.storage)
        self.gather(addresses[counts > 0], into, counts[counts > 0] * step_elements * into.itemsize)
        return into

    def dense(self) -> Tensor:
        """The same values without a ragged axis. It is an error, now or on reading, if the rows differ in length."""
        raise NotImplementedError


class PackedTensor(RaggedTensor):
    """A row-major tensor of all rows' steps, cut at `offsets`."""

    def __init__(self, steps: Tensor, offsets: np.ndarray) -> None:
        super().__init__(steps.dtype, (len(offsets) - 1, RAGGED, *steps.shape[1:]), steps.store)
        self._addresses, self._counts = steps.address + offsets[:-1] * steps.strides[0], np.diff(offsets)
        self.mean_steps = steps.shape[0] / max(1, self.shape[0])

    def locate(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._addresses[rows], self._counts[rows]
