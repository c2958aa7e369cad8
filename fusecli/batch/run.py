"""A whole run: guarding its outputs, choosing where it runs, and handing out its jobs."""

import os
import sys
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Protocol

from fusecli.backends.choice import Work
from fusecli.base.errors import FusecliError, UsageError
from fusecli.base.signals import in_any_case
from fusecli.engine.job import Job, Outcome, Runner
from fusecli.engine.plan import Plan
from fusecli.files.atomic import folder_of, sweep
from fusecli.files.inputs import STANDARD_STREAM, is_stream
from fusecli.files.overwrite import FileId, file_id, file_ids, holds_data

# Small jobs travel to a worker together, which costs far less than one message each.
_CHUNK_BYTES = 8 << 20
_CHUNK_JOBS = 32


class BatchOptions(NamedTuple):
    jobs: int | None = None
    fail_fast: bool = False
    shard: tuple[int, int] = (0, 1)
    merge: bool = False
    scheduler: str | None = None


class Observer(Protocol):
    def advanced(self, job: Job | None, share: float) -> None:
        """`share` of `job` is done; with no job, only time has passed."""

    def finished(self, job: Job, outcome: Outcome) -> None: ...


class Run:
    def __init__(self, runner: Runner, all_jobs: Sequence[Job], options: BatchOptions) -> None:
        self.runner, self.all_jobs, self._options = runner, all_jobs, options
        self.jobs = all_jobs[options.shard[0] :: options.shard[1]]
        self.sizes = dict.fromkeys(all_jobs, 0)
        self.input_files: set[FileId] = set()
        for job in self.sizes:
            for given in job.inputs:
                with suppress(OSError):  # the job will say so
                    status = os.stat(given.path if given.spool is None else given.spool)
                    self.sizes[job] += status.st_size
                    self.input_files.add(file_id(status))
                if given.path == STANDARD_STREAM:  # which the shell may have opened on a file
                    runner.protected |= file_ids([sys.stdin.fileno()])
        self.input_files |= runner.protected
        # One job's output may be another's input, which the job itself can't know.
        for output in (job.output for job in self.jobs if len(all_jobs) > 1 and os.path.isfile(job.output)):
            holds_data(output, self.input_files)
        self._has_pipes = any(given.spool is not None for job in all_jobs for given in job.inputs)
        if options.scheduler and (self._has_pipes or any(is_stream(job.output) for job in self.jobs)):
            raise UsageError(
                "a cluster can't reach this machine's pipes", "With --scheduler, use files that its workers see."
            )

    def look_ahead(self) -> Plan | None:
        """Plan the first job that can be, and place the whole run as if all files were like it."""
        for job in self.all_jobs:
            with suppress(FusecliError), self.runner.planned(job) as plan:
                factor = sum(self.sizes[other] for other in self.jobs) / max(1, self.sizes[job])
                if not self._options.scheduler:  # a cluster's workers each look at their own machine
                    self.runner.place(
                        Work(plan.flops * factor, (plan.input_bytes + plan.result.nbytes) * factor, len(self.jobs))
                    )
                return plan
        return None

    def execute(self, observer: Observer) -> None:
        written = () if self.runner.output.dry_run else (job.output for job in self.jobs)
        folders = {folder_of(output) for output in written if not is_stream(output)}

        def sweep_all() -> None:
            for folder in folders:
                sweep(folder)

        sweep_all()
        # Workers that are killed can't remove their own scraps.
        afterwards = in_any_case(sweep_all) if len(self.jobs) > 1 or self._options.scheduler else nullcontext()
        with afterwards, closing(self._results(observer)) as results:
            for result in results:
                if result is None:
                    observer.advanced(None, 0)
                    continue
                observer.finished(*result)
                if self._options.fail_fast and result[1].status == "failed":
                    break

    def _results(self, observer: Observer) -> Generator[tuple[Job, Outcome] | None, None, None]:
        runner, options = self.runner, self._options
        if options.merge:
            from fusecli.batch.merge import merge

            yield from merge(runner, self.jobs, observer.advanced)
            return
        # With --fail-fast, no job may start because it shares a chunk with one that failed.
        chunks = list(self._chunks(1 if options.fail_fast else _CHUNK_JOBS))
        if options.scheduler:
            from fusecli.batch.cluster import run_on_cluster

            yield from run_on_cluster(replace(runner, threads=1), chunks, options.scheduler, options.fail_fast)
        elif (workers := self._workers()) > 1:
            from fusecli.batch.processes import run_in_processes

            window = workers if options.fail_fast else 2 * workers
            yield from run_in_processes(replace(runner, threads=runner.threads // workers), chunks, workers, window)
        else:
            for job in self.jobs:
                yield job, runner.run(job, partial(observer.advanced, job))

    def _workers(self) -> int:
        if len(self.jobs) < 2:
            return 1
        self.runner.place(Work())
        # A GPU is started once, in this process, which also holds what came through pipes.
        if self.runner.backend().device != "cpu" or self._has_pipes:
            return 1
        return min(self._options.jobs or self.runner.threads, self.runner.threads, len(list(self._chunks(_CHUNK_JOBS))))

    def _chunks(self, most_jobs: int) -> Iterator[list[Job]]:
        chunk: list[Job] = []
        nbytes = 0
        for job in self.jobs:
            if chunk and (len(chunk) == most_jobs or nbytes + self.sizes[job] > _CHUNK_BYTES):
                yield chunk
                chunk, nbytes = [], 0
            chunk.append(job)
            nbytes += self.sizes[job]
        if chunk:
            yield chunk
