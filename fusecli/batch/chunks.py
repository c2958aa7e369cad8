"""Feeding chunks of jobs to a concurrent.futures executor, whether of local processes or of a cluster."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait

from fusecli.base.errors import FusecliError
from fusecli.engine.job import Job, Outcome, Runner

Chunk = Sequence[Job]
Submit = Callable[[Chunk], Future]
Result = tuple[Job, Outcome] | None  # None says only that time has passed


def run_chunk(runner: Runner, chunk: Chunk) -> list[Outcome]:
    return [runner.run(job) for job in chunk]


def completed(
    submit: Submit, waiting: deque[Chunk], running: dict[Future, Chunk], window: int
) -> Iterator[Future | None]:
    """Keeps `window` chunks in flight. The caller takes each finished one out of `running`."""
    while waiting or running:
        while waiting and len(running) < window:
            running[submit(waiting[0])] = waiting[0]
            waiting.popleft()
        yield from wait(running, timeout=0.25, return_when=FIRST_COMPLETED).done or [None]


def failed(chunk: Chunk, cause: str, hint: str) -> list[tuple[Job, Outcome]]:
    return [(job, Outcome("failed", error=FusecliError(cause, hint, job.label))) for job in chunk]
