"""fusecli diff"""

import math
from contextlib import ExitStack
from typing import Annotated

import typer

from fusecli.base.errors import FusecliError, UsageError
from fusecli.base.text import counted, listed, shape_text
from fusecli.cli.console import Cell, Printer, print_json, show_error
from fusecli.cli.options import Texts, option, split_names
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
        option(
            "Comparison",
            "--tolerance",
            metavar="X",
            help="The largest difference allowed, as a share of the largest value.",
        ),
    ] = 1e-5,
    on: Annotated[
        Texts, option("Comparison", "--on", metavar="NAME[,NAME]", help="Match the rows by these ids.")
    ] = None,
    as_json: Annotated[bool, option("Report", "--json", help="Print JSON instead.")] = False,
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
    if differences := sorted(comparison.differences, key=lambda one: one.agrees):
        titles = ("tensor", "shape", "relative difference", "lowest cosine", "worst row", "")
        to.table([[[(title, "dim")] for title in titles], *shortened(list(map(_row, differences)), name_column=0)])
        to.line()
    for path, names, unmatched in zip(paths, comparison.only_in, comparison.unmatched_rows, strict=True):
        if names:
            to.line((f"only in {path}: {listed(names)}", "dim"), wrap=True)
        if unmatched:
            to.line((f"only in {path}: {counted(unmatched, 'row')}", "red"), wrap=True)
    to.line((_verdict(comparison, tolerance), "green" if comparison.agrees else "red"))


def _row(difference: Difference) -> list[Cell]:
    numbers = ((difference.error, ".2g"), (difference.cosine, ".6f"), (difference.worst_row, "d"))
    return [
        [(" / ".join(dict.fromkeys(difference.names)), "bold")],
        [(shape_text(difference.shape), "cyan")],
        *([("" if value is None else f"{value:{style}}", "")] for value, style in numbers),
        [("agrees", "green") if difference.agrees else (difference.obstacle or "differs", "red")],
    ]


def _verdict(comparison: Comparison, tolerance: float) -> str:
    compared, differing = len(comparison.differences), sum(not one.agrees for one in comparison.differences)
    if not compared:
        return "they have no tensor in common"
    if differing:
        return f"they differ in {differing:,} of {counted(compared, 'tensor')} compared"
    if not comparison.agrees:
        return f"they have different rows; those in both agree within {tolerance:g}"
    return f"they agree within {tolerance:g}, in {counted(compared, 'tensor')} compared"
