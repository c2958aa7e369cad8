"""CSV and TSV files as spreadsheets, R and pandas save them."""

import os
import re
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Iterator
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fusecli.base.errors import FileError, os_errors_as
from fusecli.base.text import counted
from fusecli.files.source import Source, check_tensor_count
from fusecli.files.stores import OpenFile
from fusecli.files.tables.apostrophes import unescape_formulas
from fusecli.files.tables.arrays import text_array
from fusecli.files.tables.column import Column, Table, excerpt
from fusecli.files.tables.csv_layout import Record, find_header, find_separator, records

UNNAMED_INDEX = "unnamed"

_SAVE_AS = 'Open it in a spreadsheet and save it as "CSV UTF-8".'
_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def read_csv(source: Source, file: OpenFile) -> None:
    """Add a `Column` for each column of the file."""
    with os_errors_as(file.path):
        data = _read_text(file)
        if declared := re.match(rb'"?sep=([\t,;|:])"?\1* *(?=[\r\n])', data):
            data, separator = data[declared.end() :], declared[1].decode()
        else:
            separator = find_separator(data)
        data = _tidy_quotes(data, separator)
        header = find_header(data, separator)
        names = _column_names(header)

        def line_of(row: int) -> int:
            return next(islice(_rows(data, separator, header), row, None)).line

        cells = _parse_regular(data, separator, header, names) or _parse_by_record(data, separator, header, names)
        table = Table(file.path, len(data), "." if separator == "," else ".,", line_of, [])
        for place, (name, column_cells) in enumerate(zip(names, cells, strict=False)):
            if name or (place == 0 and not _all_blank(column_cells)):
                table.columns.append(column := Column(name or UNNAMED_INDEX, column_cells, table))
                source.add(column.name, column)


def _read_text(file: OpenFile) -> bytes:
    with open(file.descriptor, "rb", buffering=0, closefd=False) as stream:
        stream.seek(len(BOM_UTF8) if os.pread(file.descriptor, len(BOM_UTF8), 0) == BOM_UTF8 else 0)
        data = stream.readall()
    if data.startswith(_WORKBOOK_SIGNATURES):
        raise FileError("this is a workbook (such as .xlsx) or a zip archive, not CSV", _SAVE_AS)
    try:
        if not data.isascii():
            data.decode()
        address = data.find(0)
    except UnicodeDecodeError as error:
        address = error.start
    if address >= 0:
        raise FileError(f"line {_line_at(data, address)} isn't UTF-8 text (byte {data[address]:#04x})", _SAVE_AS)
    return data


def _line_at(data: bytes, address: int) -> int:
    return len(data[: address + 1].splitlines())


def _tidy_quotes(data: bytes, separator: str) -> bytes:
    """Arrow misses a quote that follows a space, and lets one that is never closed swallow the rows below."""
    ends, quoted = rf"{separator}\r\n", '"[^"]*(?:""[^"]*)*"'
    cell = f'(?:{quoted}| *(?:[^ "{ends}][^{ends}]*)?)'
    offsets = pa.py_buffer(np.array([0, len(data)]))
    whole = pa.Array.from_buffers(pa.large_binary(), 1, [None, offsets, pa.py_buffer(data)])
    if b'"' not in data or pc.match_substring_regex(whole, f"^{cell}(?:[{ends}]{cell})*$").true_count:
        return data

    def without_spaces(match: re.Match[bytes]) -> bytes:
        if match[1]:
            return match[1]
        raise FileError(
            f"line {_line_at(data, match.start())} has a quote that doesn't close at the end of its value: "
            + excerpt(match[0].decode()),
            'Remove it, or put the whole value in quotes and double those inside: "a ""b"" c".',
        )

    return re.sub(rf'(?<![^{ends}]) *(?:({quoted}) *(?![^{ends}])|"[^\r\n]*)'.encode(), without_spaces, data)


def _column_names(header: Record) -> list[str]:
    """Up to the last one that isn't empty."""
    names: list[str] = unescape_formulas(text_array(header.cells)).to_pylist()
    while not names[-1]:
        names.pop()
    check_tensor_count(len(names))
    for name, count in Counter(filter(None, names)).items():
        if count > 1:
            raise FileError(
                f"line {header.line} names {count} columns {excerpt(name)}",
                "Give each column a name of its own, on one line above the rows.",
            )
    return names


def _parse_regular(data: bytes, separator: str, header: Record, names: list[str]) -> list[pa.ChunkedArray] | None:
    """The fast way, if the rows are equally long and have their values under names."""
    first_row = next(_rows(data, separator, header), header)
    keys = [str(place) for place in range(max(len(names), len(first_row.cells)))]
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(use_threads=False, skip_rows=header.last_line, column_names=keys),
            pyarrow.csv.ParseOptions(
                delimiter=separator,
                newlines_in_values=True,
                invalid_row_handler=lambda row: "error" if row.text.replace(separator, "").strip() else "skip",
            ),
            pyarrow.csv.ConvertOptions(check_utf8=False, column_types=dict.fromkeys(keys, pa.string())),
        )
    except pa.ArrowInvalid:
        return None
    if not all(_all_blank(table[place]) for place in _unnamed_places(names, len(keys))):
        return None
    is_filled = _is_filled(table[0])
    for cells in table.columns[1:]:
        if pc.all(is_filled).as_py():
            return table.columns
        is_filled = pc.or_(is_filled, _is_filled(cells))
    return table.filter(is_filled).columns


def _parse_by_record(data: bytes, separator: str, header: Record, names: list[str]) -> list[pa.ChunkedArray]:
    """The way that knows lines, and lets rows differ in their empty trailing cells."""
    width, values = len(names), []
    gaps = _unnamed_places(names, width)
    for line, _, cells in _rows(data, separator, header):
        if len(cells) < width:
            raise FileError(
                f"line {line} has {counted(len(cells), 'value')}, and the header on line {header.line} has {width}: "
                + excerpt(separator.join(cells)),
                f"Add the missing values (each needs its {separator!r}, even if empty), or delete the line.",
            )
        for place in (*gaps, *range(width, len(cells))):
            if cells[place]:
                raise FileError(
                    f"line {line} has {excerpt(cells[place])} in column {place + 1}, "
                    f"which has no name in the header on line {header.line}",
                    f"Name every column, put quotes around values that hold {separator!r}, "
                    "and delete any notes above or beside the table.",
                )
        values += cells[:width]
    return [pa.chunked_array([text_array(values[place::width])]) for place in range(width)]


def _rows(data: bytes, separator: str, header: Record) -> Iterator[Record]:
    return (record for record in records(data, separator) if record.line > header.line)


def _unnamed_places(names: list[str], width: int) -> list[int]:
    """The first column needs no name: pandas and R put their index there."""
    return [place for place in range(1, width) if place >= len(names) or not names[place]]


def _is_filled(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.binary_length(pc.utf8_trim_whitespace(cells)).cast(pa.bool_())


def _all_blank(cells: pa.ChunkedArray) -> bool:
    return not pc.any(_is_filled(cells)).as_py()
