"""Signals, full disks and rival runs: each result is whole or absent, nothing lingers, and --resume finishes.

A run is stopped with SIGSTOP while it is seen to be writing, so that what follows meets it in that state.
"""

import errno
import json
import os
import resource
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from signal import SIG_DFL, SIG_IGN, SIGCONT, SIGHUP, SIGINT, SIGKILL, SIGSTOP, SIGTERM, signal

import psutil
import pytest
from conftest import FUSECLI, call, spawn
from reference import random_tensors, save
from test_batches import AVERAGE, both_commands, contents, make_inputs, statuses, stems_in

from fusecli.base.cores import usable_cores

# A wide fusion is slow even on small files, so a run spends most of its time with a result half written.
SLOW = ["fuse", "--hidden-dim", "256", "--heads", "8"]
needs_workers = pytest.mark.skipif(usable_cores() < 2, reason="one core runs no workers")


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prepared")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        make_inputs("in", range(100), rows=1, steps=400)
        spawn(*SLOW, "in", "-o", "out")
    return folder


@pytest.fixture
def expected(prepared):
    """Fills the folder `in`, and gives what an undisturbed run makes of it."""
    subprocess.run(["cp", "-Rp", prepared / "in", "in"], check=True)
    return contents(prepared / "out")


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not (value := condition()):
        assert time.monotonic() < deadline, "the awaited state never came"
        time.sleep(0.002)
    return value


def scraps():
    return set(Path("out").glob(".*"))


def members(run):
    """The living processes of the run's group, orphans too."""
    found = []
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            if os.getpgid(pid) == run.pid and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                found.append(psutil.Process(pid))
    return found


def is_writing(process):
    return any(file.path.endswith(".partial") for file in process.open_files())


@contextmanager
def started(*arguments, ignored=(), stdin=None, stdout=subprocess.DEVNULL):
    """A run in a process group of its own, none of which outlives the test."""

    def set_signals():
        for number in (SIGINT, SIGHUP):
            signal(number, SIG_IGN if number in ignored else SIG_DFL)

    streams = {"stdin": stdin, "stdout": stdout, "stderr": subprocess.PIPE}
    with subprocess.Popen([*FUSECLI, *map(str, arguments)], process_group=0, preexec_fn=set_signals, **streams) as run:
        try:
            yield run
        finally:
            if members(run):
                os.killpg(run.pid, SIGKILL)


def freeze_while_writing(run, results=1):
    def caught():
        assert run.poll() is None, run.stderr.read()
        if not scraps() or len(os.listdir("out")) - len(scraps()) < results:
            return None
        os.killpg(run.pid, SIGSTOP)
        wait_for(lambda: all(process.status() == psutil.STATUS_STOPPED for process in members(run)))
        if writers := [process for process in members(run) if is_writing(process)]:
            return writers
        return os.killpg(run.pid, SIGCONT)

    return wait_for(caught)


def finish(run):
    """Let it go on, and give its exit status and errors once all its processes are gone."""
    with suppress(ProcessLookupError):
        os.killpg(run.pid, SIGCONT)
    run.wait(30)
    wait_for(lambda: not members(run))
    return run.returncode, run.stderr.read().decode()


@pytest.mark.parametrize("number", [SIGINT, SIGTERM, SIGKILL], ids=lambda number: number.name)
@pytest.mark.parametrize(("jobs", "send"), [(1, os.kill), (2, os.kill), (2, os.killpg)], ids=["one", "parent", "group"])
def test_a_signal_leaves_whole_results_and_resume_finishes(expected, number, jobs, send):
    with started(*SLOW, "in", "-o", "out", "--jobs", jobs) as run:
        freeze_while_writing(run)
        send(run.pid, number)
        assert finish(run) == (-SIGKILL if number == SIGKILL else 128 + number, "")
    assert number == SIGKILL or not scraps()
    done = {name: data for name, data in contents("out").items() if not name.startswith(".")}
    assert done and done.items() <= expected.items()

    ran = spawn(*SLOW, "in", "-o", "out", "--resume", "--json")
    assert {Path(line["output"]).name for line in ran.lines if line["status"] == "skipped"} == set(done)
    assert contents("out") == expected


@pytest.mark.parametrize(("number", "flags"), [(SIGINT, []), (SIGHUP, []), (SIGKILL, []), (SIGTERM, ["--merge"])])
def test_a_signal_leaves_the_earlier_result_of_a_single_file(number, flags):
    (path,) = make_inputs("in", ["x"], rows=8, steps=4000)
    quick = [*AVERAGE, path, "-o", "out/x.safetensors"]
    call(*quick)
    earlier = contents("out")
    with started(*SLOW, path, "-o", "out/x.safetensors", *flags) as run:
        freeze_while_writing(run)
        run.send_signal(number)
        assert finish(run) == (-SIGKILL if number == SIGKILL else 128 + number, "")
    assert len(scraps()) == (number == SIGKILL) and earlier.items() <= contents("out").items()
    assert statuses(call(*quick, "--resume", "--json")) == {"x": "skipped"}
    assert contents("out") == earlier


def test_a_signal_ends_the_wait_for_standard_input():
    with started(*AVERAGE, "-", stdin=subprocess.PIPE) as run:
        run.stdin.write(bytes(1 << 20))  # returns once the run is reading
        run.terminate()
        assert finish(run) == (143, "")
    assert not contents(".")


def test_a_signal_ends_a_run_whose_reader_has_stalled(expected, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    with suppress(BlockingIOError):
        while True:
            os.write(writer, bytes(4096))
    os.set_blocking(writer, True)
    with open(reader), open(writer, "w"), started(*SLOW, "in", "-o", "out", "-j", 1, "--json", stdout=writer) as run:
        wait_for(Path("out/0.safetensors").exists)
        wait_for(lambda: psutil.Process(run.pid).status() == psutil.STATUS_SLEEPING)
        run.terminate()
        assert run.wait(10) == 143


def test_a_signal_that_lands_where_exceptions_are_dropped_still_ends_the_run():
    """Python drops what is raised in a finalizer, and runs one after every import."""
    (path,) = make_inputs("in", ["x"], rows=8, steps=2000)
    script = """
import os, signal, weakref
from fusecli.__main__ import main

def pwrite_after_signal(*arguments, pwrite=os.pwrite):
    os.pwrite = pwrite
    weakref.finalize(set(), signal.raise_signal, signal.SIGTERM)
    return pwrite(*arguments)

os.pwrite = pwrite_after_signal
main()
"""
    done = subprocess.run([sys.executable, "-c", script, *SLOW, path, "-o", "out/"], capture_output=True, timeout=120)
    assert (done.returncode, done.stderr) == (143, b"")
    assert not contents("out")


def test_a_run_under_nohup_outlives_its_terminal(expected):
    with started(*SLOW, "in", "-o", "out", ignored=[SIGHUP]) as run:
        freeze_while_writing(run)
        os.killpg(run.pid, SIGHUP)
        assert finish(run) == (0, "")
    assert contents("out") == expected


@needs_workers
@pytest.mark.parametrize("number", [SIGTERM, SIGKILL], ids=lambda number: number.name)
def test_a_killed_worker_costs_no_result(expected, number):
    with open("log", "w") as log, started(*SLOW, "in", "-o", "out", "--jobs", 2, "--json", stdout=log) as run:
        worker, *_ = freeze_while_writing(run)
        assert worker.pid != run.pid
        worker.send_signal(number)
        assert finish(run) == (0, "")
    assert contents("out") == expected
    reported = [Path(json.loads(line)["output"]).name for line in Path("log").read_text().splitlines()]
    assert sorted(reported) == sorted(expected)


@needs_workers
def test_workers_killed_half_way_through_reporting_cost_no_result():
    os.mkdir("in")
    many_features = random_tensors(**{f"hidden_states.{i}": (1, 2, 2) for i in range(100)})
    for i in range(130):
        save(f"in/{i}.safetensors", many_features)
    with started(*AVERAGE, "in", "-o", "out", "--jobs", 2) as run:
        wait_for(lambda: any(Path("out").glob("*.safetensors")))
        run.send_signal(SIGSTOP)  # nobody reads the workers' reports now, which are more than a pipe holds
        workers = [process for process in members(run) if process.pid != run.pid]
        wait_for(lambda: all(worker.status() == psutil.STATUS_SLEEPING for worker in workers))
        for worker in workers:
            worker.kill()
        assert finish(run) == (0, "")
    assert len(contents("out")) == 130


def test_two_runs_share_a_folder(expected):
    with started(*SLOW, "in", "-o", "out") as first:
        freeze_while_writing(first)
        unfinished = scraps()
        spawn(*SLOW, "in", "-o", "out")
        assert scraps() == unfinished
        assert finish(first) == (0, "")
    assert contents("out") == expected


def test_a_run_keeps_what_a_rival_wrote_meanwhile_from_another_input():
    make_inputs("slow", ["x"], rows=4, steps=4000)
    make_inputs("quick", ["x"])
    with started(*SLOW, "slow", "-o", "out") as run:
        freeze_while_writing(run, results=0)
        call(*AVERAGE, "quick", "-o", "out")
        rival = Path("out/x.safetensors").read_bytes()
        status, errors = finish(run)
    assert status == 1 and "another input" in errors
    assert contents("out") == {"x.safetensors": rival}


@both_commands
def test_a_full_disk_fails_what_does_not_fit_and_keeps_earlier_results(command, monkeypatch):
    make_inputs("in", "xy")
    call(*command, "in", "-o", "out")
    earlier, pwrite = contents("out"), os.pwrite

    def with_little_room(descriptor, data, offset):
        if offset >= 100:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return pwrite(descriptor, data[: 100 - offset], offset)

    make_inputs("in", "yz", rows=3)
    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", with_little_room)
        ran = call(*command, "in", "-o", "out", "--resume", status=1)
    assert "out/y.safetensors: can't be written: no space left" in ran.err
    assert contents("out") == earlier
    assert statuses(call(*command, "in", "-o", "out", "--resume", "--json")) == {"x": "skipped", "y": "ok", "z": "ok"}


def test_a_file_size_limit_fails_the_large_results_alone():
    make_inputs("in", ["small"])
    make_inputs("in", ["medium"], rows=1000)
    make_inputs("in", ["large"], rows=50_000)

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))

    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    ran = spawn(*AVERAGE, "in", "-o", "out", status=1, preexec_fn=limit, env=environment)
    assert ran.err.count("file too large") == 2 and "ulimit -f" in ran.err
    assert stems_in("out") == {"small"}


def overwrite_the_end(path):
    with open(path, "r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(bytes(4))


@both_commands
@pytest.mark.parametrize(
    ("disturb", "message"),
    [
        (lambda path: os.truncate(path, 200), "truncated while"),
        (overwrite_the_end, "changed while"),
    ],
    ids=["truncated", "rewritten"],
)
def test_an_input_that_changes_while_it_is_read_fails_alone(command, disturb, message, monkeypatch):
    victim, _ = make_inputs("in", "xy", rows=20_000)
    os.utime(victim, (1, 1))
    preadv, pending = os.preadv, [victim]

    def disturb_once_planned(*arguments):
        while pending:
            disturb(pending.pop())
        return preadv(*arguments)

    monkeypatch.setattr(os, "preadv", disturb_once_planned)
    assert f"{victim}: {message}" in call(*command, "in", "-o", "out", "--jobs", 1, status=1).err
    assert stems_in("out") == {"y"}
