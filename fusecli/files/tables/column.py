"""A CSV column: the text that was typed, and the numbers that it may spell."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fusecli.base import limits
from fusecli.base.errors import FileError
from fusecli.base.text import size_text
from fusecli.files.tables.apostrophes import unescape_formulas
from fusecli.files.tables.arrays import number_array, text_array, text_bytes
from fusecli.files.tensors import Tensor, TextTensor, tensor_of

_INTEGER = r"0|-?[1-9]\d*"
_MISSING = r"(?i:|na|n/a|#n/a|<na>|-?nan|null|none)"
_NUMBER = r"[-+]?(?:(?:(?:0|[1-9]\d*)(?:[{0}]\d*)?|[{0}]\d+)(?:[eE][-+]?\d+)?|(?i:inf|infinity))"  # {0}: decimal marks
_READABLE = f"{_NUMBER}|{_MISSING}"
_ZERO_PADDED = r"[-+]?0\d+(?:[.,]\d+)?"
_MAYBE_THOUSANDS = r"[-+]?[1-9]\d{0,2}[.,]\d{3}"
_GROUPED = r"\d{1,3}(?:(?:(?:,\d\d)*[,'\x{2019}\pZ]\d{3})+(?:[.,]\d+)?|(?:\.\d{3})+(?:,\d+)?)"
_DECORATION = r"[-+()%\x{2212}\p{Sc}\pZ]*"
_DISPLAYED_NUMBER = rf"{_DECORATION}(?:{_NUMBER.format('.,')}|{_GROUPED}){_DECORATION}"
_MOST_NUMBERED_CLASSES = 30
_SAMPLED_ROWS = 256
_NAN = text_array(["nan"])[0]


class Table(NamedTuple):
    path: str
    nbytes: int
    decimal_marks: str  # those that its separator allows
    line_of: Callable[[int], int]  # of a row; slow, so only for errors
    columns: list["Column"]


class Column(TextTensor):
    """Its values are the trimmed text, so that ids are never retyped."""

    def __init__(self, name: str, cells: pa.ChunkedArray, table: Table) -> None:
        super().__init__((len(cells),), self._padded)
        self.name, self._cells, self._table = name, cells, table

    def typed(self) -> Tensor:
        """I64, F64 or BOOL if every value is one, else this column. Numbers that can't be read are an error."""
        return self._typed

    def _texts(self) -> pa.Array:
        chunks = pc.utf8_trim_whitespace(self._cells).cast(pa.large_string()).chunks or [text_array([])]
        return unescape_formulas(pa.concat_arrays(chunks))  # combine_chunks imports pandas if there are no rows

    def _padded(self) -> np.ndarray:
        texts = self._texts()
        lengths = pc.binary_length(texts)
        width = pc.max(lengths).as_py() or 1
        if width * len(texts) > max(limits.EXPANSION_FLOOR_BYTES, limits.EXPANSION * self._table.nbytes):
            problem = f"and padding every row to its length would take {size_text(width * len(texts))}"
            raise self._error(pc.equal(lengths, pc.max(lengths)), problem, "Shorten it.")
        if pc.min(lengths).as_py() != width:
            texts = pc.ascii_rpad(texts, width, "\0")
        return np.frombuffer(text_bytes(texts), f"S{width}")

    @cached_property
    def _typed(self) -> Tensor:
        texts = self._texts()
        if _all_match(texts, _INTEGER):
            with suppress(pa.ArrowInvalid):  # beyond 64 bits
                return tensor_of(np.from_dlpack(texts.cast(pa.int64())))
        if _all_match(texts, "(?i:true|false)"):
            return tensor_of(np.from_dlpack(texts.cast(pa.bool_()).cast(pa.uint8())).view(bool))
        if (mark := self._decimal_mark(texts)) is None:
            self._check_is_text(texts)
            return self
        if "," in self._table.decimal_marks:
            self._check_not_thousands(texts, mark)
        values = _floats(pc.replace_substring(texts, ",", ".") if mark == "," else texts)
        is_large = abs(values) >= 2**53
        has_long_integers = is_large.any() and _matches(texts.filter(number_array(is_large)), r"[-+]?\d+").true_count
        return self if has_long_integers else tensor_of(values)

    def _decimal_mark(self, texts: pa.Array) -> str | None:
        """The mark with which every value is a number or missing."""
        return next((mark for mark in self._table.decimal_marks if _all_match(texts, _READABLE.format(mark))), None)

    @cached_property
    def _shown_mark(self) -> str | None:
        """The decimal mark, if some number here has it where a thousands separator can't be."""
        texts = self._texts()
        mark = self._decimal_mark(texts)
        return mark if mark and _proves_mark(texts, mark) else None

    def _check_not_thousands(self, texts: pa.Array, mark: str) -> None:
        has_mark = pc.match_substring(texts, mark)
        if not has_mark.true_count or _proves_mark(texts, mark):
            return
        if {column._shown_mark for column in self._table.columns} - {None} != {mark}:
            raise self._error(
                has_mark,
                f"where {mark!r} may mark either decimals or thousands",
                "Save the column without thousands separators, or if these are decimals, with a fourth decimal place.",
            )

    def _check_is_text(self, texts: pa.Array) -> None:
        """Measurements with a flaw must not pass for the names of classes."""
        sample = texts.take(number_array(np.arange(0, len(texts), 1 + len(texts) // _SAMPLED_ROWS)))
        if 2 * _matches(sample, f"{_DISPLAYED_NUMBER}|{_MISSING}").false_count > len(sample):
            return
        present = texts.filter(pc.invert(_matches(texts, _MISSING)))
        numbers = present.filter(_matches(present, _DISPLAYED_NUMBER))
        if 2 * len(numbers) <= len(present) or _matches(present, _ZERO_PADDED).true_count:
            return
        are_few = len(numbers.unique()) <= min(_MOST_NUMBERED_CLASSES, len(numbers) / 2)
        if len(numbers) < len(present) and are_few and _all_match(numbers, _INTEGER):
            return  # classes such as 1, 2, 3, 4a
        readable = [_matches(texts, _READABLE.format(mark)) for mark in self._table.decimal_marks]
        raise self._error(
            pc.invert(max(readable, key=lambda is_readable: is_readable.true_count)),
            "which isn't a plain number, in a column of numbers",
            "Write numbers as 1234.5, without thousands separators or units, and leave missing ones empty. "
            "If they are names, put a letter before each.",
        )

    def _error(self, is_wrong: pa.Array, problem: str, remedy: str) -> FileError:
        row = pc.indices_nonzero(is_wrong)[0].as_py()
        found = f"line {self._table.line_of(row)} has {excerpt(self._texts()[row].as_py())} in {self.name}"
        return FileError(f"{found}, {problem}", remedy, self._table.path)


def excerpt(text: str) -> str:
    return repr(text if len(text) <= 60 else f"{text[:57]}...")


def _matches(texts: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(texts, f"^(?:{pattern})$")


def _all_match(texts: pa.Array, pattern: str) -> bool:
    """The first rows settle most columns."""
    return not any(_matches(part, pattern).false_count for part in (texts[:_SAMPLED_ROWS], texts[_SAMPLED_ROWS:]))


def _proves_mark(numbers: pa.Array, mark: str) -> bool:
    return not _all_match(numbers, f"{_MAYBE_THOUSANDS}|[^{mark}]*")


def _floats(numbers: pa.Array) -> np.ndarray:
    try:
        return np.from_dlpack(numbers.cast(pa.float64()))
    except pa.ArrowInvalid:
        return np.from_dlpack(pc.if_else(_matches(numbers, _MISSING), _NAN, numbers).cast(pa.float64()))
