"""Float32 linear layers whose weights are laid out once. BLAS would lay out both operands again for every block."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fusecli.backends.base import NORM_EPSILON, Band, Norm
from fusecli.backends.compiled.ir import Function, Value
from fusecli.backends.compiled.kernels import Kernel, aligned_floats, compiled, host
from fusecli.backends.compiled.target import Panel
from fusecli.backends.compiled.vectors import Upcoming, disjoint_pieces, multiply, sum_lanes

_TOKENS_PER_PASS = 48  # they stay in the second-level cache while all the weights go by
_SPAN_TERMS = 256


class Packed(NamedTuple):
    weights: np.ndarray  # (inputs, outputs) of one panel after another
    table: np.ndarray  # for each panel: where its weights start, its first input, its inputs, and its first output


class CompiledLinear:
    """Gives what `by_blas` gives, and leaves to it whatever the kernel can't take."""

    def __init__(self, bands: Sequence[Band], bias: np.ndarray | None, norm: Norm | None, by_blas: Callable) -> None:
        self._bands, self._bias, self._norm, self._by_blas = bands, bias, norm, by_blas

    @cached_property
    def _layer(self) -> "_PackedLayer | None":
        """Made on first use, since it waits for the compiler."""
        return _packed_layer(self._bands, self._bias, self._norm)

    def __call__(self, values: np.ndarray) -> np.ndarray:
        if _is_plain(values) and self._layer and values.shape[-1] >= self._layer.inputs:
            return self._layer(values)
        return self._by_blas(values)


def transposed_linear(values: np.ndarray, weight: np.ndarray, bias: np.ndarray | None, by_blas: Callable) -> np.ndarray:
    """For weights that are too large to hold twice. (W Xᵀ)ᵀ is X Wᵀ, so the tokens are laid out instead."""
    layer = _is_plain(weight) and _packed_layer([Band(values.reshape(-1, weight.shape[1]), 0)], None, None)
    if not layer:
        return by_blas(values)
    result = np.ascontiguousarray(layer(weight).T)
    if bias is not None:
        result += bias
    return result.reshape(*values.shape[:-1], len(weight))


def _is_plain(values: np.ndarray) -> bool:
    return values.dtype == np.float32 and values.flags.carray and values.size > 0


class _PackedLayer(NamedTuple):
    kernel: Kernel
    inputs: int
    outputs: int

    def __call__(self, values: np.ndarray) -> np.ndarray:
        *tokens, width = values.shape
        result = aligned_floats(*tokens, self.outputs)
        self.kernel.run(values, result, values.size // width, width)
        return result


def _packed_layer(bands: Sequence[Band], bias: np.ndarray | None, norm: Norm | None) -> _PackedLayer | None:
    panel = (target := host()) and target.panel
    if not panel or any(len(band.weight) < panel.outputs for band in bands):
        return None
    weights, table = pack(bands, panel)
    outputs = sum(len(band.weight) for band in bands)
    by_output = aligned_floats(3, outputs)
    by_output[0] = 0 if bias is None else bias
    by_output[1:] = (norm and norm.gain_and_shift) or [[1], [0]]
    kernel = compiled(write_linear, panel).given(
        weights, by_output, table, len(table), outputs, norm.hidden if norm else 0
    )
    return _PackedLayer(kernel, max(band.inputs.stop for band in bands), outputs)


def pack(bands: Sequence[Band], panel: Panel) -> Packed:
    """A band's last panel steps back rather than pass its end."""
    parts, table, filled, first_output = [], [], 0, 0
    for weight, first_input in bands:
        for start in (min(at, len(weight) - panel.outputs) for at in range(0, len(weight), panel.outputs)):
            parts.append(weight[start : start + panel.outputs].T)
            table.append((filled, first_input, weight.shape[1], first_output + start))
            filled += parts[-1].size
        first_output += len(weight)
    weights = aligned_floats(filled)
    for part, (at, *_) in zip(parts, table, strict=True):
        weights[at : at + part.size].reshape(part.shape)[:] = part
    return Packed(weights, np.array(table, np.int64))


def write_linear(panel: Panel) -> Function:
    """`by_output` is (3, outputs): the bias, and the norm's gain and shift. `hidden` is 0 if no norm follows."""
    layer = {
        "weights": "float*",
        "by_output": "float*",
        "table": "i64*",
        "panels": "i64",
        "outputs": "i64",
        "hidden": "i64",
    }
    code = Function(**layer, values="float*", result="float*", tokens="i64", width="i64")
    weights, bias, table, panels, outputs, hidden, values, result, tokens, width = code.arguments

    with code.loop(tokens, _TOKENS_PER_PASS) as first:
        count = (tokens - first).min(_TOKENS_PER_PASS)
        # The last tile steps back rather than pass the end. If there is no room for that, it repeats its last token.
        last_tile, in_tile = (count - panel.tokens).max(0), [(count - 1).min(token) for token in range(panel.tokens)]
        source_offsets, target_offsets = ([token * stride for token in in_tile] for stride in (width, outputs))
        with code.loop(panels) as number:
            at, first_input, inputs, first_output = ((table + number * 4 + column).load() for column in range(4))
            next_panel, next_tokens = weights + (at + inputs * panel.outputs), values + (first + count) * width
            upcoming = (number < panels - 1).select(next_panel, next_tokens)
            with code.loop(count, panel.tokens) as wanted:
                token = first + wanted.min(last_tile)
                source, target = values + (token * width + first_input), result + (token * outputs + first_output)
                sources, targets = [source + to for to in source_offsets], [target + to for to in target_offsets]
                _write_tile(
                    sources, inputs, weights + at, bias + first_output, targets, upcoming + wanted * inputs, panel
                )
        with code.when(hidden > 0), code.loop(count) as token:
            _normalise(result + (first + token) * outputs, outputs, hidden, bias + outputs, panel.outputs)
    return code


def _write_tile(
    sources: Sequence[Value],
    inputs: Value,
    weights: Value,
    bias: Value,
    targets: Sequence[Value],
    upcoming: Value,
    panel: Panel,
) -> None:
    """One panel of outputs for a few tokens. The spans are added up in the result, since the registers are full."""
    for target in targets:
        target.prefetch(panel.outputs)
    with inputs.code.loop(inputs, _SPAN_TERMS) as first:
        rows, share = [source + first for source in sources], Upcoming(upcoming + first * panel.tokens, panel.tokens)
        terms = (inputs - first).min(_SPAN_TERMS)
        sums = multiply(rows, 1, [weights + first * panel.outputs], panel.outputs, terms, share)
        earlier = [(first > 0).select(target, bias).load(panel.outputs) for target in targets]
        for target, total, so_far in zip(targets, sums, earlier, strict=True):
            target.store(total + so_far)


def _normalise(token: Value, width: Value, hidden: Value, gain_and_shift: Value, lanes: int) -> None:
    """In place, while the token is still in the cache."""
    code = token.code
    squares = [code.constant(0, lanes=lanes)]
    with disjoint_pieces(code, width, lanes, carry=squares) as (at, unless_seen):
        piece = (token + at).load(lanes)
        squares[0] = unless_seen(piece.math("fmuladd", piece, squares[0]), squares[0])
    variance = sum_lanes(squares[0], 4).apply("div", hidden.cast("sitofp", "float").broadcast(4))
    nan_if_infinite = variance * 0.0
    scale = (variance.like(1).apply("div", (variance + NORM_EPSILON).math("sqrt")) + nan_if_infinite).repeat(lanes // 4)

    def normalised(at: Value) -> Value:
        piece, gain, shift = ((start + at).load(lanes) for start in (token, gain_and_shift, gain_and_shift + width))
        return (piece * scale).math("fmuladd", gain, shift)

    # The last piece may overlap the one before, so it is made first. A masked store would be very slow on Zen 3.
    last = width - lanes
    last_piece = normalised(last)
    with code.when(last > 0), code.loop(last, lanes) as at:
        (token + at).store(normalised(at))
    (token + last).store(last_piece)
