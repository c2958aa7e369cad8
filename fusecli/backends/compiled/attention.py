"""Float32 softmax attention over rows of packed tokens, in one fused kernel that runs without the GIL."""

import numpy as np

from fusecli.backends.base import Tokens
from fusecli.backends.compiled.attention_loops import Shape, scratch_floats, write_attention
from fusecli.backends.compiled.kernels import Kernel, aligned_floats, compiled, host, row_starts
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
    queries: Tokens, keys_values: Tokens, heads: int, shared: bool, target: Target, reuse_queries: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's queries attend over its own keys. Scores are in bits: a key weighs 2^(q·k).

    A query is heads * width wide. A token of `keys_values` is twice that, all the keys and then all the values; or if
    `shared`, one vector of that width is both for every head.

    Returns the weighted means of the values, (queries, heads * width), and log2 of the total weights, (queries, heads).
    A row with no keys gives 0 and -inf. With `reuse_queries`, the means may take the queries' place.
    """
    mixed, keys = _as_carray(queries.packed), _as_carray(keys_values.packed)
    shape = _shape(heads, _checked_width(mixed, keys, heads, shared), shared)
    (query_starts, _), (key_starts, most_keys) = row_starts(queries), row_starts(keys_values)
    if queries.rows != keys_values.rows:
        raise ValueError(f"there are {queries.rows} rows of queries but {keys_values.rows} of keys")

    if not reuse_queries:
        mixed = mixed.copy()
    shifts, totals = np.empty((2, len(mixed), heads), np.float32)
    if len(mixed) and most_keys:
        scratch = aligned_floats(scratch_floats(shape, target.blocking, most_keys))
        starts = [query_starts * heads if shared else query_starts, key_starts]
        prepare(heads, shape.width, shared, target).run(mixed, keys, shifts, totals, scratch, *starts, queries.rows)
    if not most_keys or (keys_values.counts is not None and not keys_values.counts.all()):
        keyless = np.repeat(keys_values.each_count == 0, queries.each_count)
        mixed[keyless], shifts[keyless], totals[keyless] = 0, -np.inf, 1
    return mixed, shifts + np.log2(totals)


def _as_carray(array: np.ndarray) -> np.ndarray:
    return array if array.flags.carray else array.copy()


def _checked_width(queries: np.ndarray, keys_values: np.ndarray, heads: int, shared: bool) -> int:
    if queries.dtype != np.float32 or keys_values.dtype != np.float32:
        raise ValueError(f"attention takes float32, not {queries.dtype} and {keys_values.dtype}")
    width = queries.shape[1] // heads if queries.ndim == 2 and heads > 0 else 0
    expected = (heads * width,), (width if shared else 2 * heads * width,)
    if not width or (queries.shape[1:], keys_values.shape[1:]) != expected:
        raise ValueError(f"queries {queries.shape} and keys and values {keys_values.shape} don't fit {heads} heads")
    return width
