"""Results as CSV, with each vector spread over columns."""

from codecs import BOM_UTF8
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fusecli.base.cores import usable_cores
from fusecli.files.tables.apostrophes import escape_formulas
from fusecli.files.tables.arrays import list_array, read_rows, text_array, text_bytes
from fusecli.files.tables.blocks import row_blocks
from fusecli.files.tables.csv_header import csv_header
from fusecli.files.tensors import Tensor

_BLOCK_ELEMENTS = 1 << 16
_MOST_THREADS = 8
_COMMA, _QUOTE, _NEWLINE, _NOTHING = text_array([",", '"', "\n", ""])

Lines = tuple[pa.Buffer, int]  # and how many texts in them got an apostrophe


def write_csv(descriptor: int, columns: Mapping[str, Tensor]) -> int:
    """Returns how many texts got an apostrophe."""
    header = text_array(csv_header({name: tensor.shape for name, tensor in columns.items()}))
    header_line, escaped = _format([pa.FixedSizeListArray.from_arrays(header, len(header))])
    with open(descriptor, "wb", closefd=False) as sink:
        sink.write(BOM_UTF8)  # without it, Excel assumes the system's code page
        sink.write(header_line)
        for lines, count in _format_in_threads(list(columns.values())):
            sink.write(lines)
            escaped += count
    return escaped


def _format_in_threads(columns: list[Tensor]) -> Iterator[Lines]:
    threads = min(usable_cores(), _MOST_THREADS)
    pending: deque[Future[Lines]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for rows in row_blocks(columns, _BLOCK_ELEMENTS):
            pending.append(pool.submit(_format, [read_rows(tensor, rows) for tensor in columns]))
            if len(pending) > threads:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def _format(columns: list[pa.Array]) -> Lines:
    """Arrow's own CSV writer would need an array for each unit of a vector, which is slow for wide ones."""
    joined, escaped = [], 0
    for column in columns:
        is_vector = pa.types.is_fixed_size_list(column.type)
        cells = column.flatten() if is_vector else column
        if cells.type == pa.large_string():
            cells, count = escape_formulas(cells)
            cells = pc.binary_join_element_wise(_QUOTE, pc.replace_substring(cells, '"', '""'), _QUOTE, _NOTHING)
            escaped += count
        cells = cells.cast(pa.large_string())  # floats get the fewest digits that read back exactly
        if is_vector:
            cells = pc.binary_join(list_array(cells, np.full(len(column), column.type.list_size)), _COMMA)
        joined.append(cells)
    lines = pc.binary_join_element_wise(*joined, _COMMA)
    return text_bytes(pc.binary_join_element_wise(lines, _NEWLINE, _NOTHING)), escaped
