"""Widening 16-bit floats by the processor's own instructions, which NumPy doesn't use."""

from functools import cache

import numpy as np

from fusecli.backends.compiled.ir import Function, Value
from fusecli.backends.compiled.kernels import aligned_floats, compiled, host
from fusecli.backends.compiled.vectors import pieces
from fusecli.base.dtypes import F16
from fusecli.base.minifloats import decode

_AT_ONCE = 32


@cache
def can_widen() -> bool:
    target = host()
    return bool(target and target.widens_halves)


def widen(halves: np.ndarray) -> np.ndarray:
    """float16 as float32. Arrays that the kernel can't take are left to NumPy."""
    if not can_widen() or halves.itemsize != 2 or halves.size < _AT_ONCE or not halves.flags.carray:
        return decode(halves, F16)
    floats = aligned_floats(*halves.shape)
    compiled(write_widen).run(halves, floats, halves.size)
    return floats


def write_widen() -> Function:
    code = Function(halves="half*", floats="float*", count="i64")
    halves, floats, count = code.arguments
    with pieces(code, count, _AT_ONCE) as at:
        (floats + at).store(widened((halves + at).load(_AT_ONCE)))
    return code


def widened(stored: Value) -> Value:
    if stored.element == "float":
        return stored
    if stored.element == "half":
        return stored.cast("fpext", "float")
    return stored.cast("zext", "i32").apply("shl", 16).cast("bitcast", "float")  # bfloat16 is a float32's upper half
