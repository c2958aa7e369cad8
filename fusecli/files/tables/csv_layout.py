"""Finding a CSV file's separator and header from its first records."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from fusecli.base.errors import FileError

# The comma yields in a tie with the first two, since it also occurs in numbers and names.
_SEPARATORS = "\t;,|"
_SAMPLED_RECORDS = 100
_MOST_TITLES = 20


class Record(NamedTuple):
    line: int
    last_line: int
    cells: list[str]


def records(data: bytes, separator: str) -> Iterator[Record]:
    """Those that aren't blank, with their cells trimmed."""
    csv.field_size_limit(2**31 - 1)
    lines = io.TextIOWrapper(io.BytesIO(data), "utf-8", newline="")
    reader, line = csv.reader(lines, delimiter=separator, skipinitialspace=True), 1
    for fields in reader:
        if any(cells := [field.strip() for field in fields]):
            yield Record(line, reader.line_num, cells)
        line = reader.line_num + 1


def find_separator(data: bytes) -> str:
    """The one that cuts most records into equally many cells."""
    samples = {separator: list(islice(records(data, separator), _SAMPLED_RECORDS)) for separator in _SEPARATORS}

    def regularity(separator: str) -> tuple[float, int]:
        sample = samples[separator]
        widths = Counter(len(record.cells) for record in sample if len(record.cells) > 1)
        stray_quotes = sum("".join(record.cells).count('"') for record in sample)
        return max(widths.values()) / len(sample), -stray_quotes

    in_header = [mark for mark, sample in samples.items() if sample and len(_header_of(sample).cells) > 1]
    if in_header:
        return max(in_header, key=regularity)
    # With one column, a comma outside quotes is part of a value, as in a file of semicolons.
    return ";" if any(len(record.cells) > 1 for record in samples[","]) else ","


def find_header(data: bytes, separator: str) -> Record:
    if sample := list(islice(records(data, separator), _SAMPLED_RECORDS)):
        return _header_of(sample)
    raise FileError("the table is empty", "Save it with a line of column names, and the rows below.")


def _header_of(sample: list[Record]) -> Record:
    """Records of one value are titles if a table of several columns follows them."""
    filled = [[place for place, cell in enumerate(record.cells) if cell] for record in sample]
    first_wide = next((row for row, places in enumerate(filled[: _MOST_TITLES + 1]) if len(places) > 1), 0)
    if not first_wide:
        return sample[0]
    if filled[first_wide] == [0, 1] and [1] in filled[:first_wide]:  # an unnamed index and one column
        return sample[filled.index([1])]
    below = filled[first_wide + 1 :]
    has_names = not re.fullmatch(r"[-+.\d]+", "".join(sample[first_wide].cells))
    has_rows = 2 * sum(len(places) > 1 for places in below) > len(below)
    return sample[first_wide if has_names and has_rows else 0]
