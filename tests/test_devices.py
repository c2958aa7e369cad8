"""Choosing a device, and what happens when one fails. None of this needs a GPU."""

import numpy as np
import pytest
import torch
from conftest import call
from safetensors.numpy import load_file, save_file

from fusecli.backends import choice, staging, torch_backend
from fusecli.backends.base import Budget
from fusecli.backends.choice import Placement, Work, start_backend

X = np.random.default_rng(0).normal(size=(40, 6, 5)).astype("f4")
AVERAGE = ["aggregate", "in.safetensors", "--mode", "average", "-o", "out.safetensors", "--json"]
CPU = ("numpy", "cpu")


@pytest.fixture(autouse=True)
def files():
    save_file({"x": X}, "in.safetensors")


@pytest.fixture
def small_blocks(monkeypatch):
    """A torch backend of its own, which cuts the input into ten blocks."""
    backend = torch_backend.TorchBackend("cpu")
    backend.budget = Budget(tile=120, block=120, scores=120, tokens=4, total_bytes=1 << 30)
    monkeypatch.setattr(
        "fusecli.engine.job.start_backend", lambda *place: start_backend(*CPU) if place == CPU else backend
    )


def check_result():
    np.testing.assert_allclose(load_file("out.safetensors")["aggregated"], X.mean(1, dtype="f8"), atol=1e-6)


@pytest.mark.parametrize(
    ("work", "cupy", "first"),
    [
        (Work(0, 15e9), True, CPU),
        (Work(1e10, 1e7), True, CPU),
        (Work(2e12, 9e9), True, ("cupy", "cuda")),
        (Work(2e12, 9e9), False, CPU),
        (Work(5e12, 1e9), False, ("torch", "cuda")),
        (Work(5e12, 1e9, jobs=50_000), True, CPU),
    ],
)
def test_auto_takes_a_gpu_only_for_work_that_repays_it(monkeypatch, work, cupy, first):
    monkeypatch.setattr(choice, "has_gpu_driver", lambda: True)
    monkeypatch.setattr(choice, "find_spec", lambda _: cupy)
    candidates = Placement().candidates(work, cores=16)
    assert (candidates[0], candidates[-1]) == (first, CPU)
    assert CPU not in Placement("cuda").candidates(work, cores=16)
    assert Placement("cpu").candidates(work, cores=16) == [CPU]


@pytest.mark.parametrize(
    "flags", ["--device cuda:97", "--device cuda:97 --backend torch", "--device cuda:97 --dry-run"]
)
def test_a_missing_device_is_an_error(flags, tmp_path):
    error = call(*AVERAGE, *flags.split(), status=1).err
    assert "cuda:97" in error and "--device cpu" in error
    assert torch.backends.cuda.is_built() or "CPU-only" in error
    assert [path.name for path in tmp_path.iterdir()] == ["in.safetensors"]


def test_under_auto_a_gpu_that_cannot_start_leaves_the_job_on_the_cpu(monkeypatch):
    monkeypatch.setattr(Placement, "candidates", lambda *_: [("cupy", "cuda:97"), ("torch", "cuda:97"), CPU])
    (line,) = call(*AVERAGE).lines
    assert (line["backend"], line["device"]) == CPU
    check_result()


@pytest.mark.parametrize("auto", [True, False])
def test_a_device_that_runs_out_of_memory_half_way(monkeypatch, small_blocks, tmp_path, auto):
    loads, load = iter(range(100)), torch_backend.TorchLane.load

    def failing(*arguments):
        if next(loads) == 4:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return load(*arguments)

    monkeypatch.setattr(torch_backend.TorchLane, "load", failing)
    monkeypatch.setattr(Placement, "candidates", lambda *_: [("torch", "cpu"), *[CPU] * auto])
    ran = call(*AVERAGE, status=0 if auto else 1)
    if auto:
        assert ran.lines[0]["backend"] == "numpy"
        check_result()
    else:
        assert "out of memory" in ran.err
        assert [path.name for path in tmp_path.iterdir()] == ["in.safetensors"]


def test_host_buffers_are_reused_across_blocks_and_jobs(monkeypatch, small_blocks):
    buffers, take = set(), staging.HostBuffer.take

    def watched(*arguments):
        buffers.add((taken := take(*arguments)).ctypes.data)
        return taken

    monkeypatch.setattr(staging.HostBuffer, "take", watched)
    for _ in range(3):
        call(*AVERAGE, "--backend", "torch", "--threads", 1)
        check_result()
    assert len(buffers) == 2


@pytest.mark.parametrize("flags", ["--device tpu", "--device cuda --backend numpy", "--device cpu --backend cupy"])
def test_flags_that_name_no_place(flags):
    assert flags.split()[1] in call(*AVERAGE, *flags.split(), status=2).err
