"""Running jobs on the user's Dask cluster. fusecli only connects to it, and opens no port itself.

All that travels is bytes and functions defined inside others, which Dask sends by value. So the scheduler needs no
fusecli, a worker without it fails cleanly, and no job can change what a later worker is given.
"""

import logging
import os
import pickle
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from typing import Any

from fusecli import __version__
from fusecli.base.errors import FusecliError
from fusecli.base.text import listed
from fusecli.batch.chunks import Chunk, ChunkWork, Result, completed, failed
from fusecli.engine.job import Job

_WINDOW = 4096  # chunks in flight: enough for a cluster that grows
_SAME_VERSION = f"Install fusecli {__version__} on every worker."


def _worker_functions() -> tuple[Callable[[], str], Callable[[str, str, bytes, bytes], bytes]]:
    def installed() -> str:
        try:
            return __import__("fusecli").__version__
        except ImportError:
            return "none"

    def run_chunk(version: str, run_id: str, work: bytes, jobs: bytes) -> bytes:
        import pickle
        import threading

        if installed() != version:  # a worker may have joined since they were checked
            raise RuntimeError(f"a worker has fusecli {installed()}")
        state = vars(threading.current_thread())
        if state.get("fusecli_run") != run_id:
            state.update(fusecli_run=run_id, fusecli_work=pickle.loads(work))
        return pickle.dumps(state["fusecli_work"](pickle.loads(jobs)))

    return installed, run_chunk


def _absolute(job: Job) -> Job:
    inputs = tuple(given._replace(path=os.path.abspath(given.path)) for given in job.inputs)
    return job._replace(inputs=inputs, output=os.path.abspath(job.output))


def _connect(address: str) -> Any:
    try:
        from distributed import Client
    except ImportError as error:
        hint = 'Install the extra: pip install ".[dask]" in fusecli\'s folder.'
        raise FusecliError("--scheduler needs Dask", hint) from error
    logging.disable()  # Dask logs tracebacks for what is reported here
    try:
        return Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        hint = "Check the address, as in tcp://HOST:8786."
        raise FusecliError(f"no Dask scheduler answers at {address} ({error})", hint) from error


def run_on_cluster(work: ChunkWork, chunks: Sequence[Chunk], address: str, fail_fast: bool) -> Iterator[Result]:
    """Dask distributes the chunks, and runs those of a dead worker again."""
    (installed, run_chunk), run_id = _worker_functions(), os.urandom(8).hex()
    with _connect(address) as client, client.get_executor(pure=False) as executor:
        versions = client.run(installed, on_error="ignore")
        if others := [f"{worker} has {version}" for worker, version in versions.items() if version != __version__]:
            raise FusecliError(f"this is fusecli {__version__}, but the worker {listed(others, 3)}", _SAME_VERSION)
        # As a task's result, the weights reach each worker once and survive the loss of any.
        shared = client.submit(bytes, pickle.dumps(work), key=f"fusecli-{run_id}")
        running: dict[Future, Chunk] = {}
        window = max(1, sum(client.nthreads().values())) if fail_fast else _WINDOW

        def submit(chunk: Chunk) -> Future:
            return executor.submit(
                run_chunk, __version__, run_id, shared, pickle.dumps(list(map(_absolute, chunk.jobs)))
            )

        try:
            for future in completed(submit, deque(chunks), running, window):
                if client.status != "running":
                    raise FusecliError(f"the scheduler at {address} is gone", "Start it again, and add --resume.")
                if future is None:
                    yield None
                elif future.cancelled() or future.exception():
                    failure = "cancelled" if future.cancelled() else repr(future.exception())
                    hint = f"Check the workers' logs. {_SAME_VERSION}"
                    yield failed(running.pop(future), f"the cluster couldn't run it ({failure})", hint)
                else:
                    yield running.pop(future), pickle.loads(future.result())
        finally:
            if fail_fast and client.status == "running":
                wait(running)  # Dask can't stop a job that has started, and none may write after the run has ended
            executor.shutdown(wait=False)
