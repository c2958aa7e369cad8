"""Running a plan's blocks on threads. Each thread reads, computes and writes a block of its own."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from fusecli.backends.base import Backend, Lane
from fusecli.engine.plan import Plan, Schedule, as_bytes
from fusecli.engine.worker import Worker
from fusecli.files.writer import Writer
from fusecli.rows.kept import Column

Progress = Callable[[float], None]  # is given the share of the job that is done


class _Abandoned(Exception):
    """Ends a block whose result is no longer wanted."""


class _Task(NamedTuple):
    position: tuple[int, int]  # the chunk's number, and the block's within it; -1 for cutting it into blocks
    block: Any
    share: float


def stream(plan: Plan, backend: Backend, writer: Writer, threads: int, progress: Progress | None = None) -> Any:
    """Returns the operation's findings."""
    schedule, allow_nonfinite = plan.schedule(backend), plan.output.allow_nonfinite
    widens_by_kernel = backend.expect_halves(plan.halves)
    for name, values in plan.known.items():
        writer.write(name, 0, values)
    make_worker = partial(Worker, arithmetic=plan.arithmetic, writer=writer, allow_nonfinite=allow_nonfinite)
    first_blocks = schedule.split(schedule.chunks[0]) if len(schedule.chunks) == 1 else None
    if first_blocks is not None and len(first_blocks) == 1:  # a small job, for which threads would only be overhead
        with backend.lane() as ops:
            schedule.run(first_blocks[0], make_worker(ops, before_reading=lambda: None))
    else:
        footprint = schedule.footprint._replace(has_kernels=schedule.footprint.has_kernels or widens_by_kernel)
        affordable = footprint.workers_within(backend.budget.total_bytes, plan.arithmetic.itemsize)
        block_threads = _BlockThreads(schedule, first_blocks, backend, make_worker, progress)
        del first_blocks  # a block may hold what was computed for it, which must go when it is done
        block_threads.run(min(threads, affordable, backend.budget.workers))
    return schedule.findings and schedule.findings()


def copy_columns(columns: Sequence[Column], writer: Writer) -> None:
    for column in columns:
        written = 0
        for piece in [as_bytes(column.texts())] if column.dtype.kind == "text" else column.pieces():
            writer.write(column.name, written, piece)
            written += piece.size


class _BlockThreads:
    def __init__(
        self,
        schedule: Schedule,
        first_blocks: Sequence[Any] | None,
        backend: Backend,
        make_worker: Callable[..., Worker],
        progress: Progress | None,
    ) -> None:
        self._schedule, self._backend, self._make_worker, self._progress = schedule, backend, make_worker, progress
        self._changed = threading.Condition()
        self._blocks: deque[_Task] = deque()
        self._next_chunk = self._chunks_being_split = 0
        self._share_done = 0.0
        # Blocks before a failed one still finish, so the error is about the first bad row whatever the timing.
        self._failed_at = (len(schedule.chunks), 0)
        self._error: BaseException | None = None
        if first_blocks is not None:
            self._next_chunk = 1
            self._queue(0, first_blocks)

    def run(self, threads: int) -> None:
        helpers = [threading.Thread(target=self._work) for _ in range(threads - 1)]
        try:
            for helper in helpers:
                helper.start()
            self._work()
            for helper in helpers:
                helper.join()
        finally:  # even after KeyboardInterrupt, no thread may outlive the files that it uses
            with self._changed:
                self._failed_at, self._chunks_being_split = (-1, -1), 0
                self._changed.notify_all()
            for helper in filter(threading.Thread.is_alive, helpers):
                helper.join()
        if self._error:
            raise self._error

    def _queue(self, chunk: int, blocks: Sequence[Any]) -> None:
        share = 1 / (len(self._schedule.chunks) * max(1, len(blocks)))
        self._blocks.extend(_Task((chunk, i), block, share) for i, block in enumerate(blocks))

    def _next_task(self) -> _Task | None:
        with self._changed:
            while not self._blocks:
                if self._next_chunk < self._failed_at[0]:
                    self._next_chunk, self._chunks_being_split = self._next_chunk + 1, self._chunks_being_split + 1
                    return _Task((self._next_chunk - 1, -1), None, 0)
                if self._chunks_being_split <= 0:
                    return None
                self._changed.wait()
            return self._blocks.popleft()

    def _work(self) -> None:
        task = None
        try:
            with self._backend.lane() as ops:
                while task := self._next_task():
                    self._do(task, ops)
        except Exception as error:
            with self._changed:
                if (position := task.position if task else (-1, 0)) < self._failed_at:
                    self._failed_at, self._error = position, error

    def _do(self, task: _Task, ops: Lane) -> None:
        chunk, number = task.position
        if number < 0:
            blocks: Sequence[Any] = ()
            try:
                blocks = self._schedule.split(self._schedule.chunks[chunk])
            finally:
                with self._changed:
                    self._queue(chunk, blocks)
                    self._chunks_being_split -= 1
                    self._changed.notify_all()
            return
        try:
            self._schedule.run(
                task.block, self._make_worker(ops, before_reading=partial(self._check_wanted, task.position))
            )
        except _Abandoned:
            return
        if self._progress:
            with self._changed:
                self._share_done += task.share
                self._progress(min(1, self._share_done))

    def _check_wanted(self, position: tuple[int, int]) -> None:
        if position > self._failed_at:
            raise _Abandoned
