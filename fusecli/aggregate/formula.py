"""Multi-scale aggregation of a block of rows. `most_steps` is how many steps may be read at once."""

from collections.abc import Callable, Iterable, Sequence

from fusecli.aggregate.modes import POOLINGS, Scale, both_directions, last
from fusecli.aggregate.recipe import Recipe
from fusecli.aggregate.totals import Totals
from fusecli.backends.base import Array, Ops, Tokens
from fusecli.backends.tokens import for_each_step
from fusecli.base.dtypes import F32, F64
from fusecli.base.errors import InputError
from fusecli.base.slicing import cut
from fusecli.rows.blocks import Rows, as_tokens, rows_end_to_end, spans_of
from fusecli.rows.steps import PerRow, steps_in_any


def combine_steps(
    scales: Sequence[Rows], stored_counts: Callable[[], Sequence[PerRow]], recipe: Recipe, ops: Ops
) -> Sequence[Rows]:
    """The scales as the modes see them: truncated, and made into one where that happens step by step."""
    if width := recipe.truncate:
        scales = [scale.mapped(lambda values: values[..., :width], min(width, scale.width)) for scale in scales]
    if recipe.combine == "steps":
        return [rows_end_to_end(scales, stored_counts(), ops)]
    if not recipe.mixes_steps:
        return scales
    if not all(scales[0].steps.same_as(scale.steps) for scale in scales):
        raise InputError(
            f"--mode {','.join(recipe.modes)} needs the scales mixed step by step, but their lengths or padding differ",
            "Use --combine concat or a mode such as average, for which each scale can be pooled before they are mixed.",
        )

    def read_mixed(first: PerRow, stop: PerRow) -> Tokens:
        tokens = scales[0].read(first, stop)
        parts = (tokens.values if i == 0 else scale.read(first, stop).values for i, scale in enumerate(scales))
        return tokens.holding(_mix(parts, recipe.mixing_weights(len(scales))))

    return [Rows(scales[0].steps, scales[0].width, read_mixed)]


def pool(unskipped: Sequence[Rows], recipe: Recipe, most_steps: int, ops: Ops) -> Array:
    """(rows, modes * units): each mode's result for all scales, then the next mode's. Stacked, (rows, scales, ...)."""
    scales = [
        Scale(rows.trimmed(recipe.skip, recipe.skip_last), rows, Totals(recipe.totals, ops)) for rows in unskipped
    ]
    if recipe.totals:
        _gather_totals(scales, most_steps)
    by_mode = []
    for mode in recipe.modes:
        function = _pooling_of(mode, recipe)
        parts = [function(scale, ops) for scale in scales]
        if recipe.normalize_each:
            parts = [_unit_length(part, ops) for part in parts]
        if recipe.mixes and not recipe.mixes_steps:
            parts = [_mix(parts, recipe.mixing_weights(len(parts)))]
        by_mode.append(parts)
    if recipe.combine == "stack":
        joined = ops.concat([ops.concat(parts, 1)[:, None] for parts in zip(*by_mode, strict=True)], 1)
    else:
        joined = ops.concat([part for parts in by_mode for part in parts], 1)
    return _unit_length(joined, ops) if recipe.normalize else joined


def _pooling_of(mode: str, recipe: Recipe) -> Callable[[Scale, Ops], Array]:
    if mode == "none":  # a pooled scale is read as rows of one step
        return last
    return both_directions if recipe.bidirectional and mode == "last" else POOLINGS[mode].pool


def _gather_totals(scales: Sequence[Scale], most_steps: int) -> None:
    """All scales take a span before the next is read, since layers that are stored side by side share their reads."""
    all_steps = [scale.rows.steps for scale in scales]
    longest = max([steps.longest for steps in all_steps])
    fits = max([steps.total for steps in all_steps]) <= most_steps
    for span in [slice(0, longest)] if fits else cut(longest, most_steps // all_steps[0].rows):
        for scale in scales:
            if span.start == 0 or span.start < scale.rows.steps.longest:
                scale.totals.add(scale.rows.read(span.start, span.stop), span)


def side_by_side(unskipped: Sequence[Rows], recipe: Recipe, most_steps: int, ops: Ops) -> Rows:
    """For `sequence` and `flatten`: at each step that is real in any scale, all scales, with zeros where one isn't."""
    scales = [rows.trimmed(recipe.skip, recipe.skip_last) for rows in unskipped]
    steps = steps_in_any([scale.steps for scale in scales])
    is_flat = recipe.modes == ("flatten",)
    divisors = None
    if is_flat and (recipe.normalize or recipe.normalize_each):
        divisors = _flat_divisors(scales, recipe, most_steps, ops)

    def read(first: PerRow, stop: PerRow) -> Tokens:
        wanted = steps.between(first, stop)
        parts = [
            scale.read(first, stop) if scale.steps.same_as(steps) else as_tokens(scale.at(wanted, ops), wanted)
            for scale in scales
        ]
        values = [part.values for part in parts]
        if divisors:
            values = [part.values / for_each_step(one, part, ops) for part, one in zip(parts, divisors, strict=True)]
        elif recipe.normalize_each:
            values = [_unit_length(part, ops) for part in values]
        joined = ops.concat(values, -1)
        return parts[0].holding(_unit_length(joined, ops) if recipe.normalize and not is_flat else joined)

    return Rows(steps, sum(scale.width for scale in scales), read)


def _flat_divisors(scales: Sequence[Rows], recipe: Recipe, most_steps: int, ops: Ops) -> list[Array]:
    """(rows, 1) for each scale. A flattened row is normalized over all its steps, which takes a pass of its own."""
    norms = []
    for scale in scales:
        by_span = [_row_norms(scale.read(span.start, span.stop), ops) for span in spans_of(scale.steps, most_steps)]
        norms.append(_norm(ops.concat(by_span, 1), ops))
    divisors = [_as_divisor(norm) if recipe.normalize_each else 1 for norm in norms]
    if recipe.normalize:
        whole = _norm(ops.concat([norm / divisor for norm, divisor in zip(norms, divisors, strict=True)], 1), ops)
        divisors = [divisor * _as_divisor(whole) for divisor in divisors]
    return divisors


def _row_norms(tokens: Tokens, ops: Ops) -> Array:
    by_step = _norm(tokens.values, ops)
    if tokens.counts is None:
        return _norm(by_step[..., 0], ops)
    peak = _as_divisor(ops.fill_unless(ops.max_steps(tokens.holding(by_step)), tokens.counts > 0, 0))
    shares = ops.cast(by_step / for_each_step(peak, tokens, ops), F64)
    squares = ops.sum_steps(tokens.holding(shares * shares))
    norms = peak * (squares + (squares == 0)) ** 0.5 * (squares > 0)
    return ops.cast(norms, F64 if by_step.itemsize == 8 else F32)


def _mix(parts: Iterable[Array], weights: Sequence[float]) -> Array:
    total = None
    for part, weight in zip(parts, weights, strict=True):
        total = part * weight if total is None else total + part * weight
    return total


def _unit_length(values: Array, ops: Ops) -> Array:
    return values / _as_divisor(_norm(values, ops))


def _norm(values: Array, ops: Ops) -> Array:
    """(..., units) -> (..., 1). Only float64 values have squares that overflow or vanish in float64."""
    if values.itemsize < 8:
        return ops.norm(values)
    peak = ops.max(abs(values), -1)[..., None]
    return peak * ops.norm(values / (peak + (peak == 0)))


def _as_divisor(norm: Array) -> Array:
    never_zero = norm + (norm == 0)  # so that zeros stay zero
    nan_if_infinite = norm * 0  # since dividing by a norm that overflowed would give plausible zeros
    return never_zero + nan_if_infinite
