"""Where the buffers of an Arrow IPC file or stream are, as its Message.fbs and File.fbs lay that down.

pyarrow would read a record batch whole, which is hundreds of MB at the sizes that Feather and `datasets` choose.
"""

import mmap
import os
import struct
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fusecli.base.errors import FileError
from fusecli.files.arrow_buffers import NO_BUFFER, Batch, Group, Level, batches_in_place, is_list, storage_type
from fusecli.files.libraries import FileStream
from fusecli.files.pieces import FileCache, stream_store
from fusecli.files.source import check_expansion, check_header_size, truncated
from fusecli.files.stores import OpenFile
from fusecli.files.windows import Window

_RECORD_BATCH, _VERSION_5 = 3, 4
_CODECS = ("lz4", "zstd")
_DECOMPRESSOR_BYTES = 2 << 20


class _Table(NamedTuple):
    """A FlatBuffers table. A field is known by its position in the table's definition."""

    data: bytes
    at: int

    def _unpack(self, code: str, at: int) -> int:
        return struct.unpack_from(f"<{code}", self.data, at)[0]

    def _place(self, field: int) -> int:
        vtable, entry = self.at - self._unpack("i", self.at), 4 + 2 * field
        offset = self._unpack("H", vtable + entry) if entry < self._unpack("H", vtable) else 0
        return offset and self.at + offset

    def number(self, field: int, code: str) -> int:
        return self._unpack(code, at) if (at := self._place(field)) else 0

    def table(self, field: int) -> "_Table | None":
        return _Table(self.data, at + self._unpack("I", at)) if (at := self._place(field)) else None

    def vector(self, field: int, width: int) -> np.ndarray:
        """Of structs of `width` 64-bit integers."""
        if not (start := self.table(field)):
            return np.empty((0, width), "i8")
        return np.frombuffer(self.data, "<i8", self._unpack("I", start.at) * width, start.at + 4).reshape(-1, width)


class _RecordBatch(NamedTuple):
    rows: int
    body: Window
    nodes: np.ndarray  # the length and the null count of each array, depth first
    buffers: np.ndarray  # the offset in the body and the length of each
    first_buffers: list[int]  # of each node, and the end of the last
    codec: str | None


def _node_types(type: pa.DataType) -> Iterator[pa.DataType]:
    yield (type := storage_type(type))
    for index in range(type.num_fields):
        yield from _node_types(type.field(index).type)


class IpcFile:
    def __init__(self, file: OpenFile, cache: FileCache) -> None:
        self._file, self._cache, self._whole = file, cache, Window(file, 0, file.status.st_size)
        self._expanded: dict[int, Window] = {}  # by the compressed buffer's address
        self._open = pa.ipc.open_file if self._bytes(0, 6) == b"ARROW1" else pa.ipc.open_stream
        messages = list(self._listed_messages() if self._open is pa.ipc.open_file else self._streamed_messages())
        self.schema = self._open(FileStream(file)).schema
        self._types = list(_node_types(pa.struct(self.schema)))[1:]
        self._batches = [self._batch(*message) for message in messages if message[0].number(1, "B") == _RECORD_BATCH]
        self.rows = sum(batch.rows for batch in self._batches)
        self._first_nodes = np.cumsum([0, *(len(list(_node_types(field.type))) for field in self.schema)]).tolist()

    def _bytes(self, address: int, nbytes: int) -> bytes:
        if address + nbytes > self._file.status.st_size:
            raise truncated(self._file, f"at least {address + nbytes:,} are needed")
        check_header_size(nbytes)
        return os.pread(self._file.descriptor, nbytes, address)

    def _root(self, address: int, nbytes: int) -> _Table:
        data = self._bytes(address, nbytes)
        return _Table(data, int.from_bytes(data[:4], "little"))

    def _message(self, address: int) -> tuple[_Table, Window] | None:
        """A message and its body; None at the mark that ends a stream."""
        if self._bytes(address, 4) == b"\xff" * 4:
            address += 4
        if not (nbytes := int.from_bytes(self._bytes(address, 4), "little")):
            if address + 4 < self._file.status.st_size:
                raise FileError("more data follows the end of its stream", "Save one table a file.")
            return None
        message, body = self._root(address + 4, nbytes), address + 4 + nbytes
        self._bytes(body + message.number(3, "Q"), 0)
        return message, self._whole.part(body, body + message.number(3, "Q"))

    def _streamed_messages(self) -> Iterator[tuple[_Table, Window]]:
        address = 0
        while found := self._message(address):
            if not address:
                _check_byte_order(found[0].table(2))
            yield found
            address = found[1].address + found[1].nbytes

    def _listed_messages(self) -> Iterator[tuple[_Table, Window]]:
        end = self._file.status.st_size - 10
        nbytes, magic = struct.unpack("<I6s", self._bytes(max(8, end), 10))
        if magic != b"ARROW1":
            raise truncated(self._file, "its footer is missing")
        footer = self._root(end - nbytes, nbytes)
        _check_byte_order(footer.table(1))
        for address, _, _ in footer.vector(3, 3).tolist():
            found = self._message(address)
            if not found or found[0].number(1, "B") != _RECORD_BATCH:
                raise ValueError("its footer lists a record batch that isn't there")
            yield found

    def _batch(self, message: _Table, body: Window) -> _RecordBatch:
        if message.number(0, "h") < _VERSION_5 and message.table(4):
            raise FileError("it is compressed as Arrow did before 1.0", "Load it with pyarrow, and save it again.")
        if not (header := message.table(2)):
            raise ValueError("a record batch has no header")
        nodes, buffers, compression = header.vector(1, 2), header.vector(2, 2), header.table(3)
        variadic_counts, first_buffers = iter(header.vector(4, 1).ravel().tolist()), [0]
        for type in self._types:
            first_buffers.append(first_buffers[-1] + _buffer_count(type, variadic_counts))
        if (len(nodes), len(buffers)) != (len(self._types), first_buffers[-1]) or (nodes < 0).any():
            raise ValueError("a record batch doesn't fit the schema")
        codec = _CODECS[compression.number(0, "B")] if compression else None
        return _RecordBatch(header.number(0, "Q"), body, nodes, buffers, first_buffers, codec)

    def groups(self, path: tuple[int, ...]) -> Iterator[Group]:
        """For the numbers that these positions lead to, in the schema and then in structs."""
        nodes = [self._first_nodes[path[0]]]
        for position in path[1:]:
            siblings = list(self._types[nodes[-1]])[:position]
            nodes.append(nodes[-1] + 1 + sum(len(list(_node_types(field.type))) for field in siblings))
        while is_list(self._types[nodes[-1]]):
            nodes.append(nodes[-1] + 1)
        structs, levels = nodes[: len(path) - 1], nodes[len(path) - 1 :]
        for batch in self._batches:
            yield Group(batch.rows, int(batch.nodes[levels[-1], 0]), partial(self._slices, batch, structs, levels))

    def _slices(self, batch: _RecordBatch, structs: list[int], nodes: list[int], batch_rows: int) -> Iterator[Batch]:
        def validity(*nodes: int) -> list[Window]:
            return [self._buffer(batch, batch.first_buffers[node]) for node in nodes if batch.nodes[node, 1]]

        levels: list[Level] = []
        for node in nodes:
            has_data = not pa.types.is_fixed_size_list(self._types[node])
            data = self._buffer(batch, batch.first_buffers[node] + 1) if has_data else NO_BUFFER
            levels.append(Level(data, validity(node) if levels else validity(node, *structs)))
        return batches_in_place(levels, batch.rows, batch_rows)

    def _buffer(self, batch: _RecordBatch, index: int) -> Window:
        offset, nbytes = batch.buffers[index].tolist()
        stored = batch.body.part(offset, offset + nbytes)
        if not batch.codec or not nbytes:
            return stored
        if stored.address not in self._expanded:
            self._expanded[stored.address] = self._expand(stored, batch.codec)
        return self._expanded[stored.address]

    def _expand(self, stored: Window, codec: str) -> Window:
        expanded_bytes, packed = int(stored.part(0, 8).load().view("<i8")[0]), stored.part(8, stored.nbytes)
        if expanded_bytes == -1:  # compressing it didn't pay
            return packed
        check_expansion(expanded_bytes, self._file)

        def open_stream() -> pa.NativeFile:
            stream = pa.PythonFile(FileStream(self._file), "r").get_stream(packed.address, packed.nbytes)
            return pa.CompressedInputStream(stream, codec)

        return Window(stream_store(self._cache, expanded_bytes, open_stream, _DECOMPRESSOR_BYTES)[0], 0, expanded_bytes)

    def arrays(self, column: int) -> Iterator[pa.Array]:
        """One column as pyarrow reads it, which knows strings and dictionaries."""
        first, stop = self._first_nodes[column : column + 2]
        wanted = {
            (batch.body.address, batch.body.nbytes): batch.buffers[
                batch.first_buffers[first] : batch.first_buffers[stop]
            ]
            for batch in self._batches
        }
        options = pa.ipc.IpcReadOptions(included_fields=[column], use_threads=False)
        reader = self._open(_SparseStream(self._file, wanted), options=options)
        is_file = self._open is pa.ipc.open_file
        for batch in map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader:
            yield batch.column(0)


def _check_byte_order(schema: _Table | None) -> None:
    if schema and schema.number(0, "h"):
        raise FileError("it was written on a big-endian machine", "Load it with pyarrow, and save it again.")


def _buffer_count(type: pa.DataType, variadic_counts: Iterator[int]) -> int:
    if pa.types.is_string_view(type) or pa.types.is_binary_view(type):
        return 2 + next(variadic_counts)
    lacks_validity = pa.types.is_null(type) or pa.types.is_union(type) or pa.types.is_run_end_encoded(type)
    return type.num_buffers - lacks_validity


class _SparseStream(FileStream):
    """Of a record batch's body, it reads only the wanted buffers. Pages that nothing touches take no memory."""

    def __init__(self, file: OpenFile, wanted: dict[tuple[int, int], np.ndarray]) -> None:
        super().__init__(file)
        self._wanted = wanted

    def read_buffer(self, nbytes: int) -> pa.Buffer:
        if not nbytes or (buffers := self._wanted.get((self.tell(), nbytes))) is None:
            return pa.py_buffer(self.read(nbytes))
        body = memoryview(mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE))
        for offset, length in buffers.tolist():
            self._file.read(self.tell() + offset, body[offset : offset + length])
        self.seek(nbytes, os.SEEK_CUR)
        return pa.py_buffer(body)
