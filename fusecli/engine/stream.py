"""Running a plan's blocks on threads. Each thread reads, computes and writes a block of its own."""

import threading
from collections.abc import Callable
from functools import partial

from fusecli.backends.base import Backend
from fusecli.engine.plan import Findings, Plan, Schedule
from fusecli.engine.worker import Worker
from fusecli.files.writer import Writer
from fusecli.rows.kept import copy_kept

Progress = Callable[[float], None]  # is given the share of the job that is done


class _Abandoned(Exception):
    """Ends a block whose result is no longer wanted."""


def stream(plan: Plan, backend: Backend, writer: Writer, threads: int, progress: Progress | None = None) -> Findings:
    for kept in plan.kept:
        copy_kept(kept, writer)
    schedule = plan.schedule(backend)
    affordable = backend.budget.total_bytes // (schedule.held_elements * plan.arithmetic.itemsize)
    _Crew(plan, schedule, backend, writer, progress).run(
        min(threads, len(schedule.blocks), affordable, backend.budget.workers)
    )
    return schedule.findings()


class _Crew:
    def __init__(
        self, plan: Plan, schedule: Schedule, backend: Backend, writer: Writer, progress: Progress | None
    ) -> None:
        self._plan, self._schedule, self._backend, self._writer, self._progress = (
            plan,
            schedule,
            backend,
            writer,
            progress,
        )
        self._numbers = iter(range(len(schedule.blocks)))
        self._lock = threading.Lock()
        self._elements_read = 0
        # Blocks before a failed one still finish, so the error is about the first bad row whatever the timing.
        self._failed_block = len(schedule.blocks)
        self._error: BaseException | None = None

    def run(self, threads: int) -> None:
        helpers = [threading.Thread(target=self._work) for _ in range(threads - 1)]
        try:
            for helper in helpers:
                helper.start()
            self._work()
            for helper in helpers:
                helper.join()
        finally:  # even after KeyboardInterrupt, no thread may outlive the files that it uses
            self._failed_block = -1
            for helper in filter(threading.Thread.is_alive, helpers):
                helper.join()
        if self._error:
            raise self._error

    def _work(self) -> None:
        number, arithmetic, allow_nonfinite = -1, self._plan.arithmetic, self._plan.output.allow_nonfinite
        try:
            with self._backend.lane() as ops:
                for number in self._numbers:
                    on_read = partial(self._on_read, number)
                    worker = Worker(ops, arithmetic, self._writer, allow_nonfinite, on_read)
                    self._schedule.run(self._schedule.blocks[number], worker)
        except _Abandoned:
            pass
        except Exception as error:
            with self._lock:
                if number < self._failed_block:
                    self._failed_block, self._error = number, error

    def _on_read(self, number: int, elements: int) -> None:
        if number > self._failed_block:
            raise _Abandoned
        if self._progress:
            with self._lock:
                self._elements_read += elements
                self._progress(min(1, self._elements_read / self._schedule.read_elements))
