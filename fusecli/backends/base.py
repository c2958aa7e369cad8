"""What the formulas and the engine ask of a backend."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import numpy as np

from fusecli.base.dtypes import DType

Array = Any  # the backend's own array. Indexing, arithmetic, @, reshape, swapaxes and sum are the same on all.
ACTIVATIONS = ("gelu", "relu", "silu", "tanh")
NORM_EPSILON = 1e-5  # of every LayerNorm


class Tokens(NamedTuple):
    """The real steps of some rows, without padding."""

    values: Array  # (all rows' steps, width), row after row; or (rows, steps, width) if all rows have as many
    counts: np.ndarray | None = None  # each row's steps; None in the second case. It stays on the host.

    @property
    def rows(self) -> int:
        return len(self.values if self.counts is None else self.counts)

    @property
    def each_count(self) -> np.ndarray:
        return np.full(len(self.values), self.values.shape[1]) if self.counts is None else self.counts

    @property
    def packed(self) -> Array:
        """(all rows' steps, width)."""
        return self.values if self.counts is not None else self.values.reshape(-1, self.values.shape[2])

    def holding(self, values: Array) -> "Tokens":
        """Other values for the same steps."""
        return Tokens(values, self.counts)


class Band(NamedTuple):
    """Some outputs of a linear layer, which depend on only a range of its inputs."""

    weight: Array  # (outputs, those inputs)
    first_input: int

    @property
    def inputs(self) -> slice:
        return slice(self.first_input, self.first_input + self.weight.shape[1])


class Norm(NamedTuple):
    """A LayerNorm of values whose mean is zero: values / √(Σ values² / hidden + NORM_EPSILON) * gain + shift."""

    hidden: int
    gain_and_shift: tuple[np.ndarray, np.ndarray] | None = None


class Ops(Protocol):
    """Primitives on arrays. Those that say so may reuse their argument's memory."""

    def from_host(self, values: np.ndarray, like: Array) -> Array:
        """`values` with the dtype and device of `like`."""

    def zeros(self, shape: Sequence[int], like: Array) -> Array: ...

    def empty(self, shape: Sequence[int], like: Array) -> Array: ...

    def cast(self, values: Array, dtype: DType) -> Array: ...

    def add(self, left: Array, right: Array) -> Array:
        """`left` has the result's shape, and may be reused; or it is a number."""

    def concat(self, parts: Sequence[Array], axis: int) -> Array: ...

    def take(self, values: Array, indices: np.ndarray) -> Array:
        """values[indices]."""

    def spread(self, values: Array, indices: np.ndarray, length: int) -> Array:
        """The reverse of `take`: zeros, `length` long, with `values` at `indices`."""

    def fill_unless(self, values: Array, kept: np.ndarray, filler: float) -> Array:
        """Put `filler` wherever `kept`, which covers the leading axes, is False. May reuse `values`."""

    def max(self, values: Array, axis: int) -> Array: ...

    def maximum(self, left: Array, right: Array) -> Array: ...

    def at_least(self, values: Array, lowest: float) -> Array:
        """May reuse `values`."""

    def exp2(self, values: Array) -> Array:
        """May reuse `values`."""

    def log2(self, values: Array) -> Array: ...

    def activate(self, values: Array, activation: str) -> Array:
        """May reuse `values`."""

    def sum_steps(self, tokens: Tokens, weights: np.ndarray | None = None) -> Array:
        """(rows, width), at least in float32. A row's kth step is weighed by weights[k]."""

    def sum_runs(self, values: Array, starts: np.ndarray, counts: np.ndarray) -> Array:
        """(steps, width) -> (runs, width): the sum of so many steps from each start. Runs don't overlap."""

    def max_steps(self, tokens: Tokens) -> Array:
        """(rows, width); minus infinity for a row without steps."""

    def squared_length(self, values: Array) -> Array:
        """(..., width) -> (...)."""

    def norm(self, values: Array) -> Array:
        """(..., width) -> (..., 1), by way of float64."""

    def matmul(self, left: Array, right: Array, into: Array) -> None: ...

    def linear(self, values: Array, weight: Array, bias: Array | None) -> Array:
        """(..., in), (out, in), (out,) -> (..., out)."""

    def banded(self, values: Array, bands: Sequence[Band], bias: Array | None) -> Array:
        """A linear layer that gives the first band's outputs, then the second's, and so on."""


class Lane(Ops, Protocol):
    """One worker's primitives, with its way to the device and back."""

    def allocate(self, count: int, storage: str) -> np.ndarray:
        """Host memory to read into, good until the next `load`."""

    def load(self, stored: np.ndarray, dtype: DType, as_dtype: DType) -> Array: ...

    def store(self, values: Array, dtype: DType) -> np.ndarray:
        """`values` on the host in `dtype`'s storage, good until the next `store`."""

    def synchronize(self) -> None:
        """Finish this lane's work, so that other lanes may use its arrays."""


class Budget(NamedTuple):
    """How finely work is cut. Sizes count elements."""

    tile: int  # one read of a scale in `aggregate`
    block: int  # all that a block of `fuse` holds
    scores: int  # attention scores held at once
    tokens: int  # of one row's queries, or keys, held at once
    total_bytes: int  # of all workers together
    workers: int = 16  # more would only wait for the interpreter lock


class Backend(Protocol):
    name: str
    device: str
    budget: Budget

    def expect_halves(self, count: int) -> bool:
        """About so many more 16-bit floats will be loaded. True if a compiled kernel will widen them."""

    def lane(self) -> AbstractContextManager[Lane]: ...


CPU_BUDGET = Budget(tile=1 << 20, block=3 << 20, scores=1 << 19, tokens=1024, total_bytes=215 << 20)
GPU_BUDGET = Budget(tile=1 << 23, block=1 << 24, scores=1 << 26, tokens=8192, total_bytes=1200 << 20, workers=5)
