"""Shape reports, for people."""

from collections.abc import Mapping

from fusecli.base.text import listed, size_text
from fusecli.cli.console import Cell, Printer
from fusecli.engine.job import Job, Outcome
from fusecli.engine.summary import Line, Summary

_ROLE_STYLES = {"result": "bold green", "also": "green", "kept": "green", "query": "bold magenta"}
_MOST_LEFT_OUT = 40
_BAR_CELLS = 20


def seconds_text(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms" if seconds >= 0.0095 else f"{seconds * 1000:.1f} ms"
    return f"{seconds:.1f} s" if seconds < 120 else f"{seconds // 60:.0f} min {seconds % 60:.0f} s"


def speed_text(outcome: Outcome, nbytes: int, seconds: float) -> str:
    place = f"{outcome.backend} on {outcome.device}"
    if outcome.status != "ok":
        return place
    return f"{place}, {size_text(nbytes)} in {seconds_text(seconds)} ({size_text(nbytes / max(seconds, 1e-6))}/s)"


def _shape(line: Line) -> Cell:
    axes = line.axes if len(line.axes) == len(line.shape) else (*line.axes[:1], *[""] * len(line.shape))
    spans = []
    for axis, length in zip(axes, line.shape, strict=False):
        spans += [(", ", ""), (f"{axis} " if axis else "", "dim"), (str(length), "cyan")]
    return [("(", ""), *spans[1:], (")", "")]


def show_summary(to: Printer, summary: Summary, source: str, shares: Mapping[str, float] | None = None) -> None:
    to.line((summary.title, "bold"), (f"  {source}", "dim"), wrap=True)
    to.line()
    to.table(
        [
            [
                [(line.role, _ROLE_STYLES.get(line.role, "blue"))],
                [(line.name, "bold")],
                _shape(line),
                [(line.dtype, "")],
                [(line.remark, "dim")],
            ]
            for line in (*summary.features, *summary.masks, *summary.outputs)
        ]
    )
    to.line()
    if shares:
        block = "█" if to.has_unicode else "#"
        bars = [block * round(_BAR_CELLS * share) if share > 0 else "" for share in shares.values()]
        to.table(
            [
                [[("" if i else "attention to", "blue")], [(name, "bold")], [(f"{share:6.1%}", "")], [(bar, "magenta")]]
                for i, ((name, share), bar) in enumerate(zip(shares.items(), bars, strict=True))
            ]
        )
    notes = [f"left out: {listed(summary.left_out, _MOST_LEFT_OUT)}"] * bool(summary.left_out) + [*summary.notes]
    for note in notes:
        to.line((f"  {note}", "yellow" if note.endswith("untrained") or note.startswith("--") else "dim"), wrap=True)
    if notes or shares:
        to.line()


def show_job(to: Printer, job: Job, outcome: Outcome) -> None:
    assert outcome.summary
    show_summary(to, outcome.summary, job.label, outcome.findings.shares)
    verb = {"ok": "wrote", "planned": "would write", "skipped": "up to date:"}[outcome.status]
    to.line((f"{verb} ", "green"), ("standard output" if job.output == "-" else job.output, "bold"))
    if outcome.status != "skipped":
        to.line((speed_text(outcome, outcome.summary.input_bytes, outcome.seconds), "dim"))
