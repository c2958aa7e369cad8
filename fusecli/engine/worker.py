"""What a block's work may do: read features onto the device, and check results on their way back."""

import math
from collections.abc import Callable, Iterable

import numpy as np

from fusecli.backends.base import Array, Lane
from fusecli.base.dtypes import BF16, F16, F32, F64, DType
from fusecli.base.errors import InputError
from fusecli.files.writer import TensorSpec, Writer
from fusecli.rows.blocks import Loader, spans_of
from fusecli.rows.feature import Feature
from fusecli.rows.steps import Steps
from fusecli.rows.zero_padding import nan_padding_choice

# The smallest magnitudes that round to infinity, the short types being reached by way of float32.
_OVERFLOWS_AT = {F16: 65520 - 2**-9, BF16: (2 - 2**-8 - 2**-24) * 2.0**127, F32: (2 - 2**-24) * 2.0**127, F64: math.inf}
_SCAN_ELEMENTS = 1 << 19

# From an index into the values' first axis to its row's label, and the steps that may have spoiled it.
Blame = Callable[[int], tuple[str, Iterable[tuple[Feature, Steps]]]]


class Worker(Loader):
    def __init__(
        self, ops: Lane, arithmetic: DType, writer: Writer, allow_nonfinite: bool, before_reading: Callable[[], None]
    ) -> None:
        super().__init__(ops, arithmetic, before_reading)
        self.writer, self._allow_nonfinite = writer, allow_nonfinite

    def checked(self, spec: TensorSpec, values: Array, blame: Blame) -> np.ndarray:
        """`values` as `spec` stores them, if it can."""
        limit = _OVERFLOWS_AT[spec.dtype]
        if math.prod(values.shape) and not (-limit < float(values.min()) and float(values.max()) < limit):
            self._judge(spec, self.ops.store(values, F64), blame)
        return self.ops.store(values, spec.dtype)

    def _judge(self, spec: TensorSpec, values: np.ndarray, blame: Blame) -> None:
        is_finite = np.isfinite(values)
        is_faulty = is_finite & (np.abs(values) >= _OVERFLOWS_AT[spec.dtype])
        if not self._allow_nonfinite:
            is_faulty |= ~is_finite
        if not is_faulty.any():
            return
        where = np.unravel_index(is_faulty.argmax(), values.shape)
        value = float(values[where])
        row, suspects = blame(int(where[0]))
        if is_finite[where]:
            cause = f"{value:.6g}, in row {row} of {spec.name}, overflows {spec.dtype.common_name}"
            raise InputError(cause, "Choose a wider --dtype.")
        largest = {}
        for feature, steps in suspects:
            size, fills_a_step = self._largest(feature, steps)
            if not math.isfinite(size):
                raise InputError(
                    f"{feature.name} holds {'NaN' if math.isnan(size) else 'infinity'} in row {row}, "
                    "which reaches the result",
                    f"{nonfinite_hint(feature)} --allow-nonfinite writes the result as it is.",
                    choices=[nan_padding_choice(feature)] if fills_a_step and feature.has_steps else (),
                )
            largest[feature.name] = size
        name = max(largest, key=largest.__getitem__)
        raise InputError(
            f"the arithmetic overflows {self.arithmetic.common_name} in row {row} of {name}, "
            f"where values reach {largest[name]:.3g}",
            "Scale the features down" + (", or use --dtype float64." if self.arithmetic == F32 else "."),
        )

    def _largest(self, feature: Feature, steps: Steps) -> tuple[float, bool]:
        """The largest magnitude, or the first that isn't finite; and whether a whole step is NaN."""
        rows, largest = self.rows(feature, steps, ends=()), 0.0
        for span in spans_of(steps, _SCAN_ELEMENTS // feature.width):
            values = self.ops.store(rows.read(span.start, span.stop).values, F64)
            largest = float(np.abs(values).max(initial=largest))
            if not math.isfinite(largest):
                return largest, bool(np.isnan(values).all(-1).any())
        return largest, False


def nonfinite_hint(feature: Feature) -> str:
    if feature.masks:
        return "Its mask counts that step as real, so make the features again or correct the mask."
    if feature.packing:
        return "That step lies within a packed row, so make the features again, or leave it out with --mask."
    return "If a tensor marks it as padding, name that with --mask or --lengths."


def row_of_step(steps: Steps, index: int) -> int:
    return int(np.searchsorted(np.cumsum(steps.each_count), index, "right"))
