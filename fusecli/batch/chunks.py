"""Feeding chunks of jobs to a concurrent.futures executor, whether of local processes or of a cluster."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

from fusecli.base.errors import FusecliError
from fusecli.engine.job import Job, Outcome, Runner
from fusecli.engine.stream import Progress

if TYPE_CHECKING:
    from concurrent.futures import Future


class Chunk(NamedTuple):
    first: int  # the position of its first job in the run
    jobs: Sequence[Job]


Result = tuple[Chunk, Sequence[Outcome]] | None  # None says only that time has passed


class ChunkWork(Protocol):
    def __call__(self, jobs: Sequence[Job], progress: Progress | None = None) -> list[Outcome]: ...


class WriteEach:
    """A file for each job. The report shows one job, so only the first that works is described."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._has_described = runner, False

    def __call__(self, jobs: Sequence[Job], progress: Progress | None = None) -> list[Outcome]:
        outcomes = []
        for job in jobs:
            outcomes.append(self._runner.run(job, progress, describe=not self._has_described))
            self._has_described |= outcomes[-1].status != "failed"
        return outcomes


def completed(
    submit: Callable[[Chunk], "Future"], waiting: deque[Chunk], running: dict["Future", Chunk], window: int
) -> Iterator["Future | None"]:
    """Keeps `window` chunks in flight. The caller takes each finished one out of `running`."""
    from concurrent.futures import FIRST_COMPLETED, wait

    while waiting or running:
        while waiting and len(running) < window:
            running[submit(waiting[0])] = waiting[0]
            waiting.popleft()
        done = wait(running, timeout=0.25, return_when=FIRST_COMPLETED).done
        yield from sorted(done, key=lambda future: running[future].first) if done else [None]


def failed(chunk: Chunk, cause: str, hint: str) -> Result:
    return chunk, [Outcome("failed", error=FusecliError(cause, hint, job.label)) for job in chunk.jobs]
