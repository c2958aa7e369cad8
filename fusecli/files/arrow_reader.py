"""Parquet and Arrow files: each column is a tensor."""

import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

import pyarrow as pa

# The public module pyarrow.parquet also loads the cloud file systems, which takes 40 ms and 18 MB.
from pyarrow._parquet import ParquetReader

from fusecli.files.arrow_buffers import Batch, Group, levels_of
from fusecli.files.arrow_columns import number_column, tensor_of_column
from fusecli.files.arrow_ipc import IpcFile
from fusecli.files.arrow_text import BATCH_ROWS, is_text, text_column
from fusecli.files.libraries import FileStream, check_nesting, decoding
from fusecli.files.pieces import FileCache
from fusecli.files.source import Source, check_expansion, check_header_size, truncated
from fusecli.files.stores import DeferredStore, OpenFile, Store
from fusecli.files.tensors import Tensor

_READ_AHEAD_BYTES = 64 << 10
# A Parquet reader holds a dictionary, a page before and after decompression, and the levels of a batch.
_READER_BYTES = 6 << 20


class _Leaf(NamedTuple):
    """A column, or a field of a struct."""

    field: pa.Field
    names: tuple[str, ...]
    positions: tuple[int, ...]

    @property
    def name(self) -> str:
        return ".".join(self.names)

    def within(self, column: pa.Array) -> pa.Array:
        for name in self.names[1:]:
            column = column.flatten()[column.type.get_field_index(name)]  # which gives the fields the struct's nulls
        return column


def _leaves(
    fields: Iterable[pa.Field], names: tuple[str, ...] = (), positions: tuple[int, ...] = ()
) -> Iterator[_Leaf]:
    check_nesting(len(names))
    for position, field in enumerate(fields):
        leaf = _Leaf(field, (*names, field.name), (*positions, position))
        if pa.types.is_struct(field.type):
            yield from _leaves(field.type, leaf.names, leaf.positions)
        else:
            yield leaf


class _Table:
    schema: pa.Schema
    rows: int

    def __init__(self, file: OpenFile, cache: FileCache) -> None:
        self._file, self._cache = file, cache

    def arrays(self, leaf: _Leaf) -> Iterator[pa.Array]:
        raise NotImplementedError

    def groups(self, leaf: _Leaf) -> Iterator[Group]:
        raise NotImplementedError

    def tensor(self, leaf: _Leaf) -> Tensor:
        if is_text(leaf.field.type):
            check_size = partial(check_expansion, file=self._file)
            return text_column(self.rows, partial(self.arrays, leaf), self._file.path, check_size)
        return number_column(leaf.field.with_name(leaf.name), self.rows, partial(self.groups, leaf), self._cache)


def _read_table(source: Source, file: OpenFile, open_table: Callable[[OpenFile, FileCache], _Table]) -> None:
    cache, expanded_bytes = FileCache(file.path), 0
    source.callback(cache.close)
    with decoding(file.path):
        table = open_table(file, cache)
        check_expansion(table.rows, file)
        for leaf in _leaves(table.schema):
            source.add(leaf.name, tensor := table.tensor(leaf))
            expanded_bytes += tensor.nbytes
            check_expansion(expanded_bytes, file)
        if record := (table.schema.metadata or {}).get(b"fusecli"):
            source.metadata["fusecli"] = record.decode()


def read_parquet(source: Source, file: OpenFile) -> None:
    _read_table(source, file, _ParquetTable)


def read_arrow(source: Source, file: OpenFile) -> None:
    _read_table(source, file, _ArrowTable)


class _ParquetTable(_Table):
    def __init__(self, file: OpenFile, cache: FileCache) -> None:
        super().__init__(file, cache)
        tail = os.pread(file.descriptor, 8, max(4, file.status.st_size - 8))
        if tail[4:] != b"PAR1":
            raise truncated(file, "its footer is missing")
        check_header_size(int.from_bytes(tail[:4], "little"))
        self._metadata = None
        reader = self._reader()
        self._idle_readers = [reader]
        self._metadata, self.schema = reader.metadata, reader.schema_arrow
        self._row_groups = [reader.metadata.row_group(index) for index in range(reader.num_row_groups)]
        self.rows = sum(row_group.num_rows for row_group in self._row_groups)
        self._columns = {
            tuple(path[:depth]): index
            for index, path in enumerate(reader.column_paths)
            for depth in range(1, len(path) + 1)
        }

    def _reader(self) -> ParquetReader:
        reader = ParquetReader()
        reader.open(
            FileStream(self._file),
            metadata=self._metadata,
            buffer_size=_READ_AHEAD_BYTES,
            pre_buffer=False,
            page_checksum_verification=True,
        )
        return reader

    def _read(self, leaf: _Leaf, row_group: int, batch_rows: int) -> Iterator[pa.Array]:
        # A reader has one batch size at a time, and making one takes time for each column of the table.
        try:
            reader = self._idle_readers.pop()
        except IndexError:
            reader = self._reader()
        try:
            for batch in reader.iter_batches(batch_rows, [row_group], [self._columns[leaf.names]], use_threads=False):
                yield leaf.within(batch.column(0))
        finally:
            self._idle_readers.append(reader)

    def arrays(self, leaf: _Leaf) -> Iterator[pa.Array]:
        for index in range(len(self._row_groups)):
            yield from self._read(leaf, index, BATCH_ROWS)

    def groups(self, leaf: _Leaf) -> Iterator[Group]:
        def batches(index: int, batch_rows: int) -> Iterator[Batch]:
            return (
                Batch(levels_of(array), 0, len(array), in_place=False) for array in self._read(leaf, index, batch_rows)
            )

        for index, row_group in enumerate(self._row_groups):
            numbers = row_group.column(self._columns[leaf.names]).num_values
            yield Group(row_group.num_rows, numbers, partial(batches, index), min(_READER_BYTES, 24 * numbers))


class _ArrowTable(_Table):
    def __init__(self, file: OpenFile, cache: FileCache) -> None:
        super().__init__(file, cache)
        self._ipc = IpcFile(file, cache)
        self.schema, self.rows = self._ipc.schema, self._ipc.rows

    def arrays(self, leaf: _Leaf) -> Iterator[pa.Array]:
        for column in self._ipc.arrays(leaf.positions[0]):
            column.validate(full=True)
            yield leaf.within(column)

    def groups(self, leaf: _Leaf) -> Iterator[Group]:
        return self._ipc.groups(leaf.positions)

    def tensor(self, leaf: _Leaf) -> Tensor:
        tensor = super().tensor(leaf)
        if pa.types.is_dictionary(leaf.field.type) and tensor.dtype.storage:
            return Tensor(tensor.dtype, tensor.shape, DeferredStore(partial(self._look_up, leaf)))
        return tensor

    def _look_up(self, leaf: _Leaf) -> Store:
        with decoding(self._file.path):
            return tensor_of_column(leaf.name, pa.chunked_array(self.arrays(leaf)), self._file.path).store
