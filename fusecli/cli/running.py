"""Starting a run of aggregate or fuse, and telling the user how it goes."""

import sys
import time
from collections import Counter

from fusecli.base.errors import FusecliError
from fusecli.base.signals import in_any_case
from fusecli.base.text import counted
from fusecli.batch.destinations import assign_outputs
from fusecli.batch.discovery import Found
from fusecli.batch.run import Run
from fusecli.cli.console import Printer, print_json, show_error
from fusecli.cli.options import RunOptions
from fusecli.cli.progress import Bar
from fusecli.cli.report import show_job, show_summary, speed_text
from fusecli.engine.job import Job, Outcome, Runner
from fusecli.engine.plan import Operation
from fusecli.engine.summary import Line
from fusecli.files.overwrite import FileId


def prepare_run(operation: Operation, found: Found, options: RunOptions, protected: set[FileId]) -> Run:
    jobs = assign_outputs(found, options.path, operation.result_name, options.batch.merge)
    runner = Runner(operation, options.selection, options.output, options.placement, options.threads, protected)
    return Run(runner, jobs, options.batch)


class Narrator:
    def __init__(self, run: Run, options: RunOptions, batch: bool) -> None:
        self._run, self._options, self._batch = run, options, batch or not run.jobs
        self._to_stderr = options.path == "-"
        self._bar = Bar(sum(run.sizes[job] for job in run.jobs), not options.reporting.quiet)
        self._started = time.perf_counter()
        self._bytes_done = self._bytes_read = 0
        self._errors: list[FusecliError] = []
        self._current: Job | None = None
        self._jobs_passed = 0
        self.counts: Counter[str] = Counter()
        self.example: tuple[Job, Outcome] | None = None  # the first job that didn't fail

    def execute(self) -> int:
        """The exit status."""
        with in_any_case(self._bar.clear):
            self._run.execute(self)
        if self._batch:
            self._close_batch()
        elif self.example and self._options.reporting.for_people:
            show_job(Printer(self._to_stderr), *self.example)
        return int(bool(self._errors))

    def advanced(self, job: Job | None, share: float) -> None:
        if job and self._options.batch.merge and job is not self._current:  # its jobs all finish at the very end
            self._pass(self._current)
            self._current = job
        label = f"{self._jobs_passed:,} of {counted(len(self._run.jobs), 'job')}" if self._batch else "working"
        self._bar.update(self._bytes_done + (share * self._run.sizes[job] if job else 0), label)

    def _pass(self, job: Job | None) -> None:
        if job:
            self._bytes_done += self._run.sizes[job]
            self._jobs_passed += 1

    def finished(self, job: Job, outcome: Outcome) -> None:
        self.counts[outcome.status] += 1
        if outcome.error:
            self._errors.append(outcome.error)
        elif not self.example or (self.example[1].status == "skipped" and outcome.status != "skipped"):
            self.example = job, outcome
        if outcome.status == "ok" and outcome.summary:
            self._bytes_read += outcome.summary.input_bytes
        if self._options.reporting.json:
            if self._to_stderr or sys.stdout.isatty():
                self._bar.clear()
            print_json(_as_json(job, outcome), self._to_stderr)
        if outcome.error and not self._batch:
            self._bar.clear()
            show_error(outcome.error)
        if not self._options.batch.merge:
            self._pass(job)
            self.advanced(None, 0)

    def _close_batch(self) -> None:
        to = Printer(self._to_stderr) if self._options.reporting.for_people else None
        if to and self.example and (summary := self.example[1].summary):
            show_summary(to, summary, f"as in {self.example[0].label}")
        for error in self._errors:
            show_error(error)
        if not to:
            return
        merge, total = self._options.batch.merge, len(self._run.jobs)
        words = {"ok": "merged" if merge else "done", "planned": "planned", "skipped": "up to date", "failed": "failed"}
        tally = [f"{self.counts[status]:,} {word}" for status, word in words.items() if self.counts[status]]
        if left := total - self.counts.total():
            tally.append("nothing written" if merge else f"{left:,} not run")
        where = f", into {self._options.path}" if self.example else ""
        to.line(
            (
                f"{counted(total, 'job')}: {', '.join(tally) or 'nothing to do'}{where}",
                "red" if self._errors else "green",
            )
        )
        if self.example and self.example[1].status != "skipped":
            to.line((speed_text(self.example[1], self._bytes_read, time.perf_counter() - self._started), "dim"))


def _as_json(job: Job, outcome: Outcome) -> dict[str, object]:
    def tensor(line: Line) -> dict[str, object]:
        return {"name": line.name, "shape": line.shape, "dtype": line.dtype}

    paths = [given.path for given in job.inputs]
    fields: dict[str, object] = {
        "input": paths[0] if len(paths) == 1 else paths,
        "output": job.output,
        "status": outcome.status,
    }
    fields |= {"backend": outcome.backend, "device": outcome.device}
    if summary := outcome.summary:
        result, *others = map(tensor, summary.outputs)
        fields |= {"features": list(map(tensor, summary.features)), "result": result, "also": others}
        fields |= {"masks": list(map(tensor, summary.masks)), "left_out": summary.left_out, "notes": summary.notes}
    if outcome.findings.shares:
        fields["attention_shares"] = {
            name: share if share == share else None for name, share in outcome.findings.shares.items()
        }
    if outcome.error:
        fields["error"] = str(outcome.error)
    return fields | {"seconds": round(outcome.seconds, 6)}
