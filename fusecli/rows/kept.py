"""Tensors that a job copies through, or takes as its target."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fusecli.base.errors import InputError
from fusecli.base.minifloats import decode
from fusecli.base.slicing import Box, boxes
from fusecli.base.text import shape_text
from fusecli.files.writer import Writer
from fusecli.rows.catalog import Catalog, Entry
from fusecli.rows.view import by_rows

_PIECE_ELEMENTS = 1 << 19


class Kept(NamedTuple):
    name: str
    copies: Sequence[Entry]  # one from each input that holds it


def choose_kept(catalog: Catalog, texts: Sequence[str], flag: str = "--keep") -> list[Kept]:
    kept: dict[str, list[Entry]] = {}
    for name in catalog.split(texts):
        found = catalog.named(name) or catalog.globbed(name)
        if not found:
            raise catalog.unknown(name, flag)
        for entry in found:
            as_name = entry.name if name == entry.name else entry.own_name
            if entry not in kept.setdefault(as_name, []):
                kept[as_name].append(entry)
    return [Kept(name, copies) for name, copies in kept.items()]


def check_kept(kept: Sequence[Kept], rows: int, flag: str = "--keep") -> None:
    for name, copies in kept:
        for entry in copies:
            dtype, shape = entry.tensor.dtype, entry.tensor.shape
            if not dtype.storage:
                raise InputError(f"{flag} can't read {name}, which is of type {dtype.name}", "Save it as numbers.")
            if shape[:1] != (rows,):
                raise InputError(
                    f"{flag} needs a value for each of the {rows} rows, but {entry.name} is {shape_text(shape)}",
                    "Name a tensor whose first axis is the batch.",
                )
            if shape != copies[0].tensor.shape:
                raise InputError(f"{name} has another shape in {entry.name}", f"Keep one alone: {flag} {entry.name}.")


def check_copies_agree(kept: Kept) -> None:
    first, *others = kept.copies
    for other in others:
        for (box, stored), (_, also_stored) in zip(_pieces(first), _pieces(other), strict=True):
            ours, theirs = decode(stored, first.tensor.dtype), decode(also_stored, other.tensor.dtype)
            if (differs := (ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs))).any():
                raise InputError(
                    f"{first.name} and {other.name} differ in row {box[0].start + differs.any((1, 2)).argmax()}",
                    "The inputs hold other rows, or the same rows in another order: bring them into one order.",
                )


def copy_kept(kept: Kept, writer: Writer) -> None:
    check_copies_agree(kept)
    view = by_rows(kept.copies[0].tensor)
    for box, stored in _pieces(kept.copies[0]):
        writer.write(kept.name, (view.rows, view.steps), box, stored)


def _pieces(entry: Entry) -> Iterator[tuple[Box, np.ndarray]]:
    view = by_rows(entry.tensor)
    for rows, steps in boxes((view.rows, view.steps), _PIECE_ELEMENTS):
        yield (rows, steps), view.read(rows, steps)
