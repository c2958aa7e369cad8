"""fusecli diff"""

import math
from contextlib import ExitStack
from typing import Annotated

import typer

from fusecli.base.errors import FusecliError, UsageError
from fusecli.base.text import counted, listed, shape_text
from fusecli.cli.console import Cell, Printer, print_json, show_error
from fusecli.cli.options import Json, Texts, option, split_names
from fusecli.cli.report import shortened
from fusecli.rows.difference import Comparison, Difference, compare
from fusecli.rows.table import open_any

EXAMPLE = "fusecli diff ours.safetensors theirs.npy --tolerance 1e-4"
_UNREADABLE = 2


def command(
    first: Annotated[str, typer.Argument(metavar="A", help="A file of tensors in any format, or a CSV table.")],
    second: Annotated[str, typer.Argument(metavar="B", help="Another.")],
    tolerance: Annotated[
        float,
        option("Comparison", "--tolerance", metavar="X", help="For the largest difference over the largest value."),
    ] = 1e-5,
    on: Annotated[
        Texts, option("Comparison", "--on", metavar="NAME[,NAME]", help="Match the rows by these ids.")
    ] = None,
    as_json: Json = False,
) -> int:
    """Compare two files' tensors. The exit status is 0 if they agree, 1 if not, and 2 if one can't be read."""
    if not 0 <= tolerance < math.inf:
        raise UsageError(f"--tolerance can't be {tolerance}", "Give a number from 0 on.")
    try:
        with ExitStack() as opened:
            sources = [open_any(path, opened) for path in (first, second)]
            comparison = compare(sources, tolerance, split_names(on))
            for source in sources:
                source.check_unchanged()
    except FusecliError as error:
        show_error(error)
        return _UNREADABLE
    if as_json:
        fields = {"inputs": [first, second], "agree": comparison.agrees, "tolerance": tolerance}
        fields |= {"tensors": list(map(_as_json, comparison.differences)), "only_in": comparison.only_in}
        print_json(fields | {"unmatched_rows": comparison.unmatched_rows})
    else:
        _show(Printer(), comparison, (first, second), tolerance)
    return int(not comparison.agrees)


def _as_json(difference: Difference) -> dict[str, object]:
    return {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in difference._asdict().items()
    }


def _show(to: Printer, comparison: Comparison, paths: tuple[str, str], tolerance: float) -> None:
    rows: list[list[Cell]] = []
    for one in sorted(comparison.differences, key=lambda one: one.agrees):
        verdict = "agrees" if one.agrees else one.obstacle or "differs"
        numbers = [
            "" if value is None else f"{value:{style}}"
            for value, style in ((one.error, ".1e"), (one.cosine, ".6f"), (one.worst_row, "d"))
        ]
        name, shape = " / ".join(dict.fromkeys(one.names)), shape_text(one.shape)
        rows.append(
            [
                [(name, "bold")],
                [(shape, "cyan")],
                *([(text, "")] for text in numbers),
                [(verdict, "green" if one.agrees else "red")],
            ]
        )
    if rows:
        heading: list[Cell] = [
            [(text, "dim")] for text in ("tensor", "shape", "difference", "lowest cosine", "worst row", "")
        ]
        to.table([heading, *shortened(rows, name_column=0)])
        to.line()
    for path, names, unmatched in zip(paths, comparison.only_in, comparison.unmatched_rows, strict=True):
        for what in filter(None, (names and listed(names), unmatched and counted(unmatched, "row"))):
            to.line((f"only in {path}: {what}", "dim"), wrap=True)
    if comparison.agrees:
        to.line((f"they agree within {tolerance:g}", "green"))
    else:
        to.line(("they differ" if rows else "they have no tensor in common", "red"))
