"""Conversions for the short floating-point types, which NumPy lacks or converts ten times slower."""

from types import ModuleType
from typing import Any

import numpy as np

from fusecli.base.dtypes import BF16, F8_E4M3, F8_E5M2, F16, DType

# Exponent bits, mantissa bits, and the smallest code that is infinity or NaN.
_FORMATS = {F16: (5, 10, 0x7C00), F8_E5M2: (5, 2, 0x7C), F8_E4M3: (4, 3, 0x7F)}
_SIGN = -1 << 31
_EXPONENT = 0x7F800000


def decode(stored: Any, dtype: DType) -> Any:
    """Short floats as float32; any other type as it is."""
    if dtype == BF16:
        bits = stored.astype("i4")
        bits <<= 16
        return bits.view("f4")
    if dtype not in _FORMATS:
        return stored
    exponent_bits, mantissa_bits, first_special = _FORMATS[dtype]
    codes = stored.view(f"i{dtype.itemsize}")
    shift, sign = 23 - mantissa_bits, 1 << (dtype.bits - 1)

    # Move the fields to where float32 has them; one product then corrects the exponent's bias, subnormals included.
    bits = codes.astype("i4")
    bits <<= shift
    bits &= _SIGN | ((sign - 1) << shift)
    values = bits.view("f4")
    values *= 2.0 ** (128 - 2 ** (exponent_bits - 1))

    unsigned = stored.view(f"u{dtype.itemsize}")
    if codes.size and (codes.max() >= first_special or unsigned.max() >= sign + first_special):
        bits |= ((codes & (sign - 1)) >= first_special).astype("i4") * _EXPONENT
    return values


def encode(values: Any, dtype: DType, xp: ModuleType = np) -> Any:
    """float32 or float64 values in `dtype`'s storage, rounded to nearest even. `xp` is NumPy or CuPy."""
    if dtype != BF16:
        return values.astype(dtype.storage, copy=False)
    bits = values.astype("f4", copy=False).view("i4")
    rounded = (bits + (0x7FFF + ((bits >> 16) & 1))) >> 16
    return xp.where(xp.isnan(values), 0x7FC0, rounded).astype("i2")
