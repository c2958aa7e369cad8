"""The loops of the attention kernel, over rows of packed tokens."""

from typing import NamedTuple

from fusecli.backends.compiled import attention_direct as direct
from fusecli.backends.compiled.attention_tile import Tile, strip_offsets
from fusecli.backends.compiled.ir import Function, Value
from fusecli.backends.compiled.lookahead import Lookahead
from fusecli.backends.compiled.target import Blocking, Target
from fusecli.backends.compiled.vectors import pieces, row_extent, subnormals_flushed

_TOKENS_AHEAD = 8


class Shape(NamedTuple):
    """What a kernel is compiled for. Heads that share their keys come as more queries of a single head."""

    heads: int
    width: int
    shared: bool

    @property
    def key_stride(self) -> int:
        return self.width if self.shared else 2 * self.heads * self.width


class _Row(NamedTuple):
    """Where a row's first query, key, value and denominator lie."""

    queries: Value
    keys: Value
    values: Value
    shifts: Value
    totals: Value
    query_count: Value
    key_count: Value


def scratch_floats(shape: Shape, blocking: Blocking, most_keys: int) -> int:
    """A tile of queries, and after it one head's keys and values. A short row's scores take less than the tile."""
    gathered = 0 if shape.shared else 2 * most_keys * shape.width
    return blocking.strips * strip_offsets(shape.width, blocking)[-1] + gathered


def write_attention(shape: Shape, target: Target) -> Function:
    """Each query is replaced by its mixture, unless its row has no keys. The `starts` also have the last row's end."""
    heads, width, shared = shape
    arrays = dict.fromkeys(["queries", "keys_values", "shifts", "totals", "scratch"], "float*")
    code = Function(**arrays, query_starts="i64*", key_starts="i64*", rows="i64")
    queries, keys_values, shifts, totals, scratch, query_starts, key_starts, rows = code.arguments

    with subnormals_flushed(code, target.triple), code.loop(rows) as number:
        first_query, query_count = row_extent(query_starts, number)
        first_key, key_count = row_extent(key_starts, number)
        at, keys = first_query * heads, keys_values + first_key * shape.key_stride
        values = keys if shared else keys + heads * width
        row = _Row(queries + at * width, keys, values, shifts + at, totals + at, query_count, key_count)
        pairs = query_count * key_count
        with code.when(pairs > direct.MOST_PAIRS):
            _by_tiles(row, scratch, shape, target.blocking)
        with code.when(pairs > 0), code.when(pairs < direct.MOST_PAIRS + 1):
            _by_queries(row, scratch, shape, target.blocking)
    return code


def _by_queries(row: _Row, scratch: Value, shape: Shape, blocking: Blocking) -> None:
    code, (heads, width, _) = scratch.code, shape
    with code.loop(row.query_count) as query, code.loop(heads) as head:
        own = direct.Head(row.keys + head * width, row.values + head * width, row.key_count, shape.key_stride, width)
        at = query * heads + head
        shift, total = direct.attend(row.queries + at * width, own, scratch, blocking.lanes)
        (row.shifts + at).store(shift)
        (row.totals + at).store(total)


def _by_tiles(row: _Row, scratch: Value, shape: Shape, blocking: Blocking) -> None:
    """Flash attention: each tile of queries passes once over the tiles of keys, with an online softmax."""
    code, (heads, width, shared) = scratch.code, shape
    tile_queries, tile_keys = blocking.strips * blocking.lanes, blocking.tile_keys
    lookaheads = [
        Lookahead([row.keys] if shared else [row.keys, row.values], row.key_count, shape.key_stride, width),
        Lookahead([row.queries], row.query_count, heads * width, width),
    ]
    with code.loop(heads) as head:
        for lookahead in lookaheads:
            lookahead.aim_after(head, heads)
        keys, values = row.keys + head * width, row.values + head * width
        if not shared:
            into = scratch + scratch_floats(shape, blocking, most_keys=0)
            keys, values = _gathered(keys, values, row.key_count, into, shape)

        with code.loop(row.query_count, tile_queries) as query:
            tile = Tile(scratch, (row.query_count - query).min(tile_queries), heads, width, blocking, lookaheads)
            at = query * heads + head
            tile.start(row.queries + at * width)
            with code.loop(row.key_count, tile_keys) as key:
                count = (row.key_count - key).min(tile_keys)
                tile.score(keys + key * width, count)
                tile.weigh(count)
                tile.mix(values + key * width, count)
            tile.finish(row.queries + at * width, row.shifts + at, row.totals + at)


def _gathered(keys: Value, values: Value, count: Value, into: Value, shape: Shape) -> tuple[Value, Value]:
    """Copies of one head's keys and values: a whole token apart, they would crowd into a few sets of the cache."""
    code, width, stride = into.code, shape.width, shape.key_stride
    size, copies = max(floats for floats in (1, 4, 16, 32) if floats <= width), (into, into + count * width)
    with code.loop(count) as key, pieces(code, width, size) as unit:
        for source, copy in zip((keys, values), copies, strict=True):
            piece = source + (key * stride + unit)
            (piece + _TOKENS_AHEAD * stride).prefetch(size)
            (copy + (key * width + unit)).store(piece.load(size))
    return copies
