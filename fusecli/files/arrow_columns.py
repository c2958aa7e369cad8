"""Which tensor an Arrow column of numbers is, and its checked values, one batch of rows at a time."""

import json
import math
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fusecli.base import dtypes
from fusecli.base.dtypes import DType
from fusecli.base.errors import InputError
from fusecli.base.text import counted
from fusecli.files import pieces
from fusecli.files.arrow_buffers import (
    Batch,
    Group,
    batches_in_place,
    is_list,
    levels_of,
    nested_arrays,
    storage_type,
    value_type,
)
from fusecli.files.arrow_text import is_text, text_column
from fusecli.files.libraries import unsupported
from fusecli.files.pieces import Decoded, Decoder, FileCache, Piece
from fusecli.files.stores import DeferredStore, Store
from fusecli.files.tensors import RAGGED, RaggedTensor, Tensor
from fusecli.files.windows import JoinedStore, joined

_NUMBERS = {
    pa.type_for_alias(dtype.common_name): dtype
    for dtype in dtypes.BY_NAME.values()
    if dtype.kind == "integer" or dtype in (dtypes.F16, dtypes.F32, dtypes.F64)
}
# A ragged batch's size isn't known before it is decoded, so each has this many addresses to itself.
_BATCH_ADDRESSES = 1 << 38


def tensor_of_column(name: str, column: pa.ChunkedArray, path: str) -> Tensor:
    """For a column that is in memory, and is no struct. Errors name `path`."""
    if is_text(column.type):
        return text_column(len(column), lambda: column.chunks, path)

    def groups() -> Iterator[Group]:
        for array in column.chunks:
            batches = partial(batches_in_place, levels_of(array), len(array))
            yield Group(len(array), len(nested_arrays(array)[-1]), batches)

    return number_column(pa.field(name, column.type), len(column), groups, FileCache(path))


def number_column(field: pa.Field, rows: int, groups: Callable[[], Iterator[Group]], cache: FileCache) -> Tensor:
    """For numbers in any depth of lists. Anything else is only listed, and its `groups` aren't asked for."""
    lists, type = [], value_type(field.type)
    while is_list(type):
        lists.append(type)
        type = storage_type(type.value_type)
    has_inner_tensors = any(len(getattr(outer.value_type, "shape", ())) > 1 for outer in lists)
    if has_inner_tensors or pa.types.is_list_view(type) or pa.types.is_large_list_view(type):
        return Tensor(unsupported(str(field.type)), (rows,))
    if type not in _NUMBERS:
        return Tensor(dtypes.OBJECT, (rows,))

    column = _Column(field.name, _NUMBERS[type], lists, [group for group in groups() if group.rows], cache)
    declared = _declared_lengths(field, lists)
    lengths = column.first_lengths(declared)
    outer = 1 if len(lengths) == 3 and lengths[0] == 1 else 0  # a model's output for one sample, saved as it came
    depth = len(lengths) - outer
    if (depth == 2 or (depth == 1 and column.dtype.kind == "integer")) and declared[outer] is None:
        lengths[outer] = RAGGED
        return _RaggedColumn(_Batches(column, lengths), (rows, *lengths[outer:]))

    is_tensor_type = isinstance(field.type, pa.FixedShapeTensorType)
    store = DeferredStore(lambda: _Batches(column, lengths).dense_store())
    tensor = Tensor(column.dtype, (rows, *(field.type.shape if is_tensor_type else lengths)), store)
    if is_tensor_type and field.type.permutation:
        tensor = tensor.transpose([0, *(axis + 1 for axis in field.type.permutation)])
    if len(tensor.shape) == 4 and tensor.shape[1] == 1:
        return tensor.view((rows, *tensor.shape[2:]), (tensor.strides[0], *tensor.strides[2:]))
    return tensor


def _declared_lengths(field: pa.Field, lists: Sequence[pa.DataType]) -> list[int | None]:
    """Hugging Face's Array2D to Array5D are variable lists, with their shape in an extension type."""
    metadata = field.metadata or {}
    if metadata.get(b"ARROW:extension:name", b"").startswith(b"datasets."):
        return json.loads(metadata[b"ARROW:extension:metadata"])[0]
    if getattr(field.type, "extension_name", "").startswith("datasets."):  # once that library has been imported
        return list(field.type.shape)
    return [getattr(type, "list_size", None) for type in lists]


class _Column(NamedTuple):
    name: str
    dtype: DType
    lists: Sequence[pa.DataType]  # from the outermost in
    groups: Sequence[Group]
    cache: FileCache

    def batch_rows(self, group: Group) -> int:
        # Decoding Parquet takes four bytes of levels for each number, however small that is.
        nbytes = max(group.numbers, group.rows) * max(4, self.dtype.itemsize)
        return max(1, pieces.PIECE_BYTES * group.rows // nbytes)

    def bounds(self, batch: Batch) -> list[np.ndarray]:
        """The batch's first row and its end; then the bounds of its lists at each level."""
        found = [np.array([batch.start, batch.stop])]
        for type, level in zip(self.lists, batch.levels, strict=False):
            found.append(level.bounds(type, *_ends(found[-1])))
        return found

    def first_lengths(self, declared: Sequence[int | None]) -> list[int]:
        """Where a level declares no length, that of its first list that isn't empty."""
        lengths, batches = list(declared), self._first_row_then_all()
        while None in lengths and (batch := next(batches, None)):
            for level, bounds in enumerate(self.bounds(batch)[1:]):
                if lengths[level] is None and (counts := np.diff(bounds)).any():
                    lengths[level] = int(counts[counts > 0][0])
        return [length or 0 for length in lengths]

    def _first_row_then_all(self) -> Iterator[Batch]:
        for group in self.groups[:1]:
            yield from islice(group.batches(1), 1)
        for group in self.groups:
            yield from group.batches(self.batch_rows(group))


def _ends(bounds: np.ndarray) -> tuple[int, int]:
    return int(bounds[0]), int(bounds[-1])


class _Batches:
    """A column as pieces. Decoding one checks that its lists have these `lengths`, of which one may be RAGGED."""

    def __init__(self, column: _Column, lengths: Sequence[int]) -> None:
        self.column, self._lengths = column, lengths
        self.row_bounds = [0]
        self.pieces: list[Piece] = []
        self._step_bounds: dict[int, np.ndarray] = {}
        for group in column.groups:
            first_row, batch_rows = self.row_bounds[-1], column.batch_rows(group)
            stops = [*range(first_row + batch_rows, first_row + group.rows, batch_rows), first_row + group.rows]
            decode = partial(self._decode, partial(group.batches, batch_rows), len(self.pieces))
            decoder = Decoder(column.cache, len(stops), decode, group.paused_bytes)
            if self.pieces:
                self.pieces[-1].decoder.following = decoder
            self.pieces += decoder.pieces
            self.row_bounds += stops
        pieces.link(self.pieces)

    def dense_store(self) -> Store:
        row_bytes = math.prod(self._lengths) * self.column.dtype.itemsize
        return joined([row * row_bytes for row in self.row_bounds], self.pieces)

    def step_bounds(self, index: int) -> np.ndarray:
        """Of the rows of a ragged batch. They outlast its values in the cache."""
        if index not in self._step_bounds:
            self.pieces[index].fetch()
        return self._step_bounds[index]

    def _decode(self, batches: Callable[[], Iterable[Batch]], first_index: int) -> Decoded:
        for index, batch in enumerate(batches(), first_index):
            first_row, bounds = self.row_bounds[index], self.column.bounds(batch)
            if first_row + batch.stop - batch.start != self.row_bounds[index + 1]:
                break
            for level, length in enumerate(self._lengths):
                self._refuse_nulls(batch.levels[level].nulls(*_ends(bounds[level])), bounds[1 : level + 1], first_row)
                if length == RAGGED:
                    self._step_bounds[index] = bounds[level + 1] - bounds[level + 1][0]
                else:
                    self.check_lengths(bounds[1 : level + 2], length, first_row)
            yield self._numbers(batch, bounds, first_row)
        raise ValueError(f"{self.column.name} doesn't have the rows that the header promises")

    def _numbers(self, batch: Batch, bounds: Sequence[np.ndarray], first_row: int) -> np.ndarray | Store:
        level, dtype, (start, stop) = batch.levels[-1], self.column.dtype, _ends(bounds[-1])
        nulls = level.nulls(start, stop)
        is_scalar_float = dtype.kind == "float" and not self._lengths
        is_list_of_ids = dtype.storage.startswith("i") and list(self._lengths) == [RAGGED]
        if not is_scalar_float and not is_list_of_ids:
            self._refuse_nulls(nulls, bounds[1:], first_row)
        if dtype == dtypes.BOOL:
            return level.bits(level.data, start, stop)
        stored = level.items(start, stop, dtype.itemsize)
        if batch.in_place and not nulls.size:
            return stored
        data = stored.load()
        if nulls.size:
            data.view(dtype.storage)[nulls] = np.nan if is_scalar_float else -1
        return data

    def _refuse_nulls(self, nulls: np.ndarray, bounds: Sequence[np.ndarray], first_row: int) -> None:
        if nulls.size:
            raise InputError(
                f"{self.column.name} has a null in row {first_row + _row_of(nulls[0], bounds):,}",
                "Fill it in or drop the row, and save the table again.",
            )

    def check_lengths(self, bounds: Sequence[np.ndarray], length: int, first_row: int) -> None:
        """Of the lists at the last of these levels."""
        counts = np.diff(bounds[-1])
        if (odd := np.flatnonzero(counts != length)).size:
            raise InputError(
                f"{self.column.name} has a list of {counted(counts[odd[0]], 'item')} "
                f"in row {first_row + _row_of(int(odd[0]), bounds[:-1]):,}, where others have {length:,}",
                "Give its lists one length, and save the table again.",
                self.column.cache.path,
            )


def _row_of(item: int, bounds_by_level: Sequence[np.ndarray]) -> int:
    for bounds in reversed(bounds_by_level):
        item = int(np.searchsorted(bounds, bounds[0] + item, "right")) - 1
    return int(item)


class _RaggedColumn(RaggedTensor):
    def __init__(self, batches: _Batches, shape: tuple[int, ...]) -> None:
        column, width = batches.column, math.prod(shape[2:])
        addresses = range(0, (len(batches.pieces) + 1) * _BATCH_ADDRESSES, _BATCH_ADDRESSES)
        super().__init__(column.dtype, shape, joined(addresses, batches.pieces))
        self._batches, self._step_bytes = batches, width * column.dtype.itemsize
        self.mean_steps = sum(group.numbers for group in column.groups) / max(1, shape[0] * width)

    def locate(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        order, row_bounds = np.argsort(rows, axis=None), self._batches.row_bounds
        ordered = rows.ravel()[order].astype("i8")
        addresses, steps, start = np.empty_like(ordered), np.empty_like(ordered), 0
        while start < len(ordered):
            index = bisect_right(row_bounds, ordered[start]) - 1
            stop = int(np.searchsorted(ordered, row_bounds[index + 1]))
            bounds, within = self._batches.step_bounds(index), ordered[start:stop] - row_bounds[index]
            addresses[order[start:stop]] = index * _BATCH_ADDRESSES + bounds[within] * self._step_bytes
            steps[order[start:stop]] = bounds[within + 1] - bounds[within]
            start = stop
        return addresses.reshape(rows.shape), steps.reshape(rows.shape)

    def dense(self) -> Tensor:
        batches = self._batches
        steps = int(batches.step_bounds(0)[1]) if batches.pieces else 0

        def check(index: int) -> None:
            batches.check_lengths([batches.step_bounds(index)], steps, batches.row_bounds[index])

        def read(index: int, address: int, into: memoryview) -> None:
            check(index)
            batches.pieces[index].read(address, into)

        if not steps:  # an empty tensor is never read
            for index in range(len(batches.pieces)):
                check(index)
        bounds = [row * steps * self._step_bytes for row in batches.row_bounds]
        return Tensor(self.dtype, (self.shape[0], steps, *self.shape[2:]), JoinedStore(bounds, read))
