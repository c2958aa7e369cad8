"""Vector routines that know nothing of attention."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from fusecli.backends.compiled.ir import Function, Value

LOWEST = -3.4028234e38
# The minimax polynomial of 2^f on [-1/2, 1/2], highest power first. Its relative error is 9e-8.
_EXP2_COEFFICIENTS = (0.0013264727, 0.009671513, 0.055507336, 0.24022242, 0.693147, 1.0)
# Adding this rounds a float32 to an integer, which lands in the lowest bits of the sum.
_ROUNDER, _ROUNDER_BITS = 1.5 * 2**23, 0x4B400000
_EXPONENT_BIAS, _MANTISSA_BITS = 127, 23
_FLUSH_TO_ZERO = 0x8000
# Rounding grows with the length of a running sum, so a longer one is added up in spans.
_SPAN_TERMS = 64
# A loop's own instructions cost little on an idle core, but an eighth of a product's time beside a busy hyperthread.
_TERMS_PER_TURN = 4


def exp2(x: Value, gain_bits: int = 0) -> Value:
    """2^(x + gain_bits) for x <= 0. It is exact at integers, 0 where it underflows, and NaN at -inf."""
    rounder = _ROUNDER + _EXPONENT_BIAS + gain_bits
    rounded = x + rounder
    fraction = x - (rounded - rounder)
    power = x.like(_EXP2_COEFFICIENTS[0])
    for coefficient in _EXP2_COEFFICIENTS[1:]:
        power = power.math("fmuladd", fraction, coefficient)
    exponent = rounded.cast("bitcast", "i32").max(_ROUNDER_BITS)
    return power * exponent.apply("shl", _MANTISSA_BITS).cast("bitcast", "float")


def dot(left: Value, right: Value, length: int, lanes: int) -> Value:
    """Σ left[k] * right[k], in every lane. `length` is at least `lanes`."""
    code, size = left.code, lanes_within(length, 4 * lanes)  # several vectors, whose sums don't wait for each other
    sums = [code.constant(0, lanes=size)]
    with disjoint_pieces(code, length, size, carry=sums) as (at, unless_seen):
        sums[0] = unless_seen((left + at).load(size).math("fmuladd", (right + at).load(size), sums[0]), sums[0])
    return sum_lanes(sums[0], lanes)


def sum_lanes(total: Value, lanes: int) -> Value:
    """In each of so many lanes, which may be fewer."""
    while total.lanes > lanes:
        half = total.lanes // 2
        total = total.shuffle(total, range(half)) + total.shuffle(total, range(half, 2 * half))
    for bit in range(lanes.bit_length() - 1):
        total += total.shuffle(total, [lane ^ (1 << bit) for lane in range(lanes)])
    return total


def lanes_within(length: int, most: int) -> int:
    """The longest vector that fits both: a power of two."""
    return 1 << (min(length, most).bit_length() - 1)


class Upcoming(NamedTuple):
    """Memory that a product fetches on the side, so many floats for each that a row moves on."""

    start: Value
    floats: int


def multiply(
    rows: Sequence[Value],
    stride: int,
    panels: Sequence[Value],
    lanes: int,
    depth: Value | int,
    upcoming: Upcoming | None = None,
) -> list[Value]:
    """A block of a matrix product, in registers: Σ row[k * stride] * panel[k, :lanes], for each panel and each row."""
    if isinstance(depth, int) and depth > _SPAN_TERMS:
        return _multiply_in_spans(rows, stride, panels, lanes, depth)
    code = rows[0].code
    sums = [code.constant(0, lanes=lanes)] * (len(panels) * len(rows))

    def add_terms(first: Value, count: Value, per_turn: int) -> None:
        with code.when(count > 0, carry=sums):
            state = [first * stride, first * lanes, *sums]
            with code.loop(count, per_turn, carry=state):
                in_row, in_panel, *totals = state
                if upcoming:
                    (upcoming.start + in_row * upcoming.floats).prefetch(upcoming.floats * per_turn, level=2)
                factors, vectors = [row + in_row for row in rows], [panel + in_panel for panel in panels]
                for term in range(per_turn):
                    _add_outer_product(
                        totals, factors, term * stride, [(at + term * lanes).load(lanes) for at in vectors]
                    )
                state[:] = [(in_row + per_turn * stride).opaque(), (in_panel + per_turn * lanes).opaque(), *totals]
            sums[:] = state[2:]

    per_turn = _TERMS_PER_TURN if lanes > 4 else 1  # for SSE and NEON, LLVM would run out of registers
    unrolled = code.index(depth).apply("and", -per_turn)
    add_terms(code.index(0), unrolled, per_turn)
    if per_turn > 1 and not _divides(per_turn, depth):
        add_terms(unrolled, code.index(depth) - unrolled, 1)
    return sums


def _add_outer_product(sums: list[Value], rows: Sequence[Value], offset: int, vectors: Sequence[Value]) -> None:
    for i, row in enumerate(rows):
        factor = (row + offset).load().broadcast(vectors[0].lanes)
        for j, vector in enumerate(vectors):
            sums[j * len(rows) + i] = vector.math("fmuladd", factor, sums[j * len(rows) + i])


def _multiply_in_spans(
    rows: Sequence[Value], stride: int, panels: Sequence[Value], lanes: int, depth: int
) -> list[Value]:
    code = rows[0].code
    sums = [code.constant(0, lanes=lanes)] * (len(panels) * len(rows))
    with code.loop(depth, _SPAN_TERMS, carry=sums) as first:
        rows, panels = [row + first * stride for row in rows], [panel + first * lanes for panel in panels]
        span = multiply(rows, stride, panels, lanes, (code.index(depth) - first).min(_SPAN_TERMS))
        sums[:] = [total + part for total, part in zip(sums, span, strict=True)]
    return sums


def _divides(size: int, length: Value | int) -> bool:
    """Whether that is known before the kernel runs."""
    return isinstance(length, int) and length % size == 0


def rows_from(array: Value, stride: Value | int, first: Value, rows: int, length: Value | int) -> list[Value]:
    """Where so many rows of an array start. Those past its `length` repeat the last one."""
    if _divides(rows, length):
        return [array + first * stride + stride * row for row in range(rows)]
    last = length - 1
    return [array + (first + row).min(last) * stride for row in range(rows)]


def row_extent(starts: Value, row: Value) -> tuple[Value, Value]:
    start = (starts + row).load()
    return start, (starts + row + 1).load() - start


def transpose(lines: Sequence[Value]) -> Sequence[Value]:
    """A square of side 4 or 1."""
    if len(lines) == 1:
        return lines
    a, b, c, d = lines
    pairs = [(a.shuffle(b, half), c.shuffle(d, half)) for half in ((0, 4, 1, 5), (2, 6, 3, 7))]
    return [ab.shuffle(cd, half) for ab, cd in pairs for half in ((0, 1, 4, 5), (2, 3, 6, 7))]


@contextmanager
def pieces(code: Function, length: Value | int, size: int) -> Iterator[Value]:
    """Loops over the starts of whole pieces that cover `length`. The last steps back rather than pass the end."""
    with code.loop(length, size) as start:
        yield start if _divides(size, length) else start.min(length - size)


@contextmanager
def disjoint_pieces(
    code: Function, length: Value | int, size: int, carry: list[Value] | None = None
) -> Iterator[tuple[Value, Callable[[Value, Value], Value]]]:
    """Like `pieces`, with `unless_seen(new, old)`, which gives `old` in the lanes that the piece before covered."""
    with code.loop(length, size, carry) as wanted:
        if _divides(size, length):
            yield wanted, lambda new, _old: new
            return
        start = wanted.min(length - size)
        is_seen = code.lane_numbers(size) < (wanted - start).cast("trunc", "i32").broadcast(size)
        yield start, lambda new, old: is_seen.select(old, new)


@contextmanager
def subnormals_flushed(code: Function, triple: str) -> Iterator[None]:
    """x86 can take a hundred cycles over a subnormal result. The thread's own setting is restored afterwards."""
    if not triple.startswith("x86"):
        yield
        return
    control = code.variable("i32")
    address = control.cast("bitcast", "i8*")
    code.call("void", "llvm.x86.sse.stmxcsr", address)
    saved = control.load()
    control.store(saved.apply("or", _FLUSH_TO_ZERO))
    code.call("void", "llvm.x86.sse.ldmxcsr", address)
    yield
    control.store(saved)
    code.call("void", "llvm.x86.sse.ldmxcsr", address)
