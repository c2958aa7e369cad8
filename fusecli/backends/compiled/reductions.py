"""The sum or the maximum of rows' steps as they are stored, either in memory or while they are read from a file.

From a file, they pass through one small buffer. So they never leave the caches, and the GIL is free all the while.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fusecli.backends.compiled.halves import can_widen, widened
from fusecli.backends.compiled.ir import Function, Value
from fusecli.backends.compiled.kernels import aligned_floats, compiled, host
from fusecli.backends.compiled.vectors import disjoint_pieces, lanes_within, pieces
from fusecli.base.dtypes import BF16, F16, F32, DType
from fusecli.base.slicing import starts_of

_ELEMENTS = {F32: "float", F16: "half", BF16: "i16"}
_WIDTHS = range(16, (1 << 16) + 1)
_MOST_UNITS = 64  # reduced at once, in registers
# A span of steps is summed in float32 while it stays in the first-level cache; spans are added up in float64.
_SPAN_BYTES, _FEWEST_SPAN_STEPS, _MOST_SPAN_STEPS = 32 << 10, 4, 32
_BUFFER_BYTES, _FEWEST_BUFFER_SPANS = 1 << 20, 8
_GAP_BYTES = 4 << 10  # a shorter gap between runs takes less time to read than a call does


class _Reduction(NamedTuple):
    neutral: float
    of_no_steps: float
    combine: Callable[[Value, Value], Value]


def _maximum(left: Value, right: Value) -> Value:
    return left.math("maximum", right)  # which keeps NaN, unlike `Value.max`


_REDUCTIONS = {
    "sum": _Reduction(neutral=-0.0, of_no_steps=0.0, combine=Value.__add__),  # adding +0 would change a lone -0
    "max": _Reduction(neutral=-np.inf, of_no_steps=-np.inf, combine=_maximum),
}


class Runs(NamedTuple):
    """Run i has `length[i]` steps of the row `row[i]`, and at least one. The runs are in order."""

    rows: int
    row: np.ndarray
    length: np.ndarray
    width: int
    dtype: DType

    @property
    def step_bytes(self) -> int:
        return self.width * self.dtype.itemsize


class Reduced(NamedTuple):
    totals: np.ndarray  # (rows, width) in float32
    outer: np.ndarray  # (rows, 2, width) as stored: the first step and the last, of a row that is one run


def can_reduce(dtype: DType, width: int) -> bool:
    return dtype in _ELEMENTS and width in _WIDTHS and (can_widen() if dtype == F16 else bool(host()))


def reduce_in_memory(reduction: str, stored: np.ndarray, runs: Runs) -> Reduced:
    """`stored` is a `carray` of one run after another."""
    if runs.length.sum() * runs.step_bytes != stored.nbytes:
        raise ValueError(f"runs of {runs.length} steps don't fill {stored.shape}")
    return _reduce(reduction, runs, starts_of(runs.length) * runs.step_bytes, stored, None)[0]


def reduce_in_file(reduction: str, descriptor: int, addresses: np.ndarray, runs: Runs) -> Reduced | None:
    """None if a read failed or fell short."""
    buffer_bytes = max(_BUFFER_BYTES, _FEWEST_BUFFER_SPANS * _span_steps(runs) * runs.step_bytes)
    reduced, is_whole = _reduce(reduction, runs, addresses, aligned_floats(buffer_bytes // 4), descriptor)
    return reduced if is_whole else None


def _span_steps(runs: Runs) -> int:
    return min(max(_SPAN_BYTES // runs.step_bytes, _FEWEST_SPAN_STEPS), _MOST_SPAN_STEPS)


def _reduce(
    reduction: str, runs: Runs, addresses: np.ndarray, buffer: np.ndarray, descriptor: int | None
) -> tuple[Reduced, bool]:
    totals = np.full((runs.rows, runs.width), _REDUCTIONS[reduction].of_no_steps, "f4")
    reduced = Reduced(totals, np.zeros((runs.rows, 2, runs.width), runs.dtype.storage))
    is_whole = np.ones(1, np.int64)
    if len(addresses):
        reach = _reach(addresses, addresses + runs.length * runs.step_bytes)
        table = np.array([runs.row, runs.length, addresses, reach], np.int64)
        source = (-1, buffer.nbytes) if descriptor is None else (descriptor, 0)
        kernel = compiled(write_reduction, reduction, runs.dtype, lanes_within(runs.width, _MOST_UNITS))
        sizes = (len(addresses), runs.width, _span_steps(runs))
        kernel.run(*source, buffer, buffer.nbytes, is_whole, table, *sizes, np.empty(runs.width), *reduced)
    return reduced, bool(is_whole[0])


def _reach(starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """For each run, how far a read may go: to the end of those that follow it closely."""
    gaps, is_last = starts[1:] - stops[:-1], np.ones(len(starts), bool)
    is_last[:-1] = (gaps < 0) | (gaps >= _GAP_BYTES)
    return stops[is_last][is_last.cumsum() - is_last]


class _Buffer:
    """Holds a stretch of a file; at first, its first `filled` bytes."""

    def __init__(self, descriptor: Value, filled: Value, memory: Value, capacity: Value, is_whole: Value) -> None:
        code = self._code = memory.code
        self._descriptor, self._memory, self._capacity, self._is_whole = descriptor, memory, capacity, is_whole
        self._start, self._stop = code.variable("i64"), code.variable("i64")
        self._start.store(code.index(0))
        self._stop.store(filled)

    def holding(self, start: Value, stop: Value, reach: Value) -> Value:
        """Where these bytes of the file are, once they have been read. After a failure they are any bytes."""
        code = self._code
        with code.when((start < self._start.load()).apply("or", stop > self._stop.load())):
            size = (reach - start).min(self._capacity)
            self._start.store(start)
            self._stop.store(start + size)
            with code.when(self._is_whole.load() > 0):
                got = code.call("i64", "pread", self._descriptor.cast("trunc", "i32"), self._memory, size, start)
                self._is_whole.store((got > size - 1).cast("zext", "i64"))
        return self._memory + (start - self._start.load())


def write_reduction(name: str, dtype: DType, units: int) -> Function:
    """`table` is (4, runs): their rows, lengths, addresses and reaches."""
    source = {"descriptor": "i64", "filled": "i64", "buffer": "i8*", "capacity": "i64", "is_whole": "i64*"}
    sizes = dict.fromkeys(["runs", "width", "span_steps"], "i64")
    code = Function(**source, table="i64*", **sizes, running="double*", totals="float*", outer="i8*")
    table, runs, width, span_steps, running, totals, outer = code.arguments[len(source) :]
    buffer, step_bytes = _Buffer(*code.arguments[: len(source)]), width * dtype.itemsize
    reduction = _REDUCTIONS[name]

    with code.loop(runs) as run:
        row, length, address, reach = ((table + runs * column + run).load() for column in range(4))
        starts_a_row = (run < 1).apply("or", (table + (run - 1).max(0)).load() < row)
        with code.when(starts_a_row), pieces(code, width, units) as unit:
            (running + unit).store(code.constant(reduction.neutral, "double", units))
        with code.loop(length, span_steps) as first:
            count, start = (length - first).min(span_steps), address + first * step_bytes
            span = buffer.holding(start, start + count * step_bytes, reach)
            _take_in(reduction, span.cast("bitcast", f"{_ELEMENTS[dtype]}*"), count, width, running, units)
            with code.when(first < 1):
                code.call("i8*", "memcpy", outer + row * 2 * step_bytes, span, step_bytes)
            with code.when(first + count > length - 1):
                last_step = span + (count - 1) * step_bytes
                code.call("i8*", "memcpy", outer + (row * 2 + 1) * step_bytes, last_step, step_bytes)
        with pieces(code, width, units) as unit:
            (totals + (row * width + unit)).store((running + unit).load(units).cast("fptrunc", "float"))
    return code


def _take_in(reduction: _Reduction, steps: Value, count: Value, width: Value, total: Value, units: int) -> None:
    code = steps.code
    neutral = code.constant(reduction.neutral, lanes=units)
    with disjoint_pieces(code, width, units) as (unit, unless_seen):
        of_span = [neutral]
        with code.loop(count, carry=of_span) as step:
            of_span[0] = reduction.combine(of_span[0], widened((steps + (step * width + unit)).load(units)))
        more = unless_seen(of_span[0], neutral).cast("fpext", "double")
        (total + unit).store(reduction.combine((total + unit).load(units), more))
