"""What a block's work may do: read features onto the device, and write checked results."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from fusecli.backends.base import Array, Lane
from fusecli.base.dtypes import BF16, F16, F32, F64, DType
from fusecli.base.errors import InputError
from fusecli.base.minifloats import decode
from fusecli.base.slicing import Box, cut
from fusecli.files.writer import TensorSpec, Writer
from fusecli.rows.feature import Feature

# The smallest magnitudes that round to infinity, the short types being reached by way of float32.
_OVERFLOWS_AT = {F16: 65520 - 2**-9, BF16: (2 - 2**-8 - 2**-24) * 2.0**127, F32: (2 - 2**-24) * 2.0**127, F64: math.inf}
_SCAN_ELEMENTS = 1 << 19

Suspects = Callable[[int], Sequence[Feature]]  # the features that may have spoiled a row of the result


class Worker:
    def __init__(
        self, ops: Lane, arithmetic: DType, writer: Writer, allow_nonfinite: bool, on_read: Callable[[int], None]
    ) -> None:
        self.ops, self.writer = ops, writer
        self._arithmetic, self._allow_nonfinite, self._on_read = arithmetic, allow_nonfinite, on_read

    def read(self, feature: Feature, rows: slice, steps: slice) -> Array:
        return self._load(feature, feature.view.read(rows, steps, self.ops.allocate))

    def pick(self, feature: Feature, rows: slice, index: int | np.ndarray) -> Array:
        return self._load(feature, feature.view.pick(rows, index, self.ops.allocate))

    def _load(self, feature: Feature, stored: np.ndarray) -> Array:
        self._on_read(stored.size)
        return self.ops.load(stored, feature.entry.tensor.dtype, self._arithmetic)

    def write(self, spec: TensorSpec, shape: Sequence[int], box: Box, values: Array, suspects: Suspects) -> None:
        """Write `values` to one box of `spec`, seen as `shape`, whose first axis is the features' rows."""
        limit = _OVERFLOWS_AT[spec.dtype]
        if not (-limit < float(values.min()) and float(values.max()) < limit):
            self._judge(spec, self.ops.store(values, F64), box[0].start, suspects)
        self.writer.write(spec.name, shape, box, self.ops.store(values, spec.dtype))

    def _judge(self, spec: TensorSpec, values: np.ndarray, first_row: int, suspects: Suspects) -> None:
        finite = np.isfinite(values)
        faulty = (np.abs(values) >= _OVERFLOWS_AT[spec.dtype]) & finite | (~finite & (not self._allow_nonfinite))
        if not faulty.any():
            return
        where = np.unravel_index(faulty.argmax(), values.shape)
        value = float(values[where])
        features = suspects(row := first_row + int(where[0]))
        label = features[0].row_label(row)
        if finite[where]:
            raise InputError(
                f"{value:.6g}, in row {label} of {spec.name}, overflows {spec.dtype.common_name}",
                "Choose a wider --dtype.",
            )
        for feature in features:
            if found := _nonfinite_in_row(feature, row):
                raise InputError(
                    f"{feature.name} holds {found} in row {label}, which reaches the result",
                    "If that is padding, give its mask (--mask, --lengths); "
                    "--allow-nonfinite writes the result as it is.",
                )
        raise InputError(
            f"the arithmetic overflows {self._arithmetic.common_name} in row {label} of "
            + " and ".join(feature.name for feature in features[:3]),
            "Scale the features down" + (", or use --dtype float64." if self._arithmetic == F32 else "."),
        )


def _nonfinite_in_row(feature: Feature, row: int) -> str | None:
    rows = slice(row, row + 1)
    for steps in cut(feature.view.steps, _SCAN_ELEMENTS // feature.view.units):
        values = decode(feature.view.read(rows, steps), feature.entry.tensor.dtype)[feature.real(rows, steps)]
        if not np.isfinite(values).all():
            return "NaN" if np.isnan(values).any() else "infinity"
    return None
