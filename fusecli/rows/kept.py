"""Tensors with a value for each row, which a job copies through or takes as its target."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fusecli.base.dtypes import DType
from fusecli.base.errors import Choice, InputError
from fusecli.base.minifloats import decode, encode
from fusecli.base.slicing import boxes
from fusecli.base.text import shape_text
from fusecli.files.tensors import RaggedTensor, Tensor
from fusecli.rows.catalog import Catalog, Entry
from fusecli.rows.ids import as_texts
from fusecli.rows.layouts import grid_reader
from fusecli.rows.padding import in_order
from fusecli.rows.steps import ABSENT, EvenSteps, RowIndices, as_array

_PIECE_ELEMENTS = 1 << 19


class Column(NamedTuple):
    name: str
    tensor: Tensor  # its first axis is the stored rows
    rows: int  # of the job
    order: np.ndarray | None = None  # for each of them, the stored one
    is_optional: bool = False  # nobody asked for it, so a file that can't hold it does without

    @property
    def dtype(self) -> DType:
        return self.tensor.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.rows, *self.tensor.shape[1:])

    def repeated(self, rows: np.ndarray) -> "Column":
        return self._replace(rows=len(rows), order=as_array(in_order(rows, self.order)))

    def texts(self) -> np.ndarray:
        """As NumPy's bytes type. An absent row is empty."""
        texts = as_texts(self.tensor, self.name)
        if self.order is None:
            return texts
        return np.where(self.order == ABSENT, b"", texts[self.order] if len(texts) else b"")

    def values(self) -> np.ndarray:
        if self.dtype.kind == "text":
            return self.texts()
        pieces = [decode(piece, self.dtype).ravel() for piece in self.pieces()]
        return np.concatenate(pieces or [np.empty(0, self.dtype.storage)]).reshape(self.shape)

    def pieces(self, most_elements: int = _PIECE_ELEMENTS) -> Iterator[np.ndarray]:
        """The stored bits of numbers, in row-major order. An absent row is NaN."""
        row_elements = math.prod(self.shape[1:])
        reader = grid_reader(self.tensor, "B" + "T" * (len(self.shape) - 1))
        for rows, span in boxes((self.rows, row_elements), most_elements):
            stored: RowIndices = in_order(range(rows.start, rows.stop), self.order)
            if isinstance(stored, range) or (present := stored != ABSENT).all():
                yield reader.read(EvenSteps(stored, span.start, span.stop - span.start))
                continue
            if self.dtype.kind != "float" or self.dtype.bits < 16:
                raise InputError(
                    f"{self.name} has no value for row {rows.start + present.argmin()}, and its type can't show a gap",
                    choices=[Choice(("--missing", "drop"), "such rows should be left out")],
                )
            piece = encode(np.full((len(stored), span.stop - span.start), np.nan), self.dtype)
            found = reader.read(EvenSteps(stored[present], span.start, span.stop - span.start))
            piece[present] = found.reshape(-1, piece.shape[1])
            yield piece


def named_entries(catalog: Catalog, texts: Sequence[str], flag: str) -> dict[str, list[Entry]]:
    """The tensors that a flag names, each with a copy from every input that holds it."""
    named: dict[str, list[Entry]] = {}
    for name in catalog.split(texts):
        found = catalog.named(name) or catalog.globbed(name)
        if not found:
            raise catalog.unknown(name, flag)
        for entry in found:
            copies = named.setdefault(entry.name if name == entry.name else entry.own_name, [])
            if entry not in copies:
                copies.append(entry)
    return named


def per_row(tensor: Tensor, name: str, flag: str, rows: int, is_one_sample: bool) -> Tensor:
    """`tensor` with its input's `rows` as the first axis."""
    if tensor.dtype.kind != "text" and not tensor.dtype.storage:
        raise InputError(
            f"{flag} can't read {name}, which is of type {tensor.dtype.name}",
            "Save it as numbers, or as one text for each row.",
        )
    tensor = tensor.dense() if isinstance(tensor, RaggedTensor) else tensor
    if tensor.shape[:1] == (rows,):
        return tensor
    if rows == 1 and (not tensor.shape or (is_one_sample and tensor.dtype.kind != "text")):
        return tensor.reshape((1, *tensor.shape))
    raise InputError(
        f"{flag} needs a value for each of the {rows} rows, but {name} is {shape_text(tensor.shape)}",
        "Name a tensor whose first axis is the batch.",
    )


def check_copies_agree(first: Column, other: Column, flag: str) -> None:
    if first.shape != other.shape:
        raise InputError(f"{first.name} has another shape than {other.name}", f"Name one alone: {flag} {first.name}.")
    is_plain = all(one.dtype.kind != "text" and one.order is None for one in (first, other))
    row = _first_difference_streamed(first, other) if is_plain else _first_difference_where_present(first, other)
    if row is not None:
        raise InputError(
            f"{first.name} and {other.name} differ in row {row}",
            "If the inputs hold the same rows in another order, match them with --on; otherwise name one of the two.",
        )


def _first_difference_streamed(first: Column, other: Column) -> int | None:
    seen = 0
    for ours, theirs in zip(first.pieces(), other.pieces(), strict=True):
        if (differs := _differ(decode(ours, first.dtype), decode(theirs, other.dtype)).ravel()).any():
            return (seen + int(differs.argmax())) // math.prod(first.shape[1:])
        seen += ours.size
    return None


def _first_difference_where_present(first: Column, other: Column) -> int | None:
    present = [np.ones(first.rows, bool) if one.order is None else one.order != ABSENT for one in (first, other)]
    rows = np.flatnonzero(present[0] & present[1])
    read = Column.texts if "text" in (first.dtype.kind, other.dtype.kind) else Column.values
    differs = _differ(read(first.repeated(rows)), read(other.repeated(rows)))
    differing = rows[differs.reshape(len(rows), math.prod(first.shape[1:])).any(1)]
    return int(differing[0]) if differing.size else None


def _differ(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    return (ours != theirs) & ((ours == ours) | (theirs == theirs))  # NaN agrees with NaN
