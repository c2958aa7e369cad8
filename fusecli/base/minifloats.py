"""Conversions for the short floating-point types, which NumPy lacks or converts ten times slower."""

from functools import cache
from types import ModuleType
from typing import Any

import numpy as np

from fusecli.base.dtypes import BF16, F8_E4M3, F8_E5M2, F16, DType

# Exponent bits, mantissa bits, and the smallest code that is infinity or NaN.
_FORMATS = {F16: (5, 10, 0x7C00), F8_E5M2: (5, 2, 0x7C), F8_E4M3: (4, 3, 0x7F)}
_SIGN = -1 << 31
_EXPONENT = 0x7F800000
_SUBNORMAL = np.ones(1, "i4").view("f4")
_FEW = 4096  # elements, for which the number of NumPy calls matters more than their speed


def decode(stored: Any, dtype: DType, xp: ModuleType = np) -> Any:
    """Short floats as float32; any other type as it is. `xp` is NumPy or CuPy."""
    if dtype.bits > 16 or dtype.kind != "float":
        return stored
    if dtype == BF16:
        bits = stored.astype("i4")
        bits <<= 16
        return bits.view("f4")
    if dtype == F16 and stored.size <= _FEW and xp is np:
        return stored.astype("f4")
    codes = stored.view(f"u{dtype.itemsize}")
    if xp is np and _keeps_subnormals() and _all_finite(codes, dtype):
        return _rescaled(codes, dtype)
    return xp.asarray(_all_values(dtype))[codes]


@cache
def _all_values(dtype: DType) -> np.ndarray:
    """The value of each code."""
    exponent_bits, mantissa_bits, first_special = _FORMATS[dtype]
    codes, bias = np.arange(1 << (dtype.bits - 1)), 2 ** (exponent_bits - 1) - 1
    exponent, mantissa = np.divmod(codes, 1 << mantissa_bits)
    values = np.ldexp((exponent > 0) + mantissa / (1 << mantissa_bits), np.maximum(exponent, 1) - bias)
    values[first_special:] = np.where(mantissa[first_special:], np.nan, np.inf)
    return np.concatenate([values, -values]).astype("f4")


def _keeps_subnormals() -> bool:
    """Any library may tell a thread's processor to read them as zero, as torch.set_flush_denormal does."""
    return bool((_SUBNORMAL * 2.0**64)[0])


def _all_finite(codes: np.ndarray, dtype: DType) -> bool:
    first_special, sign = _FORMATS[dtype][2], 1 << (dtype.bits - 1)
    largest_positive, largest_negative = codes.view(f"i{dtype.itemsize}").max(initial=0), codes.max(initial=0)
    return bool(largest_positive < first_special and largest_negative < sign + first_special)


def _rescaled(codes: np.ndarray, dtype: DType) -> np.ndarray:
    """Faster than the table: move the fields to where float32 has them, and correct the bias by a product."""
    exponent_bits, mantissa_bits, _ = _FORMATS[dtype]
    shift, magnitude = 23 - mantissa_bits, (1 << (dtype.bits - 1)) - 1
    bits = codes.view(f"i{dtype.itemsize}").astype("i4")
    bits <<= shift
    bits &= _SIGN | (magnitude << shift)
    values = bits.view("f4")
    values *= 2.0 ** (128 - 2 ** (exponent_bits - 1))
    return values


def encode(values: Any, dtype: DType, xp: ModuleType = np) -> Any:
    """float32 or float64 values in `dtype`'s storage, rounded to nearest even."""
    if dtype == BF16:
        bits = values.astype("f4", copy=False).view("i4")
        rounded = (bits + (0x7FFF + ((bits >> 16) & 1))) >> 16
        return xp.where(xp.isnan(values), 0x7FC0, rounded).astype("i2")
    if dtype == F16 and xp is np and values.dtype == np.float32 and values.size > _FEW:
        return _to_half(values)
    return values.astype(dtype.storage, copy=False)


def _to_half(values: np.ndarray) -> np.ndarray:
    """NumPy's own conversion raises a floating-point flag for each value that underflows, which is very slow."""
    magnitudes = np.abs(values)
    if not magnitudes.max() < 65520:
        return values.astype("f2")
    exponents = np.maximum(magnitudes, 2.0**-14).view("i4")
    exponents &= _EXPONENT
    # Adding a power of two that is 2^13 times larger rounds off just the digits that float16 lacks.
    powers = exponents + (13 << 23)
    magnitudes += powers.view("f4")
    codes = magnitudes.view("i4")
    codes -= powers
    exponents >>= 13
    codes += exponents
    codes -= (127 - 14) << 10
    np.right_shift(values.view("i4"), 16, out=powers)
    powers &= 0x8000
    codes |= powers
    return codes.astype("u2").view("f2")
