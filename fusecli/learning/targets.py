"""What is to be predicted: classes, or values."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fusecli.base import limits
from fusecli.base.errors import Choice, InputError
from fusecli.base.text import listed, natural_key, shape_text
from fusecli.rows.kept import Column

_FEWEST_ROWS_PER_CLASS = 5


class Targets(NamedTuple):
    values: np.ndarray  # each row's class, (rows,); or float64 (rows, columns)
    classes: int = 0  # how many; 0 for regression
    class_names: list[str] | None = None  # unless the classes are the numbers from 0
    is_scalar: bool = False  # regression on a target of shape (rows,)
    is_float64: bool = False

    @property
    def task(self) -> str:
        return "classification" if self.classes else "regression"


def _is_regressed(is_floating_point: bool, task: str | None) -> bool:
    return is_floating_point if task is None else task == "regress"


def read_targets(columns: Sequence[Column], task: str | None) -> np.ndarray:
    """One file's, checked. Several columns are values, side by side."""
    if len(columns) == 1:
        return _read_target(columns[0], task)
    if classes := [
        one for one in columns if one.dtype.kind == "text" or not _is_regressed(one.dtype.kind == "float", task)
    ]:
        are_numbers = task is None and all(one.dtype.kind == "integer" for one in classes)
        raise InputError(
            f"--target matches {listed(one.name for one in columns)}, and {classes[0].name} would be classes",
            "Name one tensor of classes, or several of values.",
            choices=[Choice(("--task", "regress"), "they are all amounts")] if are_numbers else (),
        )
    return np.column_stack([_read_target(column, task) for column in columns])


def _read_target(column: Column, task: str | None) -> np.ndarray:
    kind, shape = column.dtype.kind, column.shape
    if kind == "unsupported" or len(shape) > (2 if _is_regressed(kind == "float", task) else 1) or 0 in shape[1:]:
        raise InputError(
            f"the target {column.name} is {column.dtype.name} {shape_text(shape)}",
            "Give classes (batch,) as integers or text, or values (batch,) or (batch, outputs) in floating point; "
            "--task regress takes integers as values.",
        )
    if kind == "text" and task == "regress":
        raise InputError(f"the target {column.name} is text, which can't be regressed", "Drop --task.")
    values, hint = column.values(), "Remove the rows without a target."
    if kind == "integer" and task is None:
        is_wrong = (values < 0) | (values.astype("f8") >= limits.CLASSES)
        hint = f"Classes are numbered from 0, below the limit of {limits.CLASSES:,}. {hint} "
        hint += "Or give --task classify if every number is a class, or --task regress if they are amounts."
    else:
        is_wrong = values == b"" if kind == "text" else ~np.isfinite(values)
    if is_wrong.any():
        where = np.unravel_index(is_wrong.argmax(), is_wrong.shape)
        raise InputError(
            f"the target {column.name} is {'empty' if kind == 'text' else values[where]} in row {where[0]}", hint
        )
    return values


def as_targets(values: np.ndarray, name: str, task: str | None) -> Targets:
    """`values` are those of all files."""
    if len(values) < 2:
        raise InputError(f"training and scoring need a row each, and the inputs have {len(values)}", "Give more rows.")
    if (values == values[0]).all():
        raise InputError(
            f"the target {name} is the same in every row, so there is nothing to predict", "Check --target."
        )
    if _is_regressed(values.dtype.kind == "f", task):
        table = values.astype("f8").reshape(len(values), -1)
        return Targets(table, is_scalar=values.ndim == 1, is_float64=values.dtype == np.float64)
    distinct, classes = np.unique(values, return_inverse=True)
    if values.dtype.kind in "biu" and distinct[0] >= 0 and int(distinct[-1]) < limits.CLASSES:
        count = int(distinct[-1]) + 1
        if task is None and values.dtype != bool and len(values) < _FEWEST_ROWS_PER_CLASS * count:
            amounts = Choice(("--task", "regress"), "they are amounts")
            raise InputError(
                f"the target {name} would give {count:,} classes for {len(values):,} rows",
                choices=[amounts, Choice(("--task", "classify"), "they really are classes")],
            )
        return Targets(values.astype("i8"), count)
    if len(distinct) > limits.CLASSES:
        cause = f"the target {name} has {len(distinct):,} classes, over the limit of {limits.CLASSES:,}"
        raise InputError(cause, "Join rare ones.")
    if values.dtype.kind != "S":
        return Targets(classes, len(distinct), [str(value).removesuffix(".0") for value in distinct])
    names = [text.decode(errors="replace") for text in distinct.tolist()]
    order = sorted(range(len(names)), key=lambda i: natural_key(names[i]))
    return Targets(np.argsort(order)[classes], len(names), [names[i] for i in order])
