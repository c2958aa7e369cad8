"""Reading the chosen steps of rows, however they are stored. Only the steps asked for are read."""

import math
from functools import cached_property

import numpy as np

from fusecli.base.dtypes import DType
from fusecli.base.slicing import boxes, extent, indices_of, joined_runs
from fusecli.files.stores import CALL_BYTES, Place
from fusecli.files.tensors import Allocate, RaggedTensor, Tensor
from fusecli.rows.steps import ABSENT, EvenSteps, PerRow, RowIndices, Steps, as_array, leading_steps

_COVER_ELEMENTS = 1 << 20
_NARROW_STEP_BYTES = 64  # narrower steps are dropped by a mask faster than the others are picked by their addresses


class RowReader:
    dtype: DType
    rows: int
    width: int
    mean_steps: float  # stored ones, of a row
    steps: int | None = None  # of every row, if they are stored with the same number

    def _stored_counts(self, rows: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def read(self, steps: Steps, allocate: Allocate = np.empty) -> np.ndarray:
        """Stored bits: (all steps, width), or (rows, steps, width) in any order of memory."""
        raise NotImplementedError

    def addresses(self, steps: Steps) -> np.ndarray:
        """Where each run starts in the store."""
        raise NotImplementedError

    def in_file(self) -> Place | None:
        """Where the store starts, if each run of steps is a stretch of a file, in this machine's byte order."""
        return None

    def all_steps(self, rows: RowIndices) -> Steps:
        """Every stored step. An absent row has none."""
        if isinstance(rows, range) and self.steps is not None:
            return EvenSteps(rows, 0, self.steps)
        counts, present = np.zeros(len(rows), "i8"), as_array(rows) != ABSENT
        counts[present] = self._stored_counts(as_array(rows)[present])
        return leading_steps(rows, counts)

    @cached_property
    def longest(self) -> int:
        return self.all_steps(range(self.rows)).longest


class GridReader(RowReader):
    """Rows of one length: a tensor of (rows, steps, width), with any strides."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.dtype = tensor, tensor.dtype
        self.rows, self.steps, self.width = tensor.shape
        self.mean_steps, self._is_row_major = tensor.shape[1], tensor.is_row_major

    @property
    def is_time_first(self) -> bool:
        return self.rows > 1 and self.tensor.shape[1] > 1 and self.tensor.strides[0] < self.tensor.strides[1]

    @property
    def has_adjoining_steps(self) -> bool:
        return self.tensor.view(self.tensor.shape[1:], self.tensor.strides[1:]).is_row_major

    def _stored_counts(self, rows: np.ndarray) -> np.ndarray:
        return np.full(len(rows), self.steps)

    def addresses(self, steps: Steps) -> np.ndarray:
        row_stride, step_stride, _ = self.tensor.strides
        return self.tensor.address + as_array(steps.stored_rows)[steps.row] * row_stride + steps.start * step_stride

    def in_file(self) -> Place | None:
        return self.tensor.store.in_file(0) if self.has_adjoining_steps and not self.tensor.big_endian else None

    def read(self, steps: Steps, allocate: Allocate = np.empty) -> np.ndarray:
        rows, tensor, units = steps.stored_rows, self.tensor, slice(0, self.width)
        if isinstance(steps, EvenSteps) and isinstance(rows, range):
            if self._is_row_major and steps.counts == self.steps:  # one run, which is all of most small jobs
                into = allocate(steps.total * self.width, self.dtype.storage)
                tensor.gather(tensor.address + rows.start * tensor.strides[0], into)
                return into.reshape(steps.rows, steps.counts, self.width)
            return tensor.read(
                (slice(rows.start, rows.stop), slice(steps.first, steps.first + steps.counts), units), allocate
            )
        into = allocate(steps.total * self.width, self.dtype.storage).reshape(steps.total, self.width)
        if not steps.total:
            return into
        _, step_stride, unit_stride = tensor.strides
        step_bytes, units_adjoin = self.width * into.itemsize, self.width == 1 or unit_stride == into.itemsize
        addresses = self.addresses(steps)
        is_dense = np.ptp(addresses) < len(addresses) * CALL_BYTES and steps.total > len(addresses)
        if isinstance(rows, range) and (not units_adjoin or (step_bytes < _NARROW_STEP_BYTES and is_dense)):
            self._read_through(rows, steps, into)
        elif not units_adjoin:
            runs = zip(as_array(rows)[steps.row].tolist(), steps.start.tolist(), steps.length.tolist(), strict=True)
            parts = [tensor.read((slice(row, row + 1), slice(at, at + count), units))[0] for row, at, count in runs]
            np.concatenate(parts, out=into)
        elif step_stride == step_bytes:
            _read_runs(tensor, addresses, steps.length, into)
        else:
            tensor.gather(indices_of(addresses, steps.length, step_stride), into.reshape(-1))
        return into

    def _read_through(self, rows: range, steps: Steps, into: np.ndarray) -> None:
        """Read the padding between the steps too, and drop it: for steps whose units are scattered, or are few."""
        first, stop = int(steps.start.min()), int((steps.start + steps.length).max())
        filled = 0
        for some, span in boxes((len(rows), stop - first), _COVER_ELEMENTS // self.width):
            real = _mask_of(steps.of_rows(some), slice(first + span.start, first + span.stop))
            if (positions := np.flatnonzero(real.any(0))).size:
                real = real[:, positions[0] : positions[-1] + 1]
                start = first + span.start + int(positions[0])
                box = (
                    slice(rows[some].start, rows[some].stop),
                    slice(start, start + real.shape[1]),
                    slice(0, self.width),
                )
                cover = self.tensor.read(box)
                found = cover[..., 0][real][:, None] if self.width == 1 else cover[real]
                into[filled : filled + len(found)] = found
                filled += len(found)


def _mask_of(steps: Steps, span: slice) -> np.ndarray:
    """(rows, positions in `span`), True at `steps`."""
    ends = np.clip(np.column_stack([steps.start, steps.start + steps.length]) - span.start, 0, extent(span))
    edges = np.concatenate([[0], (ends + steps.row[:, None] * extent(span)).ravel(), [steps.rows * extent(span)]])
    return np.repeat(np.arange(len(edges) - 1) % 2 == 1, np.diff(edges)).reshape(steps.rows, extent(span))


def _read_runs(tensor: Tensor, addresses: np.ndarray, lengths: np.ndarray, into: np.ndarray) -> None:
    """Fill (steps, width) with runs of so many steps, each of which lies in one piece."""
    step_bytes = into[0].nbytes
    starts, sizes = joined_runs(addresses, lengths * step_bytes)
    if into.nbytes >= len(starts) * CALL_BYTES // 4:
        tensor.gather(starts, into.reshape(-1), sizes)
    elif lengths.min() == lengths.max():
        tensor.gather(addresses, into.reshape(-1))
    else:
        tensor.gather(indices_of(addresses, lengths, step_bytes), into.reshape(-1))


class PackedReader(RowReader):
    """Rows that are stretches of one long row."""

    def __init__(self, whole: GridReader, offsets: np.ndarray) -> None:
        self._whole, self.offsets = whole, offsets
        self.dtype, self.rows, self.width = whole.dtype, len(offsets) - 1, whole.width
        self.mean_steps = whole.mean_steps / max(1, self.rows)

    def _stored_counts(self, rows: np.ndarray) -> np.ndarray:
        return self.offsets[rows + 1] - self.offsets[rows]

    def _positions(self, steps: Steps) -> np.ndarray:
        """Of each run, in the long row."""
        return self.offsets[as_array(steps.stored_rows)[steps.row]] + steps.start

    def addresses(self, steps: Steps) -> np.ndarray:
        return self._whole.tensor.address + self._positions(steps) * self._whole.tensor.strides[1]

    def in_file(self) -> Place | None:
        return self._whole.in_file()

    def read(self, steps: Steps, allocate: Allocate = np.empty) -> np.ndarray:
        if not steps.total:
            return np.empty((0, self.width), self.dtype.storage)
        starts, lengths = joined_runs(self._positions(steps), steps.length)
        if len(starts) == 1:
            return self._whole.read(EvenSteps(range(1), int(starts[0]), steps.total), allocate)[0]
        # The runs may be in any order, so each is given as a row of its own.
        return self._whole.read(Steps(np.zeros_like(starts), np.arange(len(starts)), starts, lengths), allocate)


class ListReader(RowReader):
    """Rows of a list column, or a tensor for each."""

    def __init__(self, tensor: RaggedTensor) -> None:
        self._tensor, self.dtype, self.mean_steps = tensor, tensor.dtype, tensor.mean_steps
        self.rows, self.width = tensor.shape[0], math.prod(tensor.shape[2:])

    def _stored_counts(self, rows: np.ndarray) -> np.ndarray:
        return self._tensor.locate(rows)[1]

    def addresses(self, steps: Steps) -> np.ndarray:
        row_addresses, _ = self._tensor.locate(as_array(steps.stored_rows)[steps.row])
        return row_addresses + steps.start * self.width * self.dtype.itemsize

    def read(self, steps: Steps, allocate: Allocate = np.empty) -> np.ndarray:
        into = allocate(steps.total * self.width, self.dtype.storage).reshape(steps.total, self.width)
        if steps.total:
            _read_runs(self._tensor, self.addresses(steps), steps.length, into)
        return into


def stored_counts(reader: RowReader, rows: RowIndices) -> PerRow:
    """The positions that each row takes up. An absent row of a padded tensor takes as many as the others."""
    return reader.all_steps(rows).counts if reader.steps is None else reader.steps
