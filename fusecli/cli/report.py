"""Shape reports, for people."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import groupby

from fusecli.base.text import listed, size_text
from fusecli.cli.console import Cell, Printer
from fusecli.engine.job import Outcome
from fusecli.engine.summary import Line, Summary, padding_text
from fusecli.rows.feature import Feature

_ROLE_STYLES = {"result": "bold green", "also": "green", "kept": "green", "query": "bold magenta"}
_BAR_CELLS = 20
_MOST_ALIKE, _MOST_ROWS = 5, 14  # in a table, before it is summed up
Row = Sequence[Cell]


def seconds_text(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms" if seconds >= 0.0095 else f"{seconds * 1000:.1f} ms"
    return f"{seconds:.1f} s" if seconds < 120 else f"{seconds // 60:.0f} min {seconds % 60:.0f} s"


def speed_text(outcome: Outcome, nbytes: int, seconds: float) -> str:
    place = " on ".join(outcome.place or ())
    if outcome.status != "ok":
        return place
    return f"{place}, {size_text(nbytes)} in {seconds_text(seconds)} ({size_text(nbytes / max(seconds, 1e-6))}/s)"


def shortened(rows: Sequence[Row], name_column: int = 1) -> list[Row]:
    """Of many rows that differ only in their names, the first and the last; and never more than a screen holds."""

    def gap(count: int) -> Row:
        return [[(f"... {count:,} more", "dim")] if i == name_column else [] for i in range(len(rows[0]))]

    kept: list[tuple[Row, int]] = []  # each with the number of rows that it stands for
    for _, group in groupby(rows, lambda row: [*row[:name_column], *row[name_column + 1 :]]):
        alike = [(row, 1) for row in group]
        kept += [alike[0], (gap(len(alike) - 2), len(alike) - 2), alike[-1]] if len(alike) > _MOST_ALIKE else alike
    if len(kept) > _MOST_ROWS:
        head, hidden, tail = kept[: _MOST_ROWS - 3], kept[_MOST_ROWS - 3 : -2], kept[-2:]
        kept = [*head, (gap(sum(count for _, count in hidden)), 0), *tail]
    return [row for row, _ in kept]


def masks_text(features: Sequence[Feature]) -> list[str]:
    """For reports without a line for each feature."""
    by_text: dict[str, dict[str, None]] = defaultdict(dict)
    for feature in (feature for feature in features if feature.has_steps):
        by_text[padding_text(feature)][feature.entry.whole.name] = None
    return [f"{listed(names, 4)}: {text}" for text, names in by_text.items()][:_MOST_ALIKE]


def _row(line: Line) -> Row:
    axes = line.axes if len(line.axes) == len(line.shape) else (*line.axes[:1], *[""] * len(line.shape))
    spans = []
    for axis, length in zip(axes, line.shape, strict=False):
        spans += [(", ", ""), (f"{axis} " if axis else "", "dim"), ("varies" if length < 0 else str(length), "cyan")]
    shape = [("(", ""), *spans[1:], (")", "")]
    return [
        [(line.role, _ROLE_STYLES.get(line.role, "blue"))],
        [(line.name, "bold")],
        shape,
        [(line.dtype, "")],
        [(line.remark, "dim")],
    ]


def show_summary(
    to: Printer, summary: Summary, source: str, more_notes: Sequence[str], shares: Mapping[str, float] | None
) -> None:
    to.line((summary.title, "bold"), (f"  {source}", "dim"), wrap=True)
    to.line()
    inputs = shortened(list(map(_row, (*summary.features, *summary.masks))))
    to.table([*inputs, *shortened(list(map(_row, summary.outputs)))])
    to.line()
    notes = [*summary.notes, *more_notes]
    if summary.left_out:
        notes.insert(0, f"left out: {listed(summary.left_out)}")
    if shares:
        _show_shares(to, shares)
        notes.insert(0, "a share isn't importance: `fusecli probe` shows what each feature adds")
    for note in notes:
        to.line((f"  {note}", "yellow" if note.endswith("untrained") or note.startswith("--") else "dim"), wrap=True)
    if notes:
        to.line()


def _show_shares(to: Printer, shares: Mapping[str, float]) -> None:
    block, rows = "█" if to.has_unicode else "#", []
    for i, (name, share) in enumerate(shares.items()):
        bar = block * round(_BAR_CELLS * share) if share > 0 else ""
        rows.append(
            [[("" if i else "attention to", "blue")], [(name, "bold")], [(f"{share:6.1%}", "")], [(bar, "magenta")]]
        )
    to.table(shortened(rows))
