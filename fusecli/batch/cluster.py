"""Running jobs on the user's Dask cluster. fusecli only connects to it, and opens no port itself."""

import logging
import os
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import Any

from fusecli.base.errors import FusecliError
from fusecli.batch.chunks import Chunk, Result, completed, failed, run_chunk
from fusecli.engine.job import Job, Outcome, Runner

_WINDOW = 4096  # chunks in flight: enough for a cluster that grows


class _Sealed:
    """Keeps Dask from looking into a value, and rebuilding its tuples and dataclasses, in search of tasks."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _run_sealed(runner: _Sealed, chunk: _Sealed) -> list[Outcome]:
    return run_chunk(runner.value, chunk.value)


def _absolute(job: Job) -> Job:
    inputs = tuple(given._replace(path=os.path.abspath(given.path)) for given in job.inputs)
    return job._replace(inputs=inputs, output=os.path.abspath(job.output))


def run_on_cluster(runner: Runner, chunks: Sequence[Chunk], address: str, fail_fast: bool) -> Iterator[Result]:
    """Dask distributes the chunks, and runs those of a dead worker again."""
    try:
        from distributed import Client
    except ImportError as error:
        raise FusecliError(
            "--scheduler needs Dask", 'Install the extra: pip install ".[dask]" in fusecli\'s folder.'
        ) from error
    logging.disable()  # Dask logs tracebacks for what is reported below
    try:
        client = Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise FusecliError(
            f"no Dask scheduler answers at {address} ({error})", "Check the address, as in tcp://HOST:8786."
        ) from error
    with client, client.get_executor(pure=False) as executor:
        # As a task's result, the runner and its weights reach each worker once and survive the loss of any.
        shared = client.submit(partial(_Sealed, runner), key=f"fusecli-runner-{os.urandom(8).hex()}")
        running: dict[Future, Chunk] = {}
        window = max(1, sum(client.nthreads().values())) if fail_fast else _WINDOW

        def submit(chunk: Chunk) -> Future:
            return executor.submit(_run_sealed, shared, _Sealed([_absolute(job) for job in chunk]))

        try:
            for future in completed(submit, deque(chunks), running, window):
                if client.status != "running":
                    raise FusecliError(f"the scheduler at {address} is gone", "Start it again, and add --resume.")
                if future is None:
                    yield None
                elif future.cancelled() or future.exception():
                    failure = "cancelled" if future.cancelled() else repr(future.exception())
                    hint = "Check the workers' logs, and that they have this version of fusecli."
                    yield from failed(running.pop(future), f"the cluster couldn't run it ({failure})", hint)
                else:
                    yield from zip(running.pop(future), future.result(), strict=True)
        finally:
            if fail_fast and client.status == "running":
                wait(running)  # Dask can't stop a job that has started, and none may write after the run has ended
            executor.shutdown(wait=False)
