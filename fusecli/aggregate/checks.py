"""Checks of a block's real steps, for files and for arrays in memory alike."""

from collections.abc import Callable, Sequence

import numpy as np

from fusecli.aggregate.recipe import Recipe
from fusecli.base.errors import InputError
from fusecli.base.text import listed
from fusecli.rows.padding import empty_row_error
from fusecli.rows.steps import Steps, segment_steps


def refuse_empty_rows(
    names: Sequence[str], each: Sequence[Steps], recipe: Recipe, label: Callable[[int], object]
) -> None:
    """`label` words a row of the block."""
    counts = [steps.counts for steps in each]
    if recipe.combine == "steps":
        names, counts = [listed(names)], [sum(counts)]
    skipped = 0 if recipe.modes == ("cls",) else recipe.skip + recipe.skip_last
    for name, count in zip(names, counts, strict=True):
        if each[0].rows and (count <= skipped if isinstance(count, int) else count.min() <= skipped):
            flags = [f"{flag} {n}" for flag, n in (("--skip", recipe.skip), ("--skip-last", recipe.skip_last)) if n]
            after = f" after {' and '.join(flags)}" if skipped else ""
            raise empty_row_error(label(int(np.argmax(count <= skipped))), f"step in {name}{after}")


def split_segments(
    each: Sequence[Steps], segments: np.ndarray, stored_counts: np.ndarray, recipe: Recipe
) -> tuple[list[Steps], np.ndarray, np.ndarray]:
    """Each scale's steps with a row for each segment, and those rows' rows and ids. Steps are skipped first."""
    if not all(each[0].same_as(steps) for steps in each):
        raise InputError(
            "segments need scales with the same real steps, but their padding differs", "Pool them one by one."
        )
    trimmed = each[0].between(recipe.skip, each[0].counts - recipe.skip_last)
    steps, rows, ids = segment_steps(trimmed, segments, stored_counts)
    return [steps.stored_in(np.asarray(own.stored_rows)[rows]) for own in each], rows, ids


def whole_numbers(values: np.ndarray, name: str) -> np.ndarray:
    """Segment ids, in which NaN stands for none, as pandas makes of a tokenizer's None."""
    if values.dtype.kind == "f":
        values = np.nan_to_num(values, nan=-1, posinf=0.5, neginf=0.5)
        if (values != np.floor(values)).any():
            raise InputError(
                f"{name} holds fractions, which can't be the ids of segments", "Give an integer for each step."
            )
    return values.astype("i8")
