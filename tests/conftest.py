"""Ways to drive the real command line, and the backends and block sizes to drive it on."""

import io
import json
import os
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from hypothesis import HealthCheck, settings

from fusecli.aggregate import api_blocks
from fusecli.backends.base import Budget
from fusecli.backends.choice import start_backend
from fusecli.cli.app import run
from fusecli.rows import padding

ROOT = Path(__file__).parent.parent
FUSECLI = [sys.executable, "-m", "fusecli"]

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(config, items):
    """Deselect the tests whose markers ask for what this machine lacks."""
    has_gpu = torch.cuda.is_available()
    present = {"cuda": has_gpu, "cupy": has_gpu and find_spec("cupy")}
    lacking = {name for name, is_present in present.items() if not is_present}
    unfit = {item for item in items if lacking & {marker.name for marker in item.iter_markers()}}
    config.hook.pytest_deselected(items=list(unfit))
    items[:] = [item for item in items if item not in unfit]


class Ran(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def lines(self):
        """What --json printed."""
        return [json.loads(line) for line in self.out.splitlines()]


def _checked(ran, status):
    assert "Traceback" not in ran.err and "This is a bug" not in ran.err, ran.err
    assert status is None or ran.status == status, f"exit status {ran.status}\n{ran.err}"
    return ran


def call(*arguments, status=0):
    """Run the command line in this process, which is quick. Pipes, signals and workers need `spawn`."""
    out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
    with redirect_stdout(out), redirect_stderr(err), pytest.raises(SystemExit) as ended:
        run([str(argument) for argument in arguments])
    return _checked(Ran(ended.value.code or 0, out.buffer.getvalue().decode(), err.buffer.getvalue().decode()), status)


def spawn(*arguments, status=0, **options):
    """Run the command line as a process of its own; `options` go to subprocess.run."""
    done = subprocess.run([*FUSECLI, *map(str, arguments)], capture_output=True, timeout=120, **options)
    return _checked(Ran(done.returncode, done.stdout.decode(errors="surrogateescape"), done.stderr.decode()), status)


def watch(command, stream, terminal=True, **variables):
    """All that a command writes to "stdout" or "stderr", when that is a terminal or else a pipe."""
    screen, device = os.openpty() if terminal else os.pipe()
    streams = {"stdout": subprocess.DEVNULL, stream: device}
    with subprocess.Popen(command, env=os.environ | variables, **streams) as process:
        os.close(device)
        shown = b""
        with open(screen, "rb", 0) as reader, suppress(OSError):  # a closed terminal gives an error, not an end
            while piece := reader.read(4096):
                shown += piece
    assert process.returncode == 0
    return shown


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "caches"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)  # it would hide a missing flush


@pytest.fixture(
    params=[
        pytest.param(("numpy", "cpu"), id="numpy"),
        pytest.param(("torch", "cpu"), id="torch"),
        pytest.param(("torch", "cuda"), id="torch-cuda", marks=pytest.mark.cuda),
        pytest.param(("cupy", "cuda"), id="cupy", marks=pytest.mark.cupy),
    ]
)
def place(request):
    """A backend and its device."""
    return request.param


@pytest.fixture(params=[1 << 30, 60, 1], ids=["whole", "few-rows", "single-rows"])
def in_any_blocks(request, monkeypatch):
    """The sizes of block in which `aggregate_multiscale` works."""
    monkeypatch.setattr(api_blocks, "BLOCK_ELEMENTS", request.param)


@pytest.fixture(params=["whole", "few-rows", "split-rows"])
def everywhere(request, place, monkeypatch):
    """Flags for each backend, with blocks that hold a small file whole, a few of its rows, or part of a row."""
    budgets = {
        "few-rows": Budget(tile=400, block=3000, scores=200, tokens=16, total_bytes=1 << 30),
        "split-rows": Budget(tile=20, block=100, scores=12, tokens=3, total_bytes=1 << 30),
    }
    if request.param in budgets:
        monkeypatch.setattr(start_backend(*place), "budget", budgets[request.param])
        monkeypatch.setattr(padding, "MASK_TILE", budgets[request.param].scores // 2)
    return ["--backend", place[0], "--device", place[1]]
