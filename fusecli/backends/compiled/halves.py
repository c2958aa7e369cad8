"""Widening and summing 16-bit floats by the processor's own instructions, which NumPy doesn't use."""

from functools import cache

import numpy as np

from fusecli.backends.base import Tokens
from fusecli.backends.compiled.ir import Function, Value
from fusecli.backends.compiled.kernels import aligned_floats, compiled, host, row_starts
from fusecli.backends.compiled.vectors import disjoint_pieces, pieces, row_extent
from fusecli.base.dtypes import BF16, F16
from fusecli.base.minifloats import decode

_AT_ONCE = 32
_SUMMED_UNITS = 64
_SPAN_STEPS = 32  # they stay in the caches while all their units are summed; spans are added up in float64


@cache
def _can_widen() -> bool:
    target = host()
    return bool(target and target.widens_halves)


def widen(halves: np.ndarray) -> np.ndarray:
    """float16 as float32. Arrays that the kernel can't take are left to NumPy."""
    if not _can_widen() or halves.itemsize != 2 or halves.size < _AT_ONCE or not halves.flags.carray:
        return decode(halves, F16)
    floats = aligned_floats(halves.size)
    compiled(write_widen).run(halves, floats, halves.size)
    return floats.reshape(halves.shape)


def write_widen() -> Function:
    code = Function("widen", halves="half*", floats="float*", count="i64")
    halves, floats, count = code.arguments
    with pieces(code, count, _AT_ONCE) as at:
        (floats + at).store(_widened((halves + at).load(_AT_ONCE)))
    return code


def _widened(halves: Value) -> Value:
    if halves.element == "half":
        return halves.cast("fpext", "float")
    return halves.cast("zext", "i32").apply("shl", 16).cast("bitcast", "float")  # bfloat16 is a float32's upper half


def sum_steps(tokens: Tokens) -> np.ndarray | None:
    """(rows, width), from float16 or bfloat16 as it is stored. None if it can't."""
    halves, width = tokens.values, tokens.values.shape[-1]
    if width < _SUMMED_UNITS or not halves.size or not halves.flags.carray or not _can_widen():
        return None
    totals, (starts, _) = np.zeros((tokens.rows, width)), row_starts(tokens)
    kernel = compiled(write_sum, "i16" if halves.dtype == BF16.storage else "half")
    kernel.run(halves, totals, starts, tokens.rows, width)
    return totals.astype(np.float32)


def write_sum(element: str) -> Function:
    code = Function("sum_steps", halves=f"{element}*", totals="double*", starts="i64*", rows="i64", width="i64")
    halves, totals, starts, rows, width = code.arguments
    zeros = code.constant(0, lanes=_SUMMED_UNITS)
    with code.loop(rows) as row:
        start, count = row_extent(starts, row)
        with (
            code.when(count > 0),
            code.loop(count, _SPAN_STEPS) as first,
            disjoint_pieces(code, width, _SUMMED_UNITS) as (unit, unless_seen),
        ):
            span, sums = halves + ((start + first) * width + unit), [zeros]
            with code.loop((count - first).min(_SPAN_STEPS), carry=sums) as step:
                sums[0] += _widened((span + step * width).load(_SUMMED_UNITS))
            total = totals + (row * width + unit)
            total.store(total.load(_SUMMED_UNITS) + unless_seen(sums[0], zeros).cast("fpext", "double"))
    return code
