"""Which tensors the user asked for, and how they are to be read."""

from typing import TYPE_CHECKING, Literal, NamedTuple

from fusecli.rows.padding import MaskKind, Stride

if TYPE_CHECKING:
    from fusecli.rows.table import Table

BY_POSITION = "position"  # for --on


class Selection(NamedTuple):
    """In the pairs, a feature of None stands for all."""

    features: tuple[str, ...] = ()
    layers: str = ""  # indices and slices, separated by commas
    keep: tuple[str, ...] = ()
    layouts: tuple[tuple[str | None, str], ...] = ()
    row_per_tensor: bool = False
    masks: tuple[tuple[MaskKind, str], ...] = ()  # as typed: only the file can tell if a "=" is part of a name
    strides: tuple[tuple[str | None, Stride], ...] = ()
    no_mask: bool = False
    zero_empty_rows: bool = False
    table: "Table | None" = None
    on: tuple[str, ...] = ()
    missing: Literal["error", "drop", "mask"] = "error"
    allow_mixed: bool = False
