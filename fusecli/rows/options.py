"""What the user asked for, as far as it is the same for every operation."""

from typing import NamedTuple

from fusecli.base.dtypes import DType
from fusecli.rows.padding import MaskKind

LAYOUTS = ("batch-first", "time-first", "channels-first", "channels-last")


class Selection(NamedTuple):
    """Which tensors to read, and how. In the pairs, a feature of None stands for all."""

    features: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()
    layouts: tuple[tuple[str | None, str], ...] = ()
    masks: tuple[tuple[MaskKind, str], ...] = ()  # as typed: only the file can tell if a "=" is part of a name
    strides: tuple[tuple[str | None, int], ...] = ()
    no_mask: bool = False
    zero_empty_rows: bool = False


class OutputOptions(NamedTuple):
    name: str | None = None
    dtype: DType | None = None
    allow_nonfinite: bool = False
    force: bool = False
    dry_run: bool = False
    resume: bool = False
