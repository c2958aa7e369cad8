"""--scheduler, against a real Dask cluster on this machine."""

import os
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
from conftest import call, spawn
from distributed import Client, LocalCluster
from reference import random_weights, weights_flags
from test_batches import AVERAGE, FUSE, contents, make_inputs, statuses
from test_interruptions import SLOW, finish, is_writing, started, wait_for

NOT_INSTALLED = "raise ModuleNotFoundError('fusecli')"


def local_cluster(workers):
    return LocalCluster(n_workers=workers, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0")


@pytest.fixture(scope="module")
def cluster():
    """Its workers start in another folder than the tests', so relative paths mean nothing to them."""
    with local_cluster(2) as cluster:
        yield cluster


@pytest.mark.parametrize("command", [AVERAGE, FUSE, ["fuse"]], ids=["aggregate", "new weights", "given weights"])
def test_a_cluster_gives_the_results_and_failures_of_a_local_run(cluster, command):
    make_inputs("in", [f"{i % 3}/{i}" for i in range(70)])[7].write_bytes(b"")
    if command == ["fuse"]:
        command = [*command, *weights_flags(random_weights([4, 6], 8), 2, "ab", "b")]
    local = call(*command, "in", "-o", "local", "--jobs", 1, "--json", status=1)
    arguments = [*command, "in", "-o", "out", "--scheduler", cluster.scheduler_address, "--json"]
    ran = call(*arguments, status=1)
    assert len(ran.lines) == 70 and statuses(ran) == statuses(local)
    assert "in/1/7.safetensors" in ran.err and "empty" in ran.err
    assert contents("out") == contents("local")

    make_inputs("in", ["1/7"])
    assert statuses(call(*arguments, "--resume")) == dict.fromkeys(statuses(local), "skipped") | {"7": "ok"}


def test_a_killed_worker_costs_no_result(cluster):
    make_inputs("in", range(70), rows=1, steps=400)
    spawn(*SLOW, "in", "-o", "local")
    with Client(cluster, set_as_default=False) as client:
        workers = [psutil.Process(pid) for pid in client.run(os.getpid).values()]
    with started(*SLOW, "in", "-o", "out", "--scheduler", cluster.scheduler_address) as run:
        wait_for(lambda: next(filter(is_writing, workers), None)).kill()
        assert finish(run) == (0, "")
    assert contents("out") == contents("local")


@pytest.fixture
def waiting():
    """A cluster without workers, and a run that has handed it its jobs."""
    make_inputs("in", "xy")
    with local_cluster(0) as idle, started(*AVERAGE, "in", "-o", "out", "--scheduler", idle.scheduler_address) as run:
        wait_for(lambda: len(idle.scheduler.tasks) > 1)
        yield idle, run


def test_a_signal_takes_the_runs_jobs_off_the_cluster(waiting):
    idle, run = waiting
    run.terminate()
    assert finish(run) == (143, "")
    wait_for(lambda: not idle.scheduler.tasks)


def test_a_lost_scheduler_ends_the_run(waiting):
    idle, run = waiting
    idle.close()
    status, errors = finish(run)
    assert status == 1 and "is gone" in errors and "Traceback" not in errors


def test_an_address_where_nothing_answers():
    make_inputs("in", "x")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{deaf.getsockname()[1]}"
        impatient = os.environ | {"DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "200ms"}
        ran = spawn(*AVERAGE, "in", "-o", "out", "--scheduler", address, env=impatient, status=1)
    assert f"no Dask scheduler answers at {address}" in ran.err
    assert not Path("out").exists()


def test_a_cluster_cannot_write_to_a_pipe(cluster):
    ran = call(*AVERAGE, *make_inputs("in", "x"), "-o", "-", "--scheduler", cluster.scheduler_address, status=2)
    assert "pipes" in ran.err


@pytest.fixture(scope="module")
def bare_cluster(tmp_path_factory):
    """A scheduler that can't import fusecli, and a function that adds a worker with a stand-in for it."""
    folder = tmp_path_factory.mktemp("cluster")

    def start(stand_in, *arguments):
        own = Path(tempfile.mkdtemp(dir=folder))
        environment = os.environ.copy()
        if stand_in:
            (own / "fusecli.py").write_text(stand_in)
            environment["PYTHONPATH"] = str(own)
        return subprocess.Popen([sys.executable, "-m", *arguments], cwd=own, env=environment, stderr=subprocess.DEVNULL)

    @contextmanager
    def running(stand_in, *arguments):
        with start(stand_in, *arguments, "--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0") as process:
            try:
                yield
            finally:
                process.terminate()

    @contextmanager
    def worker(stand_in):
        with running(
            stand_in, "distributed.cli.dask_worker", client.scheduler.address, "--nthreads", "1", "--no-nanny"
        ):
            client.wait_for_workers(1, timeout=60)
            yield
        wait_for(lambda: not client.nthreads())

    address_file = str(folder / "scheduler.json")
    with (
        running(NOT_INSTALLED, "distributed.cli.dask_scheduler", "--port", "0", "--scheduler-file", address_file),
        Client(scheduler_file=address_file, set_as_default=False) as client,
    ):
        yield client.scheduler.address, worker


def test_the_scheduler_needs_no_fusecli(bare_cluster):
    address, worker = bare_cluster
    make_inputs("in", "xy")
    call(*FUSE, "in", "-o", "local")
    with worker(None):
        call(*FUSE, "in", "-o", "out", "--scheduler", address)
    assert contents("out") == contents("local")


@pytest.mark.parametrize(("stand_in", "found"), [(NOT_INSTALLED, "has none"), ('__version__ = "0.0.1"', "has 0.0.1")])
def test_a_worker_without_this_version_stops_the_run(stand_in, found, bare_cluster):
    address, worker = bare_cluster
    make_inputs("in", "xy")
    with worker(stand_in):
        error = call(*AVERAGE, "in", "-o", "out", "--scheduler", address, status=1).err
    assert found in error and "Install fusecli" in error and not Path("out").exists()


def test_a_late_worker_without_fusecli_fails_its_jobs(bare_cluster):
    address, worker = bare_cluster
    make_inputs("in", "xy")
    with (
        started(*AVERAGE, "in", "-o", "out", "--scheduler", address) as run,
        Client(address, set_as_default=False) as client,
    ):
        wait_for(lambda: client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)) > 1)
        with worker(NOT_INSTALLED):
            status, errors = finish(run)
    assert status == 1 and "a worker has fusecli none" in errors and not Path("out").exists()
