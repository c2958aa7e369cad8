"""Checks of the features' shapes that every operation needs."""

from collections.abc import Sequence

from fusecli.base.errors import InputError
from fusecli.base.text import shape_text


def check_not_hollow(name: str, shape: Sequence[int]) -> None:
    if 0 in shape[1:]:
        what = "steps" if shape[-1] else "units"
        raise InputError(f"{name} has no {what}: its shape is {shape_text(shape)}", "Leave it out with --features.")


def check_same_rows(names: Sequence[str], shapes: Sequence[Sequence[int]]) -> None:
    for name, shape in zip(names, shapes, strict=True):
        if shape[0] != shapes[0][0]:
            raise InputError(
                f"the batch sizes differ: {names[0]} has {shapes[0][0]} rows and {name} has {shape[0]}",
                "Choose tensors that belong together with --features; check --layout if the batch is another axis.",
            )
