"""The shapes that the fusions accept."""

from collections.abc import Callable, Sequence

import numpy as np

from fusecli.base.errors import FusecliError, InputError
from fusecli.base.text import listed, shape_text
from fusecli.rows.feature import check_no_empty_axis
from fusecli.rows.padding import empty_row_error
from fusecli.rows.steps import Steps

ORDER_HINT = "Give --features in the order that the model was trained with. Check --layout if a width is another axis."


def _described(names: Sequence[str], shapes: Sequence[Sequence[int]]) -> str:
    return listed(f"{name} is {shape_text(shape)}" for name, shape in zip(names, shapes, strict=True))


def check_shapes(names: Sequence[str], shapes: Sequence[Sequence[int]], token_by_token: bool = False) -> None:
    ranks = {len(shape) for shape in shapes}
    if not (ranks <= {2, 3} or ranks == {4}):
        raise InputError(
            f"features must be all 4-D, or 2-D and 3-D, but {_described(names, shapes)}",
            "Choose others with --features; for CNN maps, give --layout FEATURE=channels-first.",
        )
    for name, shape in zip(names, shapes, strict=True):
        check_no_empty_axis(name, shape)
    if ranks == {4} and len({shape[1] for shape in shapes}) > 1:
        raise InputError(
            f"4-D features (batch, time, tokens, width) must agree in time, but {_described(names, shapes)}",
            "If they are CNN maps, give --layout channels-first or channels-last.",
        )
    if token_by_token and len({tuple(shape[1:-1]) for shape in shapes}) > 1:
        raise unequal_tokens_error(_described(names, shapes))


def unequal_tokens_error(how: str) -> InputError:
    return InputError(
        f"concat and MLP fusion work token by token, so features must agree in their tokens, but {how}",
        "Pool each feature first, or use attention.",
    )


def check_heads(hidden: int, heads: int, error: type[FusecliError] = InputError) -> None:
    if heads < 1 or hidden % heads:
        fitting = listed(count for count in range(1, min(hidden, 64) + 1) if hidden % count == 0)
        raise error(f"the hidden width {hidden} isn't divisible by {heads} heads", f"--heads can be {fitting}.")


def check_widths(names: Sequence[str], widths: Sequence[int], expected: Sequence[int]) -> None:
    if tuple(widths) != tuple(expected):
        given = listed(f"{name} ({width})" for name, width in zip(names, widths, strict=True))
        cause = f"the weights take features of widths {listed(expected)}, in that order, but these are {given}"
        raise InputError(cause, ORDER_HINT)


def refuse_rows_without_keys(keys: Sequence[Steps], names: Sequence[str], label: Callable[[int], object]) -> None:
    """`label` words a row of the block."""
    if all(steps.first_empty_row is not None for steps in keys):
        counts = np.sum([steps.each_count for steps in keys], 0)
        if not counts.all():
            raise empty_row_error(label(int(counts.argmin())), f"key in {listed(names)}")
