"""Widening float16 by the processor's own instruction, which NumPy doesn't use."""

import numpy as np

from fusecli.backends.compiled.ir import Function
from fusecli.backends.compiled.kernels import Kernel, aligned_floats, compiled, host
from fusecli.backends.compiled.vectors import pieces
from fusecli.base.dtypes import F16
from fusecli.base.minifloats import decode

_AT_ONCE = 32


def prepare() -> Kernel | None:
    target = host()
    return compiled(write_widen) if target and target.widens_halves else None


def widen(halves: np.ndarray) -> np.ndarray:
    """float16 as float32. Arrays that the kernel can't take are left to NumPy."""
    kernel = prepare()
    if not kernel or halves.itemsize != 2 or halves.size < _AT_ONCE or not halves.flags.c_contiguous:
        return decode(halves, F16)
    floats = aligned_floats(halves.size)
    kernel.run(halves, floats, halves.size)
    return floats.reshape(halves.shape)


def write_widen() -> Function:
    code = Function("widen", halves="half*", floats="float*", count="i64")
    halves, floats, count = code.arguments
    with pieces(code, count, _AT_ONCE) as at:
        (floats + at).store((halves + at).load(_AT_ONCE).cast("fpext", "float"))
    return code
