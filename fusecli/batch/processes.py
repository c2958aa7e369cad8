"""Running jobs in worker processes on this machine."""

import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, suppress

from fusecli.base.signals import SIGNALS, handle_signals, in_any_case
from fusecli.batch.chunks import Chunk, ChunkWork, Result, completed, failed
from fusecli.engine.job import Outcome

_work: ChunkWork


def run_in_processes(work: ChunkWork, chunks: Sequence[Chunk], workers: int, window: int) -> Iterator[Result]:
    waiting = deque(chunks)
    while waiting:
        lost = yield from _run_pool(work, waiting, workers, window)
        # One dead worker takes the pool with it. Alone, each of its jobs shows whether it is the cause.
        suspects: deque[Chunk] = deque(Chunk(first + i, [job]) for first, jobs in lost for i, job in enumerate(jobs))
        while suspects:
            for chunk in (yield from _run_pool(work, suspects, 1, 1)):
                yield failed(chunk, "its worker process was killed twice", "If memory ran out, use fewer --jobs.")


def _run_pool(
    work: ChunkWork, waiting: deque[Chunk], workers: int, window: int
) -> Generator[Result, None, list[Chunk]]:
    """Yields results until the work is done or a worker dies, and returns the chunks that were lost."""
    running: dict[Future, Chunk] = {}
    with _pool(work, workers) as pool, suppress(BrokenProcessPool):
        children = multiprocessing.active_children()
        for future in completed(lambda chunk: pool.submit(_run_in_worker, chunk), waiting, running, window):
            if future is not None:
                outcomes = future.result()
                yield running.pop(future), outcomes
            elif not all(child.is_alive() for child in children):
                break  # the pool doesn't notice a worker that died in the middle of its answer
            else:
                yield None
    return list(running.values())


@contextmanager
def _pool(work: ChunkWork, workers: int) -> Iterator[ProcessPoolExecutor]:
    # Forked workers start at once, with the libraries and the weights in place. Only on Linux is that safe.
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    pool = ProcessPoolExecutor(workers, context, _start_worker, (work,))
    with in_any_case(_kill_workers):
        # Workers are born with the parent's handlers, so signals wait until they have their own.
        unblocked = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
        try:
            pool.submit(int)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, unblocked)
        yield pool
    pool.shutdown(wait=False)


def _kill_workers() -> None:
    """Results are whole or absent whenever a worker dies, and the run sweeps up after it."""
    children = multiprocessing.active_children()
    for child in children:
        child.kill()
    for child in children:
        child.join()


def _start_worker(work: ChunkWork) -> None:
    global _work
    _work = work
    handle_signals(signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and the parent answers it
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
    threading.Thread(target=_die_with_parent, daemon=True).start()


def _die_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _run_in_worker(chunk: Chunk) -> list[Outcome]:
    return _work(chunk.jobs)
