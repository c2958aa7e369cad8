"""Comparing the tensors of two files, a piece at a time."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from fusecli.base.errors import FileError, InputError, blame_file
from fusecli.base.heap import recycle_freed_blocks
from fusecli.base.minifloats import decode
from fusecli.base.slicing import boxes, cut, extent
from fusecli.base.text import shape_text
from fusecli.files.results import OFFSETS
from fusecli.files.source import Source
from fusecli.files.tensors import PackedTensor, RaggedTensor, Tensor, tensor_of
from fusecli.rows.catalog import Catalog
from fusecli.rows.gaps import Gaps
from fusecli.rows.id_index import IdIndex
from fusecli.rows.ids import ID, as_texts
from fusecli.rows.kept import Column
from fusecli.rows.options import BY_POSITION
from fusecli.rows.readers import ListReader
from fusecli.rows.steps import ABSENT

_PIECE_ELEMENTS = 1 << 16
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


class _Side(NamedTuple):
    """One of the two files."""

    tensors: Mapping[str, Tensor]
    stored_rows: int = 0
    order: np.ndarray | None = None  # with --on, the rows that the other file has too, in the first file's order

    @property
    def unmatched_rows(self) -> int:
        return 0 if self.order is None else self.stored_rows - len(self.order)

    def column(self, name: str, other: Tensor) -> Column:
        """In the same form as `other`, where that is only a matter of how it is stored."""
        tensor = self.tensors[name]
        needs_rows = self.order is not None and tensor.shape[:1] != (self.stored_rows,)
        is_other_a_list = isinstance(other, RaggedTensor) and len(tensor.shape) == len(other.shape) - 1
        if needs_rows or is_other_a_list:
            tensor = self._cut_into_rows(tensor)
        elif isinstance(tensor, RaggedTensor) and not isinstance(other, RaggedTensor):
            with suppress(InputError):
                tensor = tensor.dense() if len(tensor.shape) == len(other.shape) else tensor
        if not tensor.shape and tensor.dtype.kind != "unsupported":
            tensor = tensor.reshape((1,))
        if self.order is not None and tensor.shape[:1] == (self.stored_rows,):
            return Column(name, tensor, len(self.order), self.order)
        return Column(name, tensor, tensor.shape[0] if tensor.shape else 0)

    def _cut_into_rows(self, tensor: Tensor) -> Tensor:
        """If it is packed."""
        if OFFSETS not in self.tensors or self.tensors[OFFSETS].dtype.kind != "integer":
            return tensor
        offsets = self.tensors[OFFSETS].values().astype("i8")
        spans_it = offsets.ndim == 1 and offsets.size and (offsets[0], offsets[-1]) == (0, *tensor.shape[:1])
        is_packed = spans_it and (np.diff(offsets) >= 0).all() and tensor.dtype.storage
        return PackedTensor(tensor.row_major(), offsets) if is_packed else tensor


def compare(sources: Sequence[Source], tolerance: float, on: Sequence[str]) -> Comparison:
    recycle_freed_blocks()
    left, right = map(_Side, _tensors(sources, on))
    if on and list(on) != [BY_POSITION]:
        left, right = _matched(sources, left.tensors, right.tensors, on)
    pairs = _pairs(left.tensors, right.tensors)
    differences = []
    for ours, theirs in pairs.items():
        columns = left.column(ours, right.tensors[theirs]), right.column(theirs, left.tensors[ours])
        if ours != OFFSETS or left.order is None:  # matched rows are compared by their own lengths
            differences.append(_difference(*columns, tolerance))
    only_left = [name for name in left.tensors if name not in pairs]
    only_right = [name for name in right.tensors if name not in pairs.values()]
    return Comparison(differences, (only_left, only_right), (left.unmatched_rows, right.unmatched_rows))


def _pairs(left: Mapping[str, Tensor], right: Mapping[str, Tensor]) -> dict[str, str]:
    """The names of the tensors to compare. Lone floating-point ones may have any."""
    ours = [name for name, tensor in left.items() if tensor.dtype.kind == "float"]
    theirs = [name for name, tensor in right.items() if tensor.dtype.kind == "float"]
    pairs = {ours[0]: theirs[0]} if len(ours) == len(theirs) == 1 else {}
    taken = {*pairs, *pairs.values()}
    return pairs | {name: name for name in left if name in right and name not in taken}


def _tensors(sources: Sequence[Source], on: Sequence[str]) -> list[dict[str, Tensor]]:
    """All of a CSV file is text. It stays so in ids, and where the other file holds text."""
    each = [{entry.name: entry.tensor for entry in Catalog([source]).entries} for source in sources]
    texts = {ID, *on}
    for source, tensors in zip(sources, each, strict=True):
        if source.format != "csv":
            texts |= {name for name, tensor in tensors.items() if tensor.dtype.kind == "text"}
    for source, tensors in zip(sources, each, strict=True):
        if source.format == "csv":
            for name in tensors.keys() - texts:
                with suppress(FileError):
                    tensors[name] = tensors[name].typed()
            _gather_vectors(tensors)
    return each


def _gather_vectors(tensors: dict[str, Tensor]) -> None:
    """The columns NAME_0, NAME_1 and so on become one tensor."""
    stems = [name.removesuffix("_0") for name in tensors if name.endswith("_0")]
    for stem in [stem for stem in stems if stem and stem not in tensors]:
        columns: list[np.ndarray] = []
        while (name := f"{stem}_{len(columns)}") in tensors and tensors[name].dtype.kind != "text":
            columns.append(tensors.pop(name).values())
        if columns:
            tensors[stem] = tensor_of(np.stack(columns, 1))


def _matched(
    sources: Sequence[Source], left: Mapping[str, Tensor], right: Mapping[str, Tensor], on: Sequence[str]
) -> tuple[_Side, _Side]:
    """Without their ids, which would agree whatever else the files hold."""
    indexes, rest = [], []
    for source, tensors in zip(sources, (left, right), strict=True):
        if not (ids := next((name for name in (*on, ID) if name in tensors), None)):
            cause = f"it has no ids named {' or '.join(on)}"
            raise InputError(cause, "`fusecli inspect` shows its tensors.", source.path)
        with blame_file(source.path):
            indexes.append(IdIndex(as_texts(tensors[ids], ids), ids, source.path))
        rest.append({name: tensor for name, tensor in tensors.items() if name != ids})
    positions = indexes[1].rows_of(indexes[0].ids)
    common = np.flatnonzero(positions != ABSENT)
    return _Side(rest[0], len(indexes[0]), common), _Side(rest[1], len(indexes[1]), positions[common])


def _difference(left: Column, right: Column, tolerance: float) -> Difference:
    def stored(row: int | None) -> int | None:
        """As the first file numbers it."""
        return row if row is None or left.order is None else int(left.order[row])

    kinds, differs = {left.dtype.kind, right.dtype.kind}, Difference((left.name, right.name), left.shape, agrees=False)
    if left.shape != right.shape:
        return differs._replace(obstacle=f"the other is {shape_text(right.shape)}")
    if not kinds <= {"float", "integer"} and not kinds <= {"text", "integer"}:
        return differs._replace(obstacle=f"{left.dtype.name} can't be compared with {right.dtype.name}")
    if "text" in kinds:
        rows = np.flatnonzero(left.texts() != right.texts())
        return differs._replace(worst_row=stored(int(rows[0]))) if rows.size else differs._replace(agrees=True)
    gaps = Gaps()
    try:
        for piece in _ragged_pieces(left, right) if isinstance(left.tensor, RaggedTensor) else _pieces(left, right):
            gaps.add(*piece)
    except _UnequalRows as unequal:
        return differs._replace(worst_row=stored(unequal.args[0]), obstacle="its rows differ in length")
    error = gaps.largest_gap / (gaps.largest_value or 1)
    return differs._replace(
        agrees=error <= (tolerance if "float" in kinds else 0),
        error=error,
        cosine=gaps.lowest_cosine() if len(left.shape) > 1 else None,
        worst_row=stored(gaps.worst_row),
    )


class _UnequalRows(Exception):
    pass


def _pieces(left: Column, right: Column) -> Iterator[_Piece]:
    size = math.prod(left.shape[1:])
    places = boxes((left.rows, size), _PIECE_ELEMENTS)
    pieces = zip(places, left.pieces(_PIECE_ELEMENTS), right.pieces(_PIECE_ELEMENTS), strict=True)
    for (rows, span), ours, theirs in pieces:
        counts = np.full(extent(rows), extent(span))
        yield rows.start, counts, decode(ours.ravel(), left.dtype), decode(theirs.ravel(), right.dtype)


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
