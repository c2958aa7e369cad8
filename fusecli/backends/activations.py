"""Activations for NumPy and CuPy (`xp`). Each may reuse its argument's memory."""

import math
from functools import cache
from types import ModuleType

import numpy as np

from fusecli.backends.base import Array
from fusecli.base.slicing import cut

_FARTHEST = 9.0  # deviations, beyond which the normal distribution's tail is under 1e-18
_CACHED_ELEMENTS = 1 << 16


def relu(values: Array, xp: ModuleType) -> Array:
    return xp.maximum(values, 0, out=values)


def tanh(values: Array, xp: ModuleType) -> Array:
    return xp.tanh(values, out=values)


def silu(values: Array, xp: ModuleType) -> Array:
    return values / (1 + xp.exp(-values))


def gelu(values: Array, xp: ModuleType) -> Array:
    """x Φ(x) = max(x, 0) - |x| Φ(-|x|), to the precision of the values. NumPy has no error function."""
    flat = values.reshape(-1)
    for piece in cut(len(flat), _CACHED_ELEMENTS if xp is np else len(flat)):
        distance = xp.minimum(abs(flat[piece]), _FARTHEST)
        relu(flat[piece], xp)
        flat[piece] -= distance * _normal_tail(distance, xp)
    return flat.reshape(values.shape)


def _normal_tail(x: Array, xp: ModuleType) -> Array:
    """Φ(-x) is exp(-x²/2) times a function that is nearly a polynomial in (x - 3) / (x + 3)."""
    highest, *others, lowest = _tail_polynomial(degree=8 if x.itemsize == 4 else 20)
    ratio = (x - 3) / (x + 3)
    tail = highest * ratio
    for coefficient in others:
        tail += coefficient
        tail *= ratio
    tail += lowest
    tail *= xp.exp(x * x * -0.5)
    return tail


@cache
def _tail_polynomial(degree: int) -> list[float]:
    """Its coefficients, highest first, by interpolation at Chebyshev's points."""
    lowest, highest = -1, (_FARTHEST - 3) / (_FARTHEST + 3)
    ratios = lowest + (highest - lowest) * (1 + np.cos(np.pi * np.arange(degree + 1) / degree)) / 2
    wanted = [math.erfc(x / math.sqrt(2)) / 2 * math.exp(x * x / 2) for x in 3 * (1 + ratios) / (1 - ratios)]
    return np.linalg.solve(np.vander(ratios), wanted).tolist()
