"""Multi-scale aggregation."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from fusecli.aggregate.recipe import Recipe
from fusecli.backends.base import Array, Ops
from fusecli.base.dtypes import F32, F64
from fusecli.rows.padding import Padding


class Scale(Protocol):
    """A block of rows of one scale, (rows, length, units), which may be too long to hold at once."""

    length: int
    padding: Padding | None

    @property
    def spans(self) -> Sequence[slice]:
        """Pieces that cover the steps, each small enough to hold."""

    def steps(self, span: slice) -> Array:
        """(rows, span, units). With padding, the caller may write to it."""

    def step(self, index: int | np.ndarray) -> Array:
        """(rows, units): one step of each row."""


def pool(scales: Sequence[Scale], recipe: Recipe, ops: Ops) -> Array:
    """(rows, modes * units): each mode's result for all scales, then the next mode's."""
    if len(recipe.modes) == 1:
        parts = [_pool_scale(scale, recipe, ops)[0] for scale in scales]
    else:
        by_scale = [_pool_scale(scale, recipe, ops) for scale in scales]
        parts = [part for by_mode in zip(*by_scale, strict=True) for part in by_mode]
    return _join(parts, recipe, ops)


def _pool_scale(scale: Scale, recipe: Recipe, ops: Ops) -> list[Array]:
    padding = scale.padding
    reduced = _reduce(scale, recipe.reductions, ops) if recipe.reductions else {}
    count = scale.length if padding is None else np.maximum(padding.count, 1.0)[:, None]
    parts = []
    for mode in recipe.modes:
        match mode:
            case "last" | "concat" | "none":
                part = scale.step(scale.length - 1 if padding is None else padding.last)
                if recipe.bidirectional and mode == "last":
                    backward, half = scale.step(0 if padding is None else padding.first), part.shape[1] // 2
                    part = ops.concat([part[:, :half], backward[:, half:]], 1)
            case "first":
                part = scale.step(0 if padding is None else padding.first)
            case "average":
                part = _divided(reduced["sum"], count, ops)
            case "sqrt-mean":
                part = _divided(reduced["sum"], count**0.5, ops)
            case "weighted-mean":
                part = _divided(reduced["ramp"], count * (count + 1) / 2, ops)
            case _:
                part = reduced[mode]
        parts.append(part if padding is None or padding.empty_row is None else ops.fill(part, padding.count > 0, 0))
    return parts


def _divided(values: Array, divisor: float | np.ndarray, ops: Ops) -> Array:
    if isinstance(divisor, np.ndarray):
        # Counts aren't exact in the 16-bit types.
        return values / ops.from_host(divisor, values if values.itemsize > 2 else ops.cast(values[:0], F32))
    return values / divisor


def _reduce(scale: Scale, reductions: frozenset[str], ops: Ops) -> dict[str, Array]:
    """Over the real steps, in one pass: their `sum`, their `max`, and the `ramp` that weighs the kth by k."""
    totals: dict[str, Array] = {}
    seen: np.ndarray | int = 0
    for span in scale.spans:
        values, found = scale.steps(span), {}
        real = None if scale.padding is None else scale.padding.real(span)
        if "max" in reductions:
            found["max"] = ops.max(values if real is None else ops.fill(values, real, -np.inf), 1)
        if real is not None and reductions != {"max"}:
            values = ops.fill(values, real, 0)  # padding may hold NaN, which a weight of zero wouldn't stop
        if "sum" in reductions:
            found["sum"] = ops.sum_steps(values, None)
        if "ramp" in reductions:
            ranks = np.arange(span.start + 1, span.stop + 1)[None] if real is None else seen + real.cumsum(1)
            found["ramp"], seen = ops.sum_steps(values, ranks), ranks[:, -1:]
        if not totals:
            totals = found
            continue
        for name, part in found.items():
            totals[name] = ops.maximum(totals[name], part) if name == "max" else ops.cast(totals[name], F64) + part
    return totals


def stack(scales: Sequence[Scale], span: slice, recipe: Recipe, divisors: Sequence[Array] | None, ops: Ops) -> Array:
    """(rows, span, units): the scales side by side, with zeros at padding and past a scale's end."""
    parts = [_zero_padded(scale, span, ops) for scale in scales]
    if recipe.modes == ("sequence",):
        return _join(parts, recipe, ops)
    if divisors:
        parts = [part / divisor[:, None] for part, divisor in zip(parts, divisors, strict=True)]
    return ops.concat(parts, 2)


def flatten_divisors(scales: Sequence[Scale], recipe: Recipe, ops: Ops) -> list[Array] | None:
    """(rows, 1) for each scale. A flattened row is normalized over all its steps, which takes a pass of its own."""
    if recipe.modes != ("flatten",) or not (recipe.normalize or recipe.normalize_each):
        return None
    norms: list[Array] = []
    for scale in scales:
        norm = None
        for span in scale.spans:
            values = _zero_padded(scale, span, ops)
            more = _norm(values.reshape(len(values), values.shape[1] * values.shape[2]), ops)
            norm = more if norm is None else _norm(ops.cast(ops.concat([norm, more], 1), F64), ops)
        norms.append(norm)
    divisors = [_as_divisor(norm) if recipe.normalize_each else 1 for norm in norms]
    if recipe.normalize:
        whole = _norm(ops.concat([norm / divisor for norm, divisor in zip(norms, divisors, strict=True)], 1), ops)
        divisors = [divisor * _as_divisor(whole) for divisor in divisors]
    return divisors


def _zero_padded(scale: Scale, span: slice, ops: Ops) -> Array:
    inside = slice(min(span.start, scale.length), min(span.stop, scale.length))
    values = scale.steps(inside)
    if scale.padding is not None:
        values = ops.fill(values, scale.padding.real(inside), 0)
    rows, steps, units = values.shape
    missing = span.stop - span.start - steps
    return ops.concat([values, ops.zeros((rows, missing, units), values)], 1) if missing else values


def _join(parts: list[Array], recipe: Recipe, ops: Ops) -> Array:
    if recipe.normalize_each:
        parts = [part / _as_divisor(_norm(part, ops)) for part in parts]
    joined = ops.concat(parts, -1)
    return joined / _as_divisor(_norm(joined, ops)) if recipe.normalize else joined


def _norm(values: Array, ops: Ops) -> Array:
    """(..., units) -> (..., 1). Only float64 values have squares that overflow or vanish in float64."""
    if values.itemsize < 8:
        return ops.norm(values)
    peak = ops.max(abs(values), -1)[..., None]
    return peak * ops.norm(values / (peak + (peak == 0)))


def _as_divisor(norm: Array) -> Array:
    """Zeros stay zero, and a norm that overflowed gives NaN, where dividing by it would give plausible zeros."""
    return norm + (norm == 0) + norm * 0
