"""Telling the user how a run of aggregate or fuse goes."""

import sys
import time
from collections import Counter
from itertools import groupby

from fusecli.base.errors import FusecliError
from fusecli.base.signals import in_any_case
from fusecli.base.text import counted
from fusecli.batch.run import Run
from fusecli.cli.console import Printer, print_json, show_hint, show_problem
from fusecli.cli.options import Reporting
from fusecli.cli.progress import Bar
from fusecli.cli.report import show_summary, speed_text
from fusecli.engine.job import Job, Outcome
from fusecli.engine.summary import Line
from fusecli.rows.row_counts import RowCounts, total_of

_VERBS = {"ok": "wrote", "planned": "would write", "skipped": "up to date:"}
_MOST_ERRORS = 20


class Narrator:
    def __init__(self, run: Run, reporting: Reporting) -> None:
        self._run, self._reporting, self._is_batch = run, reporting, run.found.batch or not run.jobs
        self._path, self._merging = run.options.path, run.options.output.merging
        self._bar, self._started = Bar(sum(run.sizes), not reporting.quiet, in_bytes=True), time.perf_counter()
        self._counts: Counter[str] = Counter()
        self._bytes_read, self._rows = 0, RowCounts()
        self._errors: list[FusecliError] = []
        self._example: tuple[Job, Outcome] | None = None  # the first job that didn't fail
        self._place: Outcome | None = None  # the first that ran

    def execute(self) -> int:
        """The exit status."""
        with in_any_case(self._bar.clear):
            self._run.execute(self)
        side_files = self._run.finish(self._example[1]) if self._example else []
        to = Printer(self._path == "-") if self._reporting.for_people else None
        if to and self._example:
            self._show_example(to, *self._example)
        self._show_errors()
        if to and self._is_batch:
            self._show_tally(to)
        elif to and self._example:
            job, outcome = self._example
            to.line(
                (f"{_VERBS[outcome.status]} ", "green"),
                ("standard output" if job.output == "-" else job.output, "bold"),
            )
        if to and self._place:
            seconds = time.perf_counter() - self._started if self._is_batch or self._merging else self._place.seconds
            to.line((speed_text(self._place, self._bytes_read, seconds), "dim"))
        for path in side_files if to else ():
            Printer(self._path == "-").line(("wrote ", "green"), (path, "bold"))
        return int(bool(self._errors))

    def advanced(self, jobs: int, nbytes: float) -> None:
        self._bar.update(nbytes, f"{jobs:,} of {counted(len(self._run.jobs), 'job')}" if self._is_batch else "working")

    def finished(self, job: Job, outcome: Outcome) -> None:
        self._counts[outcome.status] += 1
        if outcome.error:
            self._errors.append(outcome.error)
        if outcome.summary and not self._example:
            self._example = job, outcome
        if outcome.place:
            self._place, self._bytes_read = self._place or outcome, self._bytes_read + outcome.input_bytes
        if any(outcome.rows[1:]):  # only rows that were matched give notes
            self._rows = total_of((self._rows, outcome.rows))
        if self._reporting.json:
            if self._path == "-" or sys.stdout.isatty():
                self._bar.clear()
            print_json(_as_json(job, outcome, not self._is_batch), self._path == "-")

    def _show_errors(self) -> None:
        shown = self._errors[:_MOST_ERRORS] if self._reporting.for_people else self._errors
        for hint, alike in groupby(shown, lambda error: error.hint):
            for error in alike:
                show_problem(error.problem)
            show_hint(hint)
        if more := len(self._errors) - len(shown):
            Printer(stderr=True).line((f"... and {more:,} more, which --json and --quiet list", "dim"))

    def _show_example(self, to: Printer, job: Job, outcome: Outcome) -> None:
        summary = outcome.extra if self._merging else outcome.summary
        assert summary
        is_whole = len(self._run.jobs) == len(self._run.all_jobs) and not self._errors
        notes = [*self._run.found.notes, *self._rows.notes(is_whole)]
        shares = outcome.findings.shares if outcome.findings and not self._is_batch else None
        show_summary(to, summary, f"as in {job.label}" if self._is_batch else job.label, notes, shares)

    def _show_tally(self, to: Printer) -> None:
        total = len(self._run.jobs)
        words = {
            "ok": "merged" if self._merging else "done",
            "planned": "planned",
            "skipped": "up to date",
            "failed": "failed",
        }
        tally = [f"{self._counts[status]:,} {word}" for status, word in words.items() if self._counts[status]]
        if self._merging and self._errors:
            tally.append("nothing written")
        elif left := total - self._counts.total():
            tally.append(f"{left:,} not run")
        where = f", into {self._path}" if self._example else ""
        to.line(
            (
                f"{counted(total, 'job')}: {', '.join(tally) or 'nothing to do'}{where}",
                "red" if self._errors else "green",
            )
        )


def _as_json(job: Job, outcome: Outcome, is_whole_run: bool) -> dict[str, object]:
    def tensor(line: Line) -> dict[str, object]:
        return {
            "name": line.name,
            "shape": [None if length < 0 else length for length in line.shape],
            "dtype": line.dtype,
        }

    paths, (backend, device) = [given.path for given in job.inputs], outcome.place or (None, None)
    fields: dict[str, object] = {
        "input": paths[0] if len(paths) == 1 else paths,
        "output": job.output,
        "status": outcome.status,
    }
    fields |= {"backend": backend, "device": device}
    if summary := outcome.summary:
        result, *others = map(tensor, summary.outputs)
        notes = [*summary.notes, *outcome.rows.notes(is_whole_run)]
        fields |= {"features": list(map(tensor, summary.features)), "result": result, "also": others}
        fields |= {"masks": list(map(tensor, summary.masks)), "left_out": summary.left_out, "notes": notes}
    if outcome.findings:
        fields["attention_shares"] = {
            name: share if share == share else None for name, share in outcome.findings.shares.items()
        }
    if outcome.error:
        fields["error"] = str(outcome.error)
    return fields | {"seconds": round(outcome.seconds, 6)}
