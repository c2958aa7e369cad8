"""Stopping on rows that were padded with zeros and saved without a mask.

A model hardly ever gives a step that is exactly zero, so one at a row's end is taken as a sign. It is looked for in
the steps that a job reads anyway.
"""

from typing import Literal

import numpy as np

from fusecli.base.errors import Choice, InputError
from fusecli.base.minifloats import decode
from fusecli.base.slicing import cut, starts_of
from fusecli.rows.feature import Feature
from fusecli.rows.steps import Steps, as_array

Ends = tuple[Literal["begins", "ends"], ...]
BOTH_ENDS: Ends = ("begins", "ends")
_NARROWEST = 4  # narrower steps are zero by chance
_SCAN_ELEMENTS = 1 << 19


def may_hide_padding(feature: Feature) -> bool:
    if feature.masks or feature.is_unpadded or feature.packing or feature.width < _NARROWEST:
        return False
    is_map = feature.axes.count("T") > 1  # whose corners are often zero after a ReLU
    return feature.has_steps and not is_map


def watch_for_zeros(feature: Feature, steps: Steps, stored: np.ndarray, ends: Ends) -> None:
    """`stored` is what was read of `steps`."""
    if not ends or not steps.total or not may_hide_padding(feature):
        return
    rows: slice | np.ndarray = slice(None)
    if stored.ndim == 3:
        outer = stored[:, :: stored.shape[1] - 1 or 1]
    else:
        rows, counts = np.flatnonzero(steps.each_count), steps.each_count
        outer = stored[np.column_stack([starts_of(counts), np.cumsum(counts) - 1])[rows]]
    first_units = decode(outer[..., 0], dtype := feature.reader.dtype)
    if np.count_nonzero(first_units) == first_units.size:
        return
    if (is_suspect := ~decode(outer, dtype).any(2).all(1)).any():
        first, stop = steps.bounds()
        is_at_an_end = (first == 0) | (stop == feature.reader.all_steps(steps.stored_rows).counts)
        refuse_zero_ends(feature, as_array(steps.stored_rows)[rows][is_suspect & is_at_an_end[rows]], ends)


def refuse_zero_ends(feature: Feature, stored_rows: np.ndarray, ends: Ends = BOTH_ENDS) -> None:
    if not may_hide_padding(feature) or not len(stored_rows):
        return
    whole = feature.reader.all_steps(stored_rows)
    for end in ends:
        outermost = whole.between(0, 1) if end == "begins" else whole.between(whole.counts - 1, whole.counts)
        is_zero = ~_holds_values(feature, outermost) & (whole.each_count > 1)
        suspects = stored_rows[is_zero]
        for some in cut(len(suspects), _SCAN_ELEMENTS // feature.row_elements):
            if (is_padded := _holds_values(feature, feature.reader.all_steps(suspects[some]))).any():
                raise _zeros_error(feature, int(suspects[some][is_padded.argmax()]), end)


def _holds_values(feature: Feature, steps: Steps) -> np.ndarray:
    """Whether each row has anything but zeros at `steps`."""
    found = np.zeros(steps.rows, bool)
    for span in cut(steps.longest, _SCAN_ELEMENTS // (steps.rows * feature.width)):
        some = steps.between(span.start, span.stop)
        nonzero = decode(feature.reader.read(some), feature.reader.dtype).any(-1).ravel()
        found[np.repeat(np.arange(steps.rows), some.each_count)[nonzero]] = True
    return found


def refuse_nan_ends(feature: Feature, stored_rows: np.ndarray) -> None:
    """A run needn't look, since it stops anyway where NaN reaches its result."""
    if feature.masks or feature.is_unpadded or feature.packing or not feature.has_steps:
        return
    whole = feature.reader.all_steps(stored_rows)
    for outermost in (whole.between(0, 1), whole.between(whole.counts - 1, whole.counts)):
        if np.isnan(decode(feature.reader.read(outermost), feature.reader.dtype)).all(-1).any():
            raise InputError(f"a row of {feature.name} begins or ends with NaN", choices=[nan_padding_choice(feature)])


def nan_padding_choice(feature: Feature) -> Choice:
    return Choice(_pad_value_flags(feature, "nan"), "steps of NaN are padding")


def _pad_value_flags(feature: Feature, value: str) -> tuple[str, str]:
    return "--pad-value", value if feature.is_alone else f"{feature.name_in_flags}={value}"


def _zeros_error(feature: Feature, row: int, end: str) -> InputError:
    return InputError(
        f"row {feature.row_label(row)} of {feature.name} {end} with a step of zeros, and no mask says what is padding",
        "If a tensor marks the padding, name it with --mask or --lengths.",
        choices=[Choice(_pad_value_flags(feature, "0"), "steps of zeros are padding"), feature.no_padding_choice()],
    )
