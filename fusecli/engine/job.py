"""One job, from its inputs to its finished file."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from fusecli.backends.base import Backend
from fusecli.backends.choice import Placement, Work, start_backend
from fusecli.base.errors import DeviceError, FusecliError, as_fusecli_error, blame_file, os_errors_as
from fusecli.engine.plan import Findings, Operation, Plan
from fusecli.engine.stream import Progress, stream
from fusecli.engine.summary import Summary, summarize
from fusecli.files import provenance
from fusecli.files.atomic import whole_file
from fusecli.files.inputs import STANDARD_STREAM, Input, is_stream, open_input
from fusecli.files.overwrite import FileId, check_replaceable, holds_data
from fusecli.files.writer import FilePlan, TensorSpec, Writer, is_npy, plan_npy, plan_safetensors
from fusecli.rows.catalog import Catalog
from fusecli.rows.options import OutputOptions, Selection


class Job(NamedTuple):
    inputs: tuple[Input, ...]
    output: str
    named: bool = False  # the user gave this very output, where otherwise it comes from an input's name

    @property
    def label(self) -> str:
        return " + ".join(given.path for given in self.inputs)


class Outcome(NamedTuple):
    status: Literal["ok", "skipped", "planned", "failed"]
    seconds: float = 0
    summary: Summary | None = None
    backend: str | None = None
    device: str | None = None
    findings: Findings = Findings()
    error: FusecliError | None = None


@contextmanager
def open_catalog(job: Job) -> Iterator[Catalog]:
    with ExitStack() as stack, os_errors_as(job.label):
        sources = [stack.enter_context(open_input(given)) for given in job.inputs]
        yield Catalog(sources, [given.stem for given in job.inputs])


def describe_sources(job: Job, catalog: Catalog) -> list[provenance.Record]:
    folder = os.path.dirname(job.output) if not is_stream(job.output) else ""
    return [
        {"path": None} if given.spool is not None else provenance.describe_file(file, folder)
        for given, source in zip(job.inputs, catalog.sources, strict=True)
        for file in source.files
    ]


@dataclass
class Runner:
    """All that the jobs of a run have in common. Each worker process gets a copy."""

    operation: Operation
    selection: Selection
    output: OutputOptions
    placement: Placement
    threads: int
    protected: set[FileId] = field(default_factory=set)  # files of the run that no job's inputs name
    candidates: list[tuple[str, str]] = field(default_factory=list)  # backends and devices, best first

    @contextmanager
    def planned(self, job: Job) -> Iterator[Plan]:
        with open_catalog(job) as catalog:
            yield self.operation.plan(catalog, self.selection, self.output)

    def place(self, work: Work) -> None:
        self.candidates = self.candidates or self.placement.candidates(work, self.threads)

    def backend(self) -> Backend:
        while True:
            try:
                return start_backend(*self.candidates[0])
            except DeviceError:
                if not self._fall_back():
                    raise

    def _fall_back(self) -> bool:
        if len(self.candidates) == 1:
            return False
        del self.candidates[0]
        return True

    def run(self, job: Job, progress: Progress | None = None) -> Outcome:
        start = time.perf_counter()
        try:
            with self.planned(job) as plan:
                outcome = self._run_plan(job, plan, progress)
        except BrokenPipeError:
            raise
        except Exception as error:
            outcome = Outcome("failed", error=as_fusecli_error(error, job.label))
        return outcome._replace(seconds=time.perf_counter() - start)

    def _run_plan(self, job: Job, plan: Plan, progress: Progress | None) -> Outcome:
        record = plan.record() | {"sources": describe_sources(job, plan.catalog)}
        file = plan_file(job.output, plan.outputs, record)
        if self.output.resume and all(given.spool is None for given in job.inputs) and _is_done(job.output, file):
            return Outcome("skipped", summary=summarize(plan))
        protected = self.protected | plan.catalog.file_ids()
        self.place(Work(plan.flops, plan.input_bytes + file.nbytes))
        findings = Findings()
        with self.writing(job, file, record, protected) as writer:
            backend = self.backend()
            if writer:
                findings, backend = self.compute(plan, writer, progress)
        return Outcome("ok" if writer else "planned", 0, summarize(plan), backend.name, backend.device, findings)

    @contextmanager
    def writing(
        self, job: Job, file: FilePlan, record: provenance.Record, protected: set[FileId]
    ) -> Iterator[Writer | None]:
        """A writer of the job's output, if that may be replaced; None in a dry run."""

        def check() -> None:
            if job.output == STANDARD_STREAM:
                holds_data("/dev/stdout", protected)  # the shell may have opened it on an input
            else:
                check_replaceable(job.output, record, named=job.named, force=self.output.force, protected=protected)

        with os_errors_as(job.output, "can't be written"):
            check()
        if self.output.dry_run:
            yield None
            return
        # The check is made again at the end, since another run may have written there meanwhile.
        with whole_file(job.output, check) as descriptor, blame_file(job.label):
            yield Writer.start(descriptor, file)

    def compute(self, plan: Plan, writer: Writer, progress: Progress | None) -> tuple[Findings, Backend]:
        while True:
            backend = self.backend()
            try:
                findings = stream(plan, backend, writer, self.threads, progress)
                break
            except DeviceError:
                if not self._fall_back():
                    raise
        plan.catalog.check_unchanged()
        return findings, backend


def plan_file(path: str, tensors: Sequence[TensorSpec], record: provenance.Record) -> FilePlan:
    return plan_npy(tensors) if is_npy(path) else plan_safetensors(tensors, provenance.to_metadata(record))


def _is_done(path: str, file: FilePlan) -> bool:
    """The header records the sources' sizes and times, the options and the weights, so it tells any change."""
    try:
        with open(path, "rb") as earlier:
            return os.fstat(earlier.fileno()).st_size == file.nbytes and earlier.read(len(file.header)) == file.header
    except OSError:
        return False
