"""Nested Arrow lists as their buffers, which may be in memory or in a file."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fusecli.files.stores import MemoryStore
from fusecli.files.windows import Window

NO_BUFFER = Window(MemoryStore(b""), 0, 0)


class Level(NamedTuple):
    """The lists at one depth of a column, or its numbers."""

    data: Window  # offsets or numbers; lists of a fixed size have neither
    validity: Sequence[Window]  # bitmaps, in which 0 is a null
    skipped: int = 0  # items at the start of each buffer

    def items(self, start: int, stop: int, itemsize: int) -> Window:
        return self.data.part((self.skipped + start) * itemsize, (self.skipped + stop) * itemsize)

    def bits(self, bitmap: Window, start: int, stop: int) -> np.ndarray:
        first_byte, first_bit = divmod(self.skipped + start, 8)
        packed = bitmap.part(first_byte, -(-(self.skipped + stop) // 8)).load()
        return np.unpackbits(packed, bitorder="little")[first_bit : first_bit + stop - start]

    def nulls(self, start: int, stop: int) -> np.ndarray:
        found = [np.flatnonzero(self.bits(bitmap, start, stop) == 0) for bitmap in self.validity]
        return np.sort(np.concatenate(found)) if found else np.empty(0, int)

    def bounds(self, type: pa.DataType, start: int, stop: int) -> np.ndarray:
        """Where these lists begin among the items of the next level, and where the last one ends."""
        if pa.types.is_fixed_size_list(type):
            return (self.skipped + np.arange(start, stop + 1)) * type.list_size
        if start == stop:  # an empty array may have no offsets at all
            return np.zeros(1, "i8")
        itemsize = 8 if pa.types.is_large_list(type) else 4
        offsets = self.items(start, stop + 1, itemsize).load().view(f"i{itemsize}")
        if (offsets[1:] < offsets[:-1]).any():
            raise ValueError("the offsets of a list run backwards")
        return offsets.astype("i8")


class Batch(NamedTuple):
    levels: Sequence[Level]  # from the outermost in
    start: int
    stop: int
    in_place: bool  # its buffers stay where they are, so they needn't be copied


class Group(NamedTuple):
    """Rows of one column that can be decoded without the others."""

    rows: int
    numbers: int  # or about as many
    batches: Callable[[int], Iterable[Batch]]  # of so many rows each, but for the last
    paused_bytes: int = 0


def storage_type(type: pa.DataType) -> pa.DataType:
    return type.storage_type if isinstance(type, pa.BaseExtensionType) else type


def storage_array(array: pa.Array) -> pa.Array:
    return array.storage if isinstance(array, pa.ExtensionArray) else array


def value_type(type: pa.DataType) -> pa.DataType:
    return storage_type(type.value_type if pa.types.is_dictionary(type) else type)


def is_list(type: pa.DataType) -> bool:
    return pa.types.is_list(type) or pa.types.is_large_list(type) or pa.types.is_fixed_size_list(type)


def nested_arrays(array: pa.Array) -> list[pa.Array]:
    array = storage_array(array.dictionary_decode() if isinstance(array, pa.DictionaryArray) else array)
    return [array, *nested_arrays(array.values)] if is_list(array.type) else [array]


def levels_of(array: pa.Array) -> list[Level]:
    # An array's own buffers come first. Taking them avoids `to_numpy`, which imports pandas.
    levels = []
    for nested in nested_arrays(array):
        validity, data = (Window(MemoryStore(b), 0, len(b)) if b else NO_BUFFER for b in nested.buffers()[:2])
        levels.append(Level(data, [validity] if nested.null_count else [], nested.offset))
    return levels


def batches_in_place(levels: Sequence[Level], rows: int, batch_rows: int) -> Iterator[Batch]:
    for start in range(0, rows, batch_rows):
        yield Batch(levels, start, min(rows, start + batch_rows), in_place=True)
