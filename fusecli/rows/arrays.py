"""Taking a caller's masks, whatever kind of array they are."""

from typing import Any

import numpy as np

from fusecli.base.errors import InputError, UsageError
from fusecli.base.text import shape_text
from fusecli.rows.padding import squeezed


def to_host(values: Any, name: str, shape: tuple[int, ...], owner: str, hint: str = "") -> np.ndarray:
    """`values` as a NumPy array, which must have `shape`."""
    if not isinstance(values, np.ndarray) and hasattr(values, "detach"):
        values = values.detach().cpu()
        values = values.float() if values.is_floating_point() and values.itemsize < 4 else values
        values = values.numpy()
    values = np.asarray(values)
    values = values.reshape(squeezed(values.shape, shape))
    if values.ndim != len(shape) or any(want not in (-1, have) for want, have in zip(shape, values.shape, strict=True)):
        raise InputError(
            f"{name} is {shape_text(values.shape)}, but {owner} needs {shape_text(shape).replace('-1', 'time')}",
            hint or "A mask has its feature's shape without the last axis, and lengths have a number for each row.",
        )
    return values


def zeroes_empty_rows(empty_rows: str) -> bool:
    if empty_rows not in ("error", "zero"):
        raise UsageError(f"empty_rows can't be {empty_rows!r}", 'Give "error" or "zero".')
    return empty_rows == "zero"
