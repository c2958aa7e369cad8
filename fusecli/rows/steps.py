"""Which steps of a block of rows are real, as runs of neighbouring steps.

A step's position is where it is stored in its row, and its rank is the number of real steps before it.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from fusecli.base.slicing import indices_of, starts_of

PerRow = int | np.ndarray  # one number for all rows, or one for each
RowIndices = range | np.ndarray
ABSENT = -1  # the index of a row that an input lacks
_ROW_SHIFT = 40  # row << _ROW_SHIFT | position orders all steps of a block


def as_array(rows: RowIndices) -> np.ndarray:
    return np.arange(rows.start, rows.stop) if isinstance(rows, range) else rows


def _at(numbers: PerRow, rows: np.ndarray) -> PerRow:
    return numbers[rows] if isinstance(numbers, np.ndarray) else numbers


class Steps:
    """Run i covers `length[i]` positions from `start[i]`, in the block's row `row[i]`. The runs are in order."""

    def __init__(self, stored_rows: RowIndices, row: np.ndarray, start: np.ndarray, length: np.ndarray) -> None:
        self.stored_rows, self.rows = stored_rows, len(stored_rows)
        if not length.all():
            row, start, length = (values[length > 0] for values in (row, start, length))
        self.row, self.start, self.length = row, start, length
        counts = self._sum_by_row(length)
        self.counts: PerRow = int(counts[0]) if self.rows and counts.min() == counts.max() else counts
        self.total = int(length.sum())

    def _sum_by_row(self, by_run: np.ndarray) -> np.ndarray:
        return np.bincount(self.row, by_run, self.rows).astype("i8")

    @property
    def each_count(self) -> np.ndarray:
        return np.full(self.rows, self.counts) if isinstance(self.counts, int) else self.counts

    @property
    def longest(self) -> int:
        return self.counts if isinstance(self.counts, int) else int(self.counts.max(initial=0))

    @property
    def first_empty_row(self) -> int | None:
        if isinstance(self.counts, int):
            return 0 if self.rows and not self.counts else None
        return None if self.counts.all() else int(self.counts.argmin())

    @cached_property
    def _first_rank(self) -> np.ndarray:
        return starts_of(self.length) - starts_of(self.each_count)[self.row]

    def between(self, first: PerRow, stop: PerRow) -> "Steps":
        """Each row's real steps from rank `first` up to rank `stop`."""
        if isinstance(first, int) and isinstance(stop, int) and first <= 0 and stop >= self.longest:
            return self
        skipped = np.clip(_at(first, self.row) - self._first_rank, 0, self.length)
        ends = np.clip(_at(stop, self.row) - self._first_rank, skipped, self.length)
        return Steps(self.stored_rows, self.row, self.start + skipped, ends - skipped)

    def count_before(self, position: PerRow) -> np.ndarray:
        return self._sum_by_row(np.clip(_at(position, self.row) - self.start, 0, self.length))

    def of_rows(self, some: slice) -> "Steps":
        if some == slice(0, self.rows):
            return self
        runs = slice(*np.searchsorted(self.row, (some.start, some.stop)))
        return Steps(self.stored_rows[some], self.row[runs] - some.start, self.start[runs], self.length[runs])

    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """Each row's first real position, and the one after its last; zeros if it has none."""
        first, stop = np.zeros((2, self.rows), "i8")
        is_first = np.diff(self.row, prepend=-1) > 0
        is_last = np.roll(is_first, -1)
        first[self.row[is_first]], stop[self.row[is_last]] = self.start[is_first], (self.start + self.length)[is_last]
        return first, stop

    def indices(self, row_starts: np.ndarray) -> np.ndarray:
        """Of every real step, in an array of steps in which the rows begin at `row_starts`."""
        return indices_of(row_starts[self.row] + self.start, self.length)

    def sort_keys(self) -> np.ndarray:
        """An ascending number for every real step, which is the same in any Steps of these rows."""
        return self.indices(np.arange(self.rows) << _ROW_SHIFT)

    def same_as(self, other: "Steps") -> bool:
        pairs = ((self.row, other.row), (self.start, other.start), (self.length, other.length))
        return self is other or all(np.array_equal(ours, theirs) for ours, theirs in pairs)

    def stored_in(self, stored_rows: RowIndices) -> "Steps":
        """The same positions of other stored rows."""
        return Steps(stored_rows, self.row, self.start, self.length)


class EvenSteps(Steps):
    """The same run in every row, as without a mask. It needs no arrays, which would take most of a small job's time."""

    counts: int

    def __init__(self, stored_rows: RowIndices, first: int, count: int) -> None:
        self.stored_rows, self.rows, self.first, self.counts = stored_rows, len(stored_rows), first, count
        self.total = self.rows * count

    def __getattr__(self, name: str) -> np.ndarray:
        if name not in ("row", "start", "length"):
            raise AttributeError(name)
        row = np.arange(self.rows if self.counts else 0)
        self.row, self.start, self.length = row, np.full_like(row, self.first), np.full_like(row, self.counts)
        return getattr(self, name)

    def between(self, first: PerRow, stop: PerRow) -> Steps:
        if not (isinstance(first, int) and isinstance(stop, int)):
            return super().between(first, stop)
        if first <= 0 and stop >= self.counts:
            return self
        first = min(max(first, 0), self.counts)
        return EvenSteps(self.stored_rows, self.first + first, max(0, min(stop, self.counts) - first))

    def of_rows(self, some: slice) -> Steps:
        return EvenSteps(self.stored_rows[some], self.first, self.counts)

    def same_as(self, other: Steps) -> bool:
        if isinstance(other, EvenSteps):
            return (self.first, self.counts) == (other.first, other.counts)
        return super().same_as(other)

    def stored_in(self, stored_rows: RowIndices) -> Steps:
        return EvenSteps(stored_rows, self.first, self.counts)


def leading_steps(stored_rows: RowIndices, counts: PerRow) -> Steps:
    """The first so many steps of each row."""
    if isinstance(counts, int):
        return EvenSteps(stored_rows, 0, counts)
    if len(counts) and counts.min() == counts.max():
        return EvenSteps(stored_rows, 0, int(counts[0]))
    return Steps(stored_rows, np.arange(len(counts)), np.zeros_like(counts), counts)


def _runs(labels: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The runs of equal labels within rows that lie end to end: their labels, rows, starts and lengths."""
    row_starts, begins = starts_of(counts), np.empty(len(labels), bool)
    np.not_equal(labels[1:], labels[:-1], out=begins[1:])
    begins[row_starts[counts > 0]] = True
    firsts = np.flatnonzero(begins)
    row = np.searchsorted(row_starts, firsts, "right") - 1
    return labels[firsts], row, firsts - row_starts[row], np.diff(firsts, append=len(labels))


def marked_steps(stored_rows: RowIndices, real: np.ndarray, counts: np.ndarray) -> Steps:
    """Those where `real` is True. It has an entry for every stored step, and rows have `counts` of them."""
    if real.all():
        return leading_steps(stored_rows, counts)
    is_real, row, start, length = _runs(real, counts)
    return Steps(stored_rows, row[is_real], start[is_real], length[is_real])


def segment_steps(steps: Steps, segments: np.ndarray, counts: np.ndarray) -> tuple[Steps, np.ndarray, np.ndarray]:
    """A row for each segment of each row, with its row and its id. `segments` has an id for every stored step."""
    ids, real = np.full(len(segments), -1), steps.indices(starts_of(counts))
    ids[real] = segments[real]
    ids, row, start, length = _runs(ids, counts)
    order = np.lexsort((ids, row))
    ids, row, start, length = (values[order[ids[order] >= 0]] for values in (ids, row, start, length))
    is_new = (np.diff(row, prepend=-1) != 0) | (np.diff(ids, prepend=-1) != 0)
    stored_rows = as_array(steps.stored_rows)[row[is_new]]
    return Steps(stored_rows, np.cumsum(is_new) - 1, start, length), row[is_new], ids[is_new]


def steps_end_to_end(parts: Sequence[Steps], stored_counts: Sequence[PerRow]) -> Steps:
    """Each row's parts after each other, every part taking up as many positions as it has stored."""
    whole = zip(parts, stored_counts, strict=True)
    if all(isinstance(part, EvenSteps) and isinstance(count, int) and part.counts == count for part, count in whole):
        return EvenSteps(parts[0].stored_rows, 0, sum(part.longest for part in parts))
    starts: list[np.ndarray] = []
    shift: PerRow = 0
    for part, count in zip(parts, stored_counts, strict=True):
        starts.append(part.start + _at(shift, part.row))
        shift = shift + count
    row, length = np.concatenate([part.row for part in parts]), np.concatenate([part.length for part in parts])
    order = np.argsort(row, kind="stable")
    return Steps(parts[0].stored_rows, row[order], np.concatenate(starts)[order], length[order])


def steps_in_any(parts: Sequence[Steps]) -> Steps:
    return _steps_in(parts, at_least=1)


def steps_in_all(parts: Sequence[Steps]) -> Steps:
    return _steps_in(parts, at_least=len(parts))


def _steps_in(parts: Sequence[Steps], at_least: int) -> Steps:
    if all(parts[0].same_as(part) for part in parts[1:]):
        return parts[0]
    starts = np.concatenate([(part.row << _ROW_SHIFT) + part.start for part in parts])
    stops = starts + np.concatenate([part.length for part in parts])
    edges = np.unique(np.concatenate([starts, stops]))
    depth = np.searchsorted(np.sort(starts), edges, "right") - np.searchsorted(np.sort(stops), edges, "right")
    changes = edges[np.diff(depth >= at_least, prepend=False)]
    row, start = np.divmod(changes[::2], 1 << _ROW_SHIFT)
    return Steps(parts[0].stored_rows, row, start, changes[1::2] - changes[::2])
