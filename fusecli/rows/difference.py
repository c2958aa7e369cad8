"""Comparing the tensors of two files, a piece at a time."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from fusecli.base.errors import FileError, InputError, blame_file
from fusecli.base.minifloats import decode
from fusecli.base.slicing import boxes, cut, extent, starts_of
from fusecli.base.text import shape_text
from fusecli.files.source import Source
from fusecli.files.tensors import PackedTensor, RaggedTensor, Tensor, tensor_of
from fusecli.rows.catalog import Catalog
from fusecli.rows.ids import as_texts, index_of, positions_in
from fusecli.rows.kept import Column
from fusecli.rows.readers import ListReader
from fusecli.rows.steps import ABSENT

_PIECE_ELEMENTS = 1 << 17
_Piece = tuple[int, np.ndarray, np.ndarray, np.ndarray]  # the first row, each row's elements, and both files' values


class Difference(NamedTuple):
    names: tuple[str, str]
    shape: tuple[int, ...]
    agrees: bool
    error: float | None = None  # the largest difference over the largest value
    cosine: float | None = None  # the lowest of any row
    worst_row: int | None = None
    obstacle: str | None = None


class Comparison(NamedTuple):
    differences: list[Difference]
    only_in: tuple[list[str], list[str]]
    unmatched_rows: tuple[int, int] = (0, 0)

    @property
    def agrees(self) -> bool:
        return bool(self.differences) and all(one.agrees for one in self.differences) and not any(self.unmatched_rows)


def compare(sources: Sequence[Source], tolerance: float, on: Sequence[str]) -> Comparison:
    left, right = (_tensors(source, on) for source in sources)
    pairs = [(name, name) for name in left if name in right]
    floats = [[name for name, tensor in some.items() if tensor.dtype.kind == "float"] for some in (left, right)]
    if len(floats[0]) == len(floats[1]) == 1 and floats[0] != floats[1]:
        pairs = [(floats[0][0], floats[1][0]), *(pair for pair in pairs if pair[0] not in floats[0] + floats[1])]
    only_in = (
        [name for name in left if name not in dict(pairs)],
        [name for name in right if name not in dict(pairs).values()],
    )
    orders, unmatched = _matched_rows(sources, (left, right), on) if on else (None, (0, 0))
    differences = []
    for names in pairs:
        tensors = _alike(left[names[0]], right[names[1]], left), _alike(right[names[1]], left[names[0]], right)
        columns = [
            _column(name, tensor, orders[side] if orders else None)
            for side, (name, tensor) in enumerate(zip(names, tensors, strict=True))
        ]
        differences.append(_difference(names, columns[0], columns[1], tolerance))
    return Comparison(differences, only_in, unmatched)


def _tensors(source: Source, ids: Sequence[str]) -> dict[str, Tensor]:
    """In a CSV file, the columns NAME_0, NAME_1 and so on are one tensor."""
    tensors = {entry.name: entry.tensor for entry in Catalog([source]).entries}
    if source.format != "csv":
        return tensors
    for name in [name for name in tensors if name not in ("id", *ids)]:
        with suppress(FileError):
            tensors[name] = tensors[name].typed()
    for stem in [match[1] for name in tensors if (match := re.fullmatch(r"(.+)_0", name)) and match[1] not in tensors]:
        columns: list[np.ndarray] = []
        while (name := f"{stem}_{len(columns)}") in tensors and tensors[name].dtype.kind != "text":
            columns.append(tensors.pop(name).values())
        if columns:
            tensors[stem] = tensor_of(np.stack(columns, 1))
    return tensors


def _matched_rows(
    sources: Sequence[Source], tensors: Sequence[Mapping[str, Tensor]], on: Sequence[str]
) -> tuple[list[tuple[np.ndarray, int]], tuple[int, int]]:
    """For each file, the rows that both have and its number of rows; and how many the other lacks."""
    ids = []
    for source, some in zip(sources, tensors, strict=True):
        if not (name := next((name for name in (*on, "id") if name in some), None)):
            raise InputError(
                f"it has no ids named {' or '.join(on)}", "`fusecli inspect` shows its tensors.", source.path
            )
        with blame_file(source.path):
            ids.append(as_texts(some[name], name))
        index = index_of(ids[-1], name, source.path)
    positions = positions_in(index, ids[0])
    common = np.flatnonzero(positions != ABSENT)
    return [(common, len(ids[0])), (positions[common], len(ids[1]))], (
        len(ids[0]) - len(common),
        len(ids[1]) - len(common),
    )


def _alike(tensor: Tensor, other: Tensor, beside: Mapping[str, Tensor]) -> Tensor:
    """In the same form as `other`, where that is only a matter of how it is stored."""
    if isinstance(other, RaggedTensor) and "offsets" in beside and len(tensor.shape) == len(other.shape) - 1:
        offsets = beside["offsets"].values().astype("i8")
        if offsets.ndim == 1 and offsets[:1] == 0 and offsets[-1] == tensor.shape[0] and (np.diff(offsets) >= 0).all():
            return PackedTensor(tensor.row_major(), offsets)
    if (
        isinstance(tensor, RaggedTensor)
        and not isinstance(other, RaggedTensor)
        and len(tensor.shape) == len(other.shape)
    ):
        with suppress(InputError):
            return tensor.dense()
    return (
        tensor
        if tensor.shape
        else tensor.reshape((1,))
        if tensor.dtype.storage or tensor.dtype.kind == "text"
        else tensor
    )


def _column(name: str, tensor: Tensor, matched: tuple[np.ndarray, int] | None) -> Column:
    if matched and tensor.shape[:1] == matched[1:]:
        return Column(name, tensor, len(matched[0]), matched[0])
    return Column(name, tensor, tensor.shape[0] if tensor.shape else 0)


def _difference(names: tuple[str, str], left: Column, right: Column, tolerance: float) -> Difference:
    kinds = {left.dtype.kind, right.dtype.kind}
    if left.shape != right.shape:
        return Difference(names, left.shape, False, obstacle=f"the other is {shape_text(right.shape)}")
    if not kinds <= {"float", "integer"} and not kinds <= {"text", "integer"}:
        return Difference(
            names, left.shape, False, obstacle=f"{left.dtype.name} can't be compared with {right.dtype.name}"
        )
    if "text" in kinds:
        differing = np.flatnonzero(left.texts() != right.texts())
        return Difference(
            names, left.shape, not differing.size, worst_row=int(differing[0]) if differing.size else None
        )
    gaps = _Gaps()
    try:
        for piece in _ragged_pieces(left, right) if isinstance(left.tensor, RaggedTensor) else _pieces(left, right):
            gaps.add(*piece)
    except _UnequalRows as unequal:
        return Difference(names, left.shape, False, worst_row=unequal.args[0], obstacle="its rows differ in length")
    error = gaps.largest_gap / gaps.largest_value if gaps.largest_value else gaps.largest_gap
    agrees = error <= tolerance if "float" in kinds else not gaps.largest_gap
    row = gaps.worst_row if left.order is None or gaps.worst_row is None else int(left.order[gaps.worst_row])
    return Difference(names, left.shape, agrees, error, gaps.lowest_cosine() if len(left.shape) > 1 else None, row)


class _UnequalRows(Exception):
    pass


def _pieces(left: Column, right: Column) -> Iterator[_Piece]:
    size = math.prod(left.shape[1:])
    pieces = zip(
        boxes((left.rows, size), _PIECE_ELEMENTS),
        left.pieces(_PIECE_ELEMENTS),
        right.pieces(_PIECE_ELEMENTS),
        strict=True,
    )
    for (rows, span), ours, theirs in pieces:
        yield (
            rows.start,
            np.full(extent(rows), extent(span)),
            decode(ours.ravel(), left.dtype),
            decode(theirs.ravel(), right.dtype),
        )


def _ragged_pieces(left: Column, right: Column) -> Iterator[_Piece]:
    readers = [ListReader(column.tensor) for column in (left, right) if isinstance(column.tensor, RaggedTensor)]
    for rows in cut(left.rows, int(_PIECE_ELEMENTS / max(1, readers[0].mean_steps * readers[0].width))):
        stored = [np.arange(rows.start, rows.stop) if one.order is None else one.order[rows] for one in (left, right)]
        steps = [reader.all_steps(some) for reader, some in zip(readers, stored, strict=True)]
        if (differs := steps[0].each_count != steps[1].each_count).any():
            raise _UnequalRows(rows.start + int(differs.argmax()))
        ours, theirs = (
            decode(reader.read(some).ravel(), reader.dtype) for reader, some in zip(readers, steps, strict=True)
        )
        yield rows.start, steps[0].each_count * readers[0].width, ours, theirs


class _Gaps:
    def __init__(self) -> None:
        self.largest_gap = self.largest_value = 0.0
        self.worst_row: int | None = None
        self._cosine, self._last_row, self._last_products = 1.0, -1, np.zeros((3, 1))

    def add(self, first_row: int, counts: np.ndarray, ours: np.ndarray, theirs: np.ndarray) -> None:
        if not ours.size:
            return
        with np.errstate(all="ignore"):
            a, b = ours.astype("f8"), theirs.astype("f8")
            gaps = abs(a - b)
            if ours.dtype.kind != "f" and theirs.dtype.kind != "f":  # large integers may be equal only as floats
                gaps = np.maximum(gaps, ours != theirs)
            elif not np.isfinite(gaps.max()):  # NaN and infinity agree only with their like, and have no size
                is_finite, is_same = np.isfinite(a) & np.isfinite(b), (a == b) | (np.isnan(a) & np.isnan(b))
                gaps, a, b = (
                    np.where(is_finite, gaps, np.where(is_same, 0, np.inf)),
                    np.where(is_finite, a, 0),
                    np.where(is_finite, b, 0),
                )
            self.largest_value = max(self.largest_value, a.max(), -a.min(), b.max(), -b.min())
            if (gap := float(gaps.max())) > self.largest_gap:
                self.largest_gap, self.worst_row = (
                    gap,
                    first_row + int(np.searchsorted(np.cumsum(counts), gaps.argmax(), "right")),
                )
            products = np.stack(
                [np.add.reduceat(x * y, starts_of(counts)[counts > 0]) for x, y in ((a, b), (a, a), (b, b))]
            )
        # A long row comes in several pieces, so the last one's products wait for the next.
        if first_row == self._last_row:
            products[:, :1] += self._last_products
        else:
            products = np.column_stack([self._last_products, products])
        self._cosine = min(self._cosine, _lowest_cosine(products[:, :-1]))
        self._last_row, self._last_products = first_row + len(counts) - 1, products[:, -1:]

    def lowest_cosine(self) -> float:
        return min(self._cosine, _lowest_cosine(self._last_products))


def _lowest_cosine(products: np.ndarray) -> float:
    """Two rows of zeros agree; one of zeros is at right angles to any other."""
    both, ours, theirs = products
    lengths = np.sqrt(ours) * np.sqrt(theirs)
    return float(np.where(lengths > 0, both / np.where(lengths > 0, lengths, 1), ours == theirs).min(initial=1))
