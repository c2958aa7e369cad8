"""The loops of the attention kernel, over rows of packed tokens."""

from typing import NamedTuple

from fusecli.backends.compiled.attention_tile import Tile, strip_offsets
from fusecli.backends.compiled.ir import Function, Value
from fusecli.backends.compiled.target import Blocking, Target
from fusecli.backends.compiled.vectors import pieces, row_extent, subnormals_flushed

_TOKENS_AHEAD = 8


class Shape(NamedTuple):
    """What a kernel is compiled for. Heads that share their keys come as more queries of a single head."""

    heads: int
    width: int
    shared: bool


def scratch_floats(shape: Shape, blocking: Blocking, most_keys: int) -> int:
    """A tile of queries, and after it one head's keys and values."""
    gathered = 0 if shape.shared else 2 * most_keys * shape.width
    return blocking.strips * strip_offsets(shape.width, blocking)[-1] + gathered


def write_attention(shape: Shape, target: Target) -> Function:
    """The `starts` have an entry for each row and one for the end. A row with no keys is left unwritten."""
    heads, width, blocking = shape.heads, shape.width, target.blocking
    tile_queries, tile_keys = blocking.strips * blocking.lanes, blocking.tile_keys
    arrays = dict.fromkeys(["queries", "keys_values", "mixed", "shifts", "totals", "scratch"], "float*")
    code = Function("attend", **arrays, query_starts="i64*", key_starts="i64*", rows="i64")
    queries, keys_values, mixed, shifts, totals, scratch, query_starts, key_starts, rows = code.arguments

    with subnormals_flushed(code, target.triple), code.loop(rows) as row:
        first_query, query_count = row_extent(query_starts, row)
        first_key, key_count = row_extent(key_starts, row)
        with code.when(query_count.min(key_count) > 0), code.loop(heads) as head:
            if shape.shared:
                keys = values = keys_values + first_key * width
            else:
                keys = scratch + scratch_floats(shape, blocking, most_keys=0)
                values = keys + key_count * width
                _gather(keys_values + (first_key * (2 * heads) + head) * width, key_count, keys, values, shape)

            # Flash attention: each tile of queries passes once over the tiles of keys, with an online softmax.
            with code.loop(query_count, tile_queries) as query:
                tile = Tile(scratch, (query_count - query).min(tile_queries), heads, width, blocking)
                at = (first_query + query) * heads + head
                tile.start(queries + at * width)
                with code.loop(key_count, tile_keys) as key:
                    count = (key_count - key).min(tile_keys)
                    tile.score(keys + key * width, count)
                    tile.weigh(count, upcoming=values + key * width)
                    tile.mix(values + key * width, count)
                tile.finish(mixed + at * width, shifts + at, totals + at)
    return code


def _gather(source: Value, key_count: Value, keys: Value, values: Value, shape: Shape) -> None:
    """Copy one head's keys and values together: a whole token apart, they would crowd into a few sets of the cache."""
    heads, width, _ = shape
    size = max(floats for floats in (1, 4, 16, 32) if floats <= width)
    with source.code.loop(key_count) as key, pieces(source.code, width, size) as unit:
        token, at = source + (key * (2 * heads * width) + unit), key * width + unit
        for target, piece in ((keys, token), (values, token + heads * width)):
            (piece + _TOKENS_AHEAD * 2 * heads * width).prefetch(size)
            (target + at).store(piece.load(size))
