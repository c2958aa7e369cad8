"""One job, from its inputs to its finished file."""

import os
import time
from collections.abc import Callable, Container, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, NamedTuple

from fusecli.backends.base import Backend
from fusecli.backends.choice import Fallback, Placement, Work, start_backend
from fusecli.base.errors import FusecliError, as_fusecli_error, blame_file
from fusecli.engine.plan import Operation, OutputOptions, Plan
from fusecli.engine.reuse import PlanCache
from fusecli.engine.stream import Progress, copy_columns, stream
from fusecli.engine.summary import Summary, summarize
from fusecli.files import provenance
from fusecli.files.atomic import Destination
from fusecli.files.inputs import Input, open_input
from fusecli.files.overwrite import FileId, check_replaceable
from fusecli.files.source import Source
from fusecli.files.writer import Writer
from fusecli.rows.catalog import Catalog
from fusecli.rows.options import Selection
from fusecli.rows.row_counts import RowCounts

_QUICK_BYTES, _QUICK_FLOPS = 16 << 20, 1e8


class Job(NamedTuple):
    inputs: tuple[Input, ...]
    output: str
    named: bool = False  # the user gave this very output, where otherwise it comes from an input's name

    @property
    def label(self) -> str:
        return " + ".join([given.path for given in self.inputs])


class Outcome(NamedTuple):
    status: Literal["ok", "skipped", "planned", "failed"]
    seconds: float = 0
    summary: Summary | None = None
    place: tuple[str, str] | None = None  # the backend and its device
    input_bytes: int = 0
    rows: RowCounts = RowCounts()
    findings: Any = None
    error: FusecliError | None = None
    extra: Any = None  # for the one who ran the job


class Opened(AbstractContextManager):
    """A job's inputs, for as long as it takes. Errors that name no file get the job's."""

    def __init__(self, job: Job, selection: Selection) -> None:
        self._job, self._table = job, selection.table
        self.sources: list[Source] = []

    def __enter__(self) -> "Opened":
        try:
            for given in self._job.inputs:
                self.sources.append(open_input(given))
        except BaseException:
            self.__exit__(None, None, None)
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        for source in self.sources:
            source.close()
        if error:
            blame_file(self._job.label).__exit__(kind, error, traceback)

    def catalog(self) -> Catalog:
        return Catalog([*self.sources, self._table.source], has_table=True) if self._table else Catalog(self.sources)


def describe_sources(job: Job, catalog: Catalog, folder: str) -> list[provenance.Record]:
    """Tables and lists of lengths are `side` sources."""
    described: list[provenance.Record] = []
    for given, source in zip(job.inputs, catalog.sources, strict=False):
        is_piped = given.spool is not None
        described += [{"path": None} if is_piped else provenance.describe_file(file, folder) for file in source.files]
    for source in (*catalog.sources[catalog.inputs :], *catalog.side_sources):
        described.append(provenance.describe_file(source.files[0], folder) | {"side": True})
    return described


def result_folder(output: str) -> str:
    return "" if output.startswith("/dev/") else os.path.dirname(output)


class Runner:
    """All that the jobs of a run have in common. It runs one at a time; each worker process gets a copy."""

    def __init__(
        self,
        operation: Operation,
        selection: Selection,
        output: OutputOptions,
        placement: Placement,
        threads: int,
        protected: set[FileId],
    ) -> None:
        self.operation, self.selection, self.output = operation, selection, output
        self.placement, self.threads = placement, threads
        self.protected = protected  # files of the run that no job's inputs name
        self.reuses_plans = False
        self.describes_every_job = True  # else a job's outcome has a summary only if it is asked for
        self._devices: Fallback | None = None
        self._plans = PlanCache()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_plans": PlanCache()}

    def place(self, work: Work) -> None:
        """The first call settles where the run's jobs run."""
        self._devices = self._devices or Fallback(self.placement.candidates(work, self.threads))

    def on_device[T](self, work: Callable[[Backend], T]) -> T:
        assert self._devices
        return self._devices.attempt(lambda name, device: work(start_backend(name, device)))

    def plan(self, opened: Opened, reuse: bool = False) -> Plan:
        def make_plan(catalog: Catalog) -> Plan:
            return self.operation.plan(catalog, self.selection, self.output)

        if reuse and len(opened.sources) == 1 and not self.selection.table:
            return self._plans.plan(opened.sources[0], make_plan, self.output.merging and not self.describes_every_job)
        return make_plan(opened.catalog())

    def run(self, job: Job, progress: Progress | None = None, describe: bool = True) -> Outcome:
        return self.attempt(job, lambda plan: self._write(job, plan, progress, describe), describe)

    def attempt(self, job: Job, work: Callable[[Plan], Outcome], describe: bool) -> Outcome:
        """Plan a job and do `work`; a failure becomes the outcome."""
        start = time.perf_counter()
        # An error's words, and the one summary of a batch, come from the file's own plan.
        reuse = self.reuses_plans and (self.describes_every_job or not describe)
        while True:
            try:
                with Opened(job, self.selection) as opened:
                    outcome = work(self.plan(opened, reuse))
            except BrokenPipeError:
                raise
            except Exception as error:
                if reuse and isinstance(error, ValueError) and self.output.merging:
                    reuse = False
                    continue
                outcome = Outcome("failed", error=as_fusecli_error(error, job.label))
            return Outcome(outcome.status, time.perf_counter() - start, *outcome[2:])

    def _write(self, job: Job, plan: Plan, progress: Progress | None, describe: bool) -> Outcome:
        catalog, file, options = plan.contents.catalog, plan.file, self.output
        sources = describe_sources(job, catalog, result_folder(job.output))
        sources_json = provenance.compact_json(sources)
        if (
            options.resume
            and all(given.spool is None for given in job.inputs)
            and file.is_done(job.output, sources_json)
        ):
            return self.outcome("skipped", plan, None, None, describe, file.notes)

        def check(to: Destination) -> None:
            if to.status or to.is_stream:
                check_replaceable(
                    to, None if job.named else sources, options.force, self.protected | catalog.file_ids()
                )

        def write(backend: Backend) -> Outcome:
            if options.dry_run:
                check(Destination(job.output))
                return self.outcome("planned", plan, backend, None, describe, file.notes)
            is_quick = plan.input_bytes < _QUICK_BYTES and plan.flops < _QUICK_FLOPS
            with file.writing(job.output, sources_json, check, is_quick) as writer, blame_file(job.label):
                findings = self.compute(plan, backend, writer, file.layout.addresses, progress)
            return self.outcome("ok", plan, backend, findings, describe, file.notes)

        self.place(Work(plan.flops, plan.input_bytes + file.layout.nbytes))
        return self.on_device(write)

    def compute(
        self, plan: Plan, backend: Backend, writer: Writer, wanted: Container[str], progress: Progress | None
    ) -> Any:
        """Of the kept columns, only those whose names are `wanted` are written."""
        if plan.kept:
            copy_columns([column for column in plan.kept if column.name in wanted], writer)
        findings = stream(plan, backend, writer, self.threads, progress)
        catalog = plan.contents.catalog
        catalog.check_unchanged()
        for source in catalog.sources[: catalog.inputs]:
            source.close()  # which is when a compressed member's checksum is known
        return findings

    def outcome(
        self,
        status: Literal["ok", "skipped", "planned"],
        plan: Plan,
        backend: Backend | None,
        findings: Any,
        describe: bool,
        notes: Sequence[str] = (),
    ) -> Outcome:
        summary = summarize(plan) if describe or self.describes_every_job else None
        if summary and notes:
            summary = summary._replace(notes=(*summary.notes, *notes))
        place = (backend.name, backend.device) if backend else None
        return Outcome(status, 0, summary, place, plan.input_bytes, plan.contents.alignment.counts, findings)
