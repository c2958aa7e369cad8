"""A whole run: guarding its outputs, choosing where it runs, and handing out its jobs."""

import os
import sys
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, nullcontext, suppress
from functools import partial
from itertools import islice
from typing import NamedTuple, Protocol

from fusecli.backends.choice import Placement, Work
from fusecli.base.errors import FusecliError, InputError, UsageError
from fusecli.base.signals import in_any_case
from fusecli.batch.chunks import Chunk, ChunkWork, Result, WriteEach
from fusecli.batch.destinations import assign_outputs
from fusecli.batch.discovery import Found, InputOptions
from fusecli.engine.job import Job, Opened, Outcome, Runner
from fusecli.engine.plan import Operation, OutputOptions, Plan
from fusecli.files.atomic import Destination, sweep
from fusecli.files.inputs import STANDARD_STREAM, is_stream
from fusecli.files.overwrite import FileId, file_id, file_ids, holds_data
from fusecli.rows.options import Selection

# Small jobs travel to a worker together, which costs far less than one message each.
_CHUNK_BYTES = 16 << 20
_CHUNK_JOBS = (32, 512)  # in a short run and in a long one


class BatchOptions(NamedTuple):
    jobs: int | None = None
    fail_fast: bool = False
    shard: tuple[int, int] = (0, 1)
    scheduler: str | None = None


class RunOptions(NamedTuple):
    inputs: InputOptions
    path: str | None
    selection: Selection
    output: OutputOptions
    placement: Placement
    threads: int
    batch: BatchOptions
    describes_every_job: bool = False


class Observer(Protocol):
    def advanced(self, jobs: int, nbytes: float) -> None:
        """So many jobs have passed, and so many bytes of the inputs."""

    def finished(self, job: Job, outcome: Outcome) -> None: ...


def survey(jobs: Sequence[Job], once_each: bool) -> tuple[list[int], set[FileId]]:
    """The size of each job's inputs, and all those files. With `once_each`, no two jobs may read the same."""
    sizes, files = [], set()
    readers: dict[object, Job] = {}
    for job in jobs:
        size, own = 0, []
        for given in job.inputs:
            try:
                status = os.stat(given.path if given.spool is None else given.spool)
            except OSError:
                continue  # the job will say so
            size += status.st_size
            own.append(file_id(status))
        sizes.append(size)
        files.update(own)
        if once_each and own and (first := readers.setdefault(own[0] if len(own) == 1 else tuple(own), job)) is not job:
            hint = "Name each file once; a folder's search follows links."
            raise InputError(f"this is the same file as {first.label}, so its rows would count twice", hint, job.label)
    return sizes, files


class Run:
    def __init__(
        self, operation: Operation, found: Found, options: RunOptions, protected: set[FileId] | None = None
    ) -> None:
        self.options, self.found, (shard, shards) = options, found, options.batch.shard
        self.all_jobs = assign_outputs(found, options.path, operation.result_name, options.output.merging)
        sizes, self.input_files = survey(self.all_jobs, options.output.merging)
        self.jobs, self.sizes = self.all_jobs[shard::shards], sizes[shard::shards]
        piped = [given.path for job in self.all_jobs for given in job.inputs if given.spool is not None]
        protected = set(protected or ())
        if STANDARD_STREAM in piped:  # which the shell may have opened on a file
            protected |= file_ids([sys.stdin.fileno()])
        if found.table:
            protected.add(file_id(found.table.source.files[0].status))
        self.input_files |= protected
        self._has_pipes = bool(piped)
        selection = found.added_to(options.selection)
        self.runner = Runner(operation, selection, options.output, options.placement, options.threads, protected)
        self.runner.reuses_plans, self.runner.describes_every_job = len(self.jobs) > 1, options.describes_every_job
        if options.batch.scheduler and (piped or is_stream(options.path or "")):
            raise UsageError(
                "a cluster can't reach this machine's pipes", "With --scheduler, use files that its workers see."
            )
        self._folders = self._check_outputs()

    def _check_outputs(self) -> set[str]:
        """One job's output may be another's input, which the job itself can't know. Gives the folders written to."""
        if len(self.all_jobs) == 1 or self.options.output.merging:
            with suppress(FusecliError):  # the job will say so
                to = Destination(self.all_jobs[0].output)
                return set() if to.is_stream else {to.folder, to.scratch_folder() or to.folder}
            return set()
        listings: dict[str, set[str]] = {}
        folders = set()
        for job in self.jobs:
            folder, _, name = job.output.rpartition(os.sep)
            if folder not in listings:
                listings[folder] = set()
                with suppress(OSError):
                    listings[folder] = set(os.listdir(folder or "."))
            if name in listings[folder] and not os.path.isdir(job.output):
                holds_data(to := Destination(job.output), self.input_files)
                folders.add(to.folder)
        return folders | {folder or "." for folder in listings}

    def look_ahead(self) -> Plan | None:
        """Plan the first job that can be, and place the whole run as if all files were like it."""
        for job in self.all_jobs:
            with suppress(FusecliError), Opened(job, self.runner.selection) as opened:
                plan = self.runner.plan(opened)
                factor = sum(self.sizes) / max(1, *survey([job], once_each=False)[0])
                nbytes = plan.input_bytes + sum(spec.nbytes for spec in plan.computed)
                if not self.options.batch.scheduler:  # a cluster's workers each look at their own machine
                    self.runner.place(Work(plan.flops * factor, nbytes * factor, len(self.jobs)))
                return plan
            if self.options.output.merging:
                break
        return None

    def finish(self, example: Outcome) -> list[str]:
        """After a run in which `example` succeeded: write any further files, and name them."""
        return []

    def execute(self, observer: Observer) -> None:
        def sweep_all() -> None:
            for folder in () if self.options.output.dry_run else self._folders:
                sweep(folder)

        sweep_all()
        # Workers that are killed can't remove their own scraps.
        afterwards = in_any_case(sweep_all) if len(self.jobs) > 1 or self.options.batch.scheduler else nullcontext()
        self._passed_jobs = self._passed_bytes = 0
        with afterwards, closing(self._results(observer)) as results:
            for result in results:
                if result:
                    chunk, outcomes = result
                    if not self.options.output.merging or not outcomes:
                        self._passed_jobs += len(chunk.jobs)
                        self._passed_bytes += sum(self.sizes[chunk.first : chunk.first + len(chunk.jobs)])
                    for job, outcome in zip(chunk.jobs, outcomes, strict=False):
                        observer.finished(job, outcome)
                    if self.options.batch.fail_fast and any(outcome.error for outcome in outcomes):
                        break
                observer.advanced(self._passed_jobs, self._passed_bytes)

    def _results(self, observer: Observer) -> Generator[Result, None, None]:
        runner, batch, workers = self.runner, self.options.batch, self._workers()
        runner.threads = 1 if batch.scheduler else runner.threads // workers
        if not self.options.output.merging:
            yield from self._hand_out(WriteEach(runner), workers, observer)
            return
        from fusecli.batch.merge import Merge
        from fusecli.batch.parts import SpoolEach, temporary_folder

        if not self._folders:
            self._folders.add(temporary_folder())
        with closing(self._hand_out(SpoolEach(runner, self.jobs[0].output, workers > 1), workers, observer)) as results:
            yield from Merge(runner, self.jobs, self.input_files).gather(results)

    def _hand_out(self, work: ChunkWork, workers: int, observer: Observer) -> Generator[Result, None, None]:
        batch = self.options.batch
        # With --fail-fast, no job may start because it shares a chunk with one that failed; and --json reports at once.
        is_one_by_one = batch.fail_fast or (workers == 1 and not batch.scheduler)
        chunks = list(self._chunks(1 if is_one_by_one and not self.options.output.merging else self._chunk_jobs))
        if batch.scheduler:
            from fusecli.batch.cluster import run_on_cluster

            yield from run_on_cluster(work, chunks, batch.scheduler, batch.fail_fast)
        elif workers > 1:
            from fusecli.batch.processes import run_in_processes

            yield from run_in_processes(work, chunks, workers, workers if batch.fail_fast else 2 * workers)
        else:
            for chunk in chunks:
                yield chunk, work(chunk.jobs, partial(self._advance, observer, self.sizes[chunk.first]))

    def _advance(self, observer: Observer, size: int, share: float) -> None:
        observer.advanced(self._passed_jobs, self._passed_bytes + share * size)

    @property
    def _chunk_jobs(self) -> int:
        fewest, most = _CHUNK_JOBS
        return min(most, max(fewest, len(self.jobs) // (16 * self.options.threads)))

    def _workers(self) -> int:
        if len(self.jobs) < 2 or self.options.batch.scheduler:
            return 1
        if self.found.table:
            self.look_ahead()  # so that the workers inherit its index
        self.runner.place(Work())
        # A GPU is started once, in this process, which also holds what came through pipes.
        if self.runner.on_device(lambda backend: backend.device) != "cpu" or self._has_pipes:
            return 1
        most = min(self.options.batch.jobs or self.runner.threads, self.runner.threads)
        return len(list(islice(self._chunks(self._chunk_jobs), most)))

    def _chunks(self, most_jobs: int) -> Iterator[Chunk]:
        first = nbytes = 0
        for position, size in enumerate(self.sizes):
            if position > first and (position - first == most_jobs or nbytes + size > _CHUNK_BYTES):
                yield Chunk(first, self.jobs[first:position])
                first, nbytes = position, 0
            nbytes += size
        if self.jobs:
            yield Chunk(first, self.jobs[first:])
