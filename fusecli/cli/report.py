"""The shape report of a job, for people."""

from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from fusecli.cli.console import plain
from fusecli.engine.job import Job, Outcome
from fusecli.engine.summary import Line
from fusecli.names import listed, size_text

_ROLE_STYLES = {"result": "bold green", "also": "green", "kept": "green", "query": "bold magenta"}
_MOST_LINES = 40
_BAR_CELLS = 12


def seconds_text(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms" if seconds >= 0.0095 else f"{seconds * 1000:.1f} ms"
    return f"{seconds:.1f} s" if seconds < 120 else f"{seconds // 60:.0f} min {seconds % 60:.0f} s"


def _shape(line: Line) -> Text:
    text = Text("(")
    axes = line.axes if len(line.axes) == len(line.shape) else (*line.axes[:1], *[""] * len(line.shape))
    for i, (axis, length) in enumerate(zip(axes, line.shape, strict=False)):
        text.append(", " if i else "").append(f"{axis} " if axis else "", "dim").append(str(length), "cyan")
    return text.append(")")


def show_rows(to: Console, rows: Sequence[Sequence[Text]]) -> None:
    """Aligned columns. Cells that don't fit go on a further line, so no name is ever cut or split."""
    widths = [max(cell.cell_len for cell in column) for column in zip(*rows, strict=True)]
    for row in rows:
        line, used = Text("  "), 2
        for i, (cell, width) in enumerate(zip(row, widths, strict=True)):
            if i > 1 and cell and used + width > to.width:
                to.print(_stripped(line), soft_wrap=True)
                line, used = Text(" " * (widths[0] + 6)), widths[0] + 6
            line.append_text(cell).append(" " * (width - cell.cell_len + 2))
            used += width + 2
        to.print(_stripped(line), soft_wrap=True)


def _stripped(line: Text) -> Text:
    line.rstrip()
    return line


def show_lines(to: Console, lines: Sequence[Line]) -> None:
    show_rows(
        to,
        [
            [
                plain(line.role, _ROLE_STYLES.get(line.role, "blue")),
                plain(line.name, "bold"),
                _shape(line),
                plain(line.dtype),
                plain(line.remark, "dim"),
            ]
            for line in lines
        ],
    )


def show_job(to: Console, job: Job, outcome: Outcome) -> None:
    summary = outcome.summary
    assert summary
    to.print(plain(summary.title, "bold").append_text(plain(f"  {job.label}", "not bold dim")), soft_wrap=True)
    to.print()
    show_lines(to, [*summary.features, *summary.masks, *summary.outputs])
    notes = [f"left out: {listed(summary.left_out, _MOST_LINES)}"] * bool(summary.left_out) + summary.notes
    to.print()
    if shares := outcome.findings.shares:
        bar = "#" if to.options.ascii_only else "█"
        show_rows(
            to,
            [
                [
                    plain("" if i else "attention to", "blue"),
                    plain(name, "bold"),
                    plain(f"{share:6.1%}"),
                    plain(bar * round(_BAR_CELLS * share if share > 0 else 0), "magenta"),
                ]
                for i, (name, share) in enumerate(shares.items())
            ],
        )
    for note in notes:
        to.print(plain(f"  {note}", "yellow" if "untrained" in note or "overrides" in note else "dim"), soft_wrap=True)
    if notes or shares:
        to.print()
    verb = {"ok": "wrote", "planned": "would write", "skipped": "up to date:"}[outcome.status]
    to.print(
        plain(f"{verb} ", "green").append_text(
            plain("standard output" if job.output == "-" else job.output, "bold default")
        ),
        soft_wrap=True,
    )
    if outcome.status != "skipped":
        facts = [f"{outcome.backend} on {outcome.device}"]
        if outcome.status == "ok":
            facts.append(rate_text(summary.input_bytes, outcome.seconds))
        to.print(plain(", ".join(facts), "dim"), soft_wrap=True)


def rate_text(nbytes: int, seconds: float) -> str:
    return f"{size_text(nbytes)} in {seconds_text(seconds)} ({size_text(nbytes / max(seconds, 1e-6))}/s)"
