"""A block of rows of real steps, which is all that a formula sees of its input."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from fusecli.backends.base import Array, Lane, Ops, Tokens
from fusecli.backends.tokens import end_to_end
from fusecli.base.dtypes import F64, DType
from fusecli.base.slicing import cut
from fusecli.rows import padding
from fusecli.rows.feature import Feature
from fusecli.rows.readers import ListReader, RowReader
from fusecli.rows.steps import PerRow, Steps, steps_end_to_end
from fusecli.rows.zero_padding import BOTH_ENDS, Ends, watch_for_zeros

_BLOCKS_PER_CHUNK = 16


class Rows(NamedTuple):
    """They may be too long to hold at once, so they are read by rank: `read(0, 10)` gives each row's first ten."""

    steps: Steps
    width: int
    read: Callable[[PerRow, PerRow], Tokens]

    def mapped(self, function: Callable[[Array], Array], width: int) -> "Rows":
        """With `function` applied to every step."""

        def read(first: PerRow, stop: PerRow) -> Tokens:
            tokens = self.read(first, stop)
            return tokens.holding(function(tokens.values))

        return Rows(self.steps, width, read)

    def trimmed(self, skip: int, skip_last: int) -> "Rows":
        """Without so many real steps at the start and at the end."""
        if not skip and not skip_last:
            return self
        end = self.steps.counts - skip_last

        def read(first: PerRow, stop: PerRow) -> Tokens:
            return self.read(larger(first, 0) + skip, _smaller(stop + skip, end))

        return Rows(self.steps.between(skip, end), self.width, read)

    def at(self, steps: Steps, ops: Ops) -> Array:
        """(steps, width) for steps that include this block's own between their ends; zeros at the others."""
        first, stop = (self.steps.count_before(position) for position in steps.bounds())
        places = np.searchsorted(steps.sort_keys(), self.steps.between(first, stop).sort_keys())
        return ops.spread(self.read(first, stop).packed, places, steps.total)


def larger(left: PerRow, right: PerRow) -> PerRow:
    return max(left, right) if isinstance(left, int) and isinstance(right, int) else np.maximum(left, right)


def _smaller(left: PerRow, right: PerRow) -> PerRow:
    return min(left, right) if isinstance(left, int) and isinstance(right, int) else np.minimum(left, right)


def rows_end_to_end(parts: Sequence[Rows], stored_counts: Sequence[PerRow], ops: Ops) -> Rows:
    """In each row, the first part's steps, then the second's, and so on."""
    if len(parts) == 1:
        return parts[0]

    def read(first: PerRow, stop: PerRow) -> Tokens:
        pieces = []
        for part in parts:
            is_wanted = (stop > 0) & (first < part.steps.counts)
            if is_wanted if isinstance(is_wanted, bool) else is_wanted.any():
                pieces.append(part.read(first, stop))
            first, stop = first - part.steps.counts, stop - part.steps.counts
        return end_to_end(pieces or [parts[0].read(0, 0)], ops)

    return Rows(steps_end_to_end([part.steps for part in parts], stored_counts), parts[0].width, read)


def spans_of(steps: Steps, most_steps: int) -> list[slice]:
    """Ranges of ranks, in each of which the rows together have at most so many steps, or else one each."""
    if steps.total <= most_steps:
        return [slice(0, steps.longest)]
    return cut(steps.longest, most_steps // steps.rows)


def mean_step(rows: Rows, most_steps: int, ops: Ops) -> Array:
    """(rows, width); zeros for a row without steps. In float64 if it takes several spans."""
    sums = (ops.sum_steps(rows.read(span.start, span.stop)) for span in spans_of(rows.steps, most_steps))
    total = reduce(lambda total, more: ops.cast(total, F64) + more, sums)
    return total / ops.from_host(np.maximum(rows.steps.each_count, 1)[:, None], total)


def as_tokens(values: Array, steps: Steps) -> Tokens:
    """For (all steps, width) or (rows, steps, width)."""
    if isinstance(steps.counts, int) and steps.total:
        return Tokens(values if values.ndim == 3 else values.reshape(steps.rows, steps.counts, values.shape[1]))
    return Tokens(values.reshape(steps.total, values.shape[-1]), steps.each_count)


class Loader:
    """Brings features' steps to a backend, in the type of the arithmetic."""

    def __init__(self, ops: Lane, arithmetic: DType, before_reading: Callable[[], None] = lambda: None) -> None:
        self.ops, self.arithmetic, self.before_reading = ops, arithmetic, before_reading
        self._last: tuple[RowReader, Steps, Array, np.ndarray] | None = None

    def rows(self, feature: Feature, steps: Steps, ends: Ends = BOTH_ENDS) -> Rows:
        """`ends` are those of a row at which padding with zeros would change the result."""

        def read(first: PerRow, stop: PerRow) -> Tokens:
            return self._read(feature, steps.between(first, stop), ends)

        return Rows(steps, feature.width, read)

    def _read(self, feature: Feature, steps: Steps, ends: Ends) -> Tokens:
        self.before_reading()
        if feature.read_with is None:
            stored = feature.reader.read(steps, self.ops.allocate)
            watch_for_zeros(feature, steps, stored, ends)
            return as_tokens(self.ops.load(stored, feature.reader.dtype, self.arithmetic), steps)
        # Layers whose units lie side by side are read once for all of them.
        reader, first_unit = feature.read_with
        if not (self._last and self._last[0] is reader and _is_same_read(self._last[1], steps)):
            stored = reader.read(steps)
            self._last = reader, steps, self.ops.load(stored, reader.dtype, self.arithmetic), stored
        loaded, stored = (values[..., first_unit : first_unit + feature.width] for values in self._last[2:])
        watch_for_zeros(feature, steps, stored, ends)
        return as_tokens(loaded, steps)


def _is_same_read(ours: Steps, theirs: Steps) -> bool:
    left, right = ours.stored_rows, theirs.stored_rows
    same_rows = left == right if isinstance(left, range) and isinstance(right, range) else np.array_equal(left, right)
    return same_rows and ours.same_as(theirs)


def is_read_to_find_steps(features: Sequence[Feature]) -> bool:
    """As lists are, and features that are padded with a value."""
    readers = [mask.reader for feature in features for mask in feature.masks]
    return any(isinstance(feature.reader, ListReader) or feature.reader in readers for feature in features)


def chunks_of(features: Sequence[Feature], block_elements: int, fewest_rows: int = 1) -> list[slice]:
    """Ranges of rows whose real steps are found together, and then shared out among blocks."""
    readers = [mask.reader for feature in features for mask in feature.masks]
    # The blocks should follow while what was read is still at hand.
    stored = block_elements * (1 if is_read_to_find_steps(features) else _BLOCKS_PER_CHUNK)
    mask_steps = max([1, *(int(reader.mean_steps) for reader in readers)])
    rows = min(stored // max([feature.row_elements for feature in features]), padding.MASK_TILE // mask_steps)
    return cut(features[0].rows, max(rows, fewest_rows))
