"""What the formulas and the engine ask of a backend."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import numpy as np

from fusecli.base.dtypes import DType

Array = Any  # the backend's own array. Indexing, arithmetic, @, reshape, swapaxes and sum are the same on all.
Mask = np.ndarray  # True where a step is real. Masks are small, and stay on the host.


class Ops(Protocol):
    """Primitives on arrays. Those that say so may reuse their argument's memory."""

    def from_host(self, values: np.ndarray, like: Array) -> Array:
        """`values` with the dtype and device of `like`."""

    def zeros(self, shape: Sequence[int], like: Array) -> Array: ...

    def cast(self, values: Array, dtype: DType) -> Array: ...

    def concat(self, parts: Sequence[Array], axis: int) -> Array: ...

    def fill(self, values: Array, real: Mask, filler: float) -> Array:
        """Put `filler` wherever `real`, which covers the leading axes, is False. May reuse `values`."""

    def max(self, values: Array, axis: int) -> Array: ...

    def maximum(self, left: Array, right: Array) -> Array: ...

    def at_least(self, values: Array, lowest: float) -> Array:
        """May reuse `values`."""

    def exp2(self, values: Array) -> Array:
        """May reuse `values`."""

    def sum_steps(self, values: Array, weights: np.ndarray | None) -> Array:
        """(rows, steps, units), (rows or 1, steps) -> (rows, units)."""

    def squared_length(self, values: Array) -> Array:
        """(..., units) -> (...)."""

    def norm(self, values: Array) -> Array:
        """(..., units) -> (..., 1), by way of float64."""

    def linear(self, values: Array, weight: Array, bias: Array | None) -> Array:
        """(..., in), (out, in), (out,) -> (..., out)."""


class Lane(Ops, Protocol):
    """One worker's primitives, with its way to the device and back."""

    def allocate(self, count: int, storage: str) -> np.ndarray:
        """Host memory to read into, good until the next `load`."""

    def load(self, stored: np.ndarray, dtype: DType, as_dtype: DType) -> Array: ...

    def store(self, values: Array, dtype: DType) -> np.ndarray:
        """`values` on the host in `dtype`'s storage, good until the next `store`."""


class Budget(NamedTuple):
    """How finely work is cut. Sizes count elements."""

    tile: int  # one read of a scale in `aggregate`
    block: int  # all that a block of `fuse` holds
    scores: int  # attention scores held at once
    keys: int  # key tokens of one row held at once
    total_bytes: int  # of all workers together
    workers: int = 16  # more would only wait for the interpreter lock


class Backend(Protocol):
    name: str
    device: str
    budget: Budget

    def lane(self) -> AbstractContextManager[Lane]: ...


CPU_BUDGET = Budget(tile=1 << 21, block=3 << 20, scores=1 << 19, keys=512, total_bytes=200 << 20)
GPU_BUDGET = Budget(tile=1 << 23, block=1 << 24, scores=1 << 26, keys=8192, total_bytes=1200 << 20, workers=5)
