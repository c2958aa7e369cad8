"""Float32 softmax attention over rows of packed tokens, in one fused kernel that runs without the GIL."""

import numpy as np

from fusecli.backends.compiled.attention_loops import Shape, scratch_floats, write_attention
from fusecli.backends.compiled.kernels import Kernel, aligned_floats, checked_starts, compiled, host
from fusecli.backends.compiled.target import Target


def target_for(queries: int, heads: int, shared: bool) -> Target | None:
    """This processor, for rows of about so many queries."""
    target = host()
    return target and target.for_queries(queries * heads if shared else queries)


def prepare(heads: int, width: int, shared: bool, target: Target) -> Kernel:
    """A thread can call it ahead of `attend`, to hide the wait."""
    return compiled(write_attention, _shape(heads, width, shared), target)


def _shape(heads: int, width: int, shared: bool) -> Shape:
    return Shape(1 if shared else int(heads), int(width), shared)


def attend(
    queries: np.ndarray,
    keys_values: np.ndarray,
    query_counts: np.ndarray,
    key_counts: np.ndarray,
    heads: int,
    shared: bool,
    target: Target,
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's queries attend over its own keys. Scores are in bits: a key weighs 2^(q·k).

    `queries` is (Σ query_counts, heads * width). `keys_values` is (Σ key_counts, 2 * heads * width), all the keys and
    then all the values; or if `shared`, (Σ key_counts, width), one vector that is both for every head.

    Returns the weighted means of the values, shaped like `queries`, and log2 of the total weights, (queries, heads).
    A row with no keys gives 0 and -inf.
    """
    width = _checked_width(queries, keys_values, heads, shared)
    query_starts, key_starts = (
        checked_starts(query_counts, len(queries)),
        checked_starts(key_counts, len(keys_values)),
    )
    if len(query_counts) != len(key_counts):
        raise ValueError(f"there are {len(query_counts)} rows of queries but {len(key_counts)} of keys")

    mixed = aligned_floats(queries.size).reshape(queries.shape)
    shifts, totals = np.empty((2, len(queries), heads), np.float32)
    if len(queries) and len(keys_values):
        scratch = aligned_floats(scratch_floats(_shape(heads, width, shared), target.blocking, int(key_counts.max())))
        if shared:
            query_starts *= heads
        inputs = [np.require(array, requirements=["C", "ALIGNED"]) for array in (queries, keys_values)]
        arrays = [*inputs, mixed, shifts, totals, scratch, query_starts, key_starts]
        prepare(heads, width, shared, target).run(*arrays, len(key_counts))
    if not key_counts.all():
        keyless = np.repeat(key_counts == 0, query_counts)
        mixed[keyless], shifts[keyless], totals[keyless] = 0, -np.inf, 1
    return mixed, shifts + np.log2(totals)


def _checked_width(queries: np.ndarray, keys_values: np.ndarray, heads: int, shared: bool) -> int:
    if queries.dtype != np.float32 or keys_values.dtype != np.float32:
        raise ValueError(f"attention takes float32, not {queries.dtype} and {keys_values.dtype}")
    width = queries.shape[1] // heads if queries.ndim == 2 and heads > 0 else 0
    expected = (heads * width,), (width if shared else 2 * heads * width,)
    if not width or (queries.shape[1:], keys_values.shape[1:]) != expected:
        raise ValueError(f"queries {queries.shape} and keys and values {keys_values.shape} don't fit {heads} heads")
    return width
