"""Float32 linear layers whose weights are laid out once. BLAS would lay out both operands again for every block."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fusecli.backends.base import Band
from fusecli.backends.compiled.ir import Function
from fusecli.backends.compiled.kernels import Kernel, aligned_floats, compiled, host
from fusecli.backends.compiled.target import Panel
from fusecli.backends.compiled.vectors import multiply_in_spans, rows_from

_TOKENS_PER_PASS = 48  # they stay in the second-level cache while all the weights go by
_SPAN_TERMS = 256


class Packed(NamedTuple):
    weights: np.ndarray  # (inputs, outputs) of one panel after another
    table: np.ndarray  # for each panel: where its weights start, its first input, its inputs, and its first output


class CompiledLinear:
    """Gives what `by_blas` gives, and leaves to it whatever the kernel can't take."""

    def __init__(self, bands: Sequence[Band], bias: np.ndarray | None, by_blas: Callable) -> None:
        self._bands, self._by_blas = bands, by_blas
        self._outputs, self._inputs = sum(len(band.weight) for band in bands), max(band.inputs.stop for band in bands)
        self._bias = np.zeros(self._outputs, np.float32) if bias is None else np.array(bias, np.float32)

    @cached_property
    def _prepared(self) -> tuple[Kernel, Packed] | None:
        panel = (target := host()) and target.panel
        if not panel or any(len(band.weight) < panel.outputs for band in self._bands):
            return None
        return compiled(write_linear, panel), pack(self._bands, panel)

    def __call__(self, values: np.ndarray) -> np.ndarray:
        width = values.shape[-1]
        is_plain = values.dtype == np.float32 and values.flags.c_contiguous and values.flags.aligned
        if not is_plain or not values.size or width < self._inputs or not self._prepared:
            return self._by_blas(values)
        kernel, (weights, table) = self._prepared
        tokens = values.size // width
        result = aligned_floats(tokens * self._outputs)
        kernel.run(values, weights, self._bias, result, table, len(table), tokens, width, self._outputs)
        return result.reshape(*values.shape[:-1], self._outputs)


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
    arrays = dict.fromkeys(["values", "weights", "bias", "result"], "float*")
    code = Function("linear", **arrays, table="i64*", **dict.fromkeys(["panels", "tokens", "width", "outputs"], "i64"))
    values, weights, bias, result, table, panels, tokens, width, outputs = code.arguments

    with code.loop(tokens, _TOKENS_PER_PASS) as first, code.loop(panels) as number:
        at, first_input, inputs, first_output = ((table + number * 4 + column).load() for column in range(4))
        with code.loop((tokens - first).min(_TOKENS_PER_PASS), panel.tokens) as token:
            sources = rows_from(values + first_input, width, first + token, panel.tokens, tokens)
            targets = rows_from(result + first_output, outputs, first + token, panel.tokens, tokens)
            for target in targets:
                target.prefetch(panel.outputs)
            sums = multiply_in_spans(sources, 1, [weights + at], panel.outputs, inputs, _SPAN_TERMS)
            shift = (bias + first_output).load(panel.outputs)
            for target, total in zip(targets, sums, strict=True):
                target.store(total + shift)
    return code
