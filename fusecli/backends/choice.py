"""Choosing a backend from the flags and the size of the run, before any heavy library is imported."""

import os
import re
from collections.abc import Callable, Sequence
from functools import cache
from importlib.util import find_spec
from typing import NamedTuple

from fusecli.backends.base import Backend
from fusecli.backends.numpy_backend import NumpyBackend
from fusecli.base.errors import DeviceError, UsageError

# Rough rates, for an H100 beside 16 cores.
_CORE_FLOPS = 80e9
_CORE_SCALING = 0.6  # 16 cores are about five times as fast as one
_GPU_FLOPS = 10e12
_GPU_START_SECONDS = {"cupy": 1.6, "torch": 5.0}
_GPU_BYTES_PER_SECOND = 20e9
_GPU_SECONDS_PER_JOB = 2e-3


class Work(NamedTuple):
    flops: float = 0
    nbytes: float = 0
    jobs: int = 1


class Placement:
    def __init__(self, device: str = "auto", backend: str = "auto") -> None:
        self.device, self.backend = device, backend
        if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9][0-9]?))?", self.device):
            raise UsageError(f"unknown device {self.device}", "Use --device auto, cpu, cuda or cuda:N.")
        if self.backend == "numpy" and self.device.startswith("cuda"):
            raise UsageError(f"--backend numpy can't run on {self.device}", "Drop one of the two flags.")
        if self.backend == "cupy" and self.device == "cpu":
            raise UsageError("--backend cupy can't run on the cpu", "Drop one of the two flags.")

    def candidates(self, work: Work, cores: int) -> list[tuple[str, str]]:
        """The backends and devices to try, best first. Only `auto` ever has a CPU behind a GPU."""
        if self.backend == "cupy" or self.device.startswith("cuda"):
            return [(name, self.device.replace("auto", "cuda")) for name in self._gpu_backends()]
        on_cpu = [(self.backend.replace("auto", "numpy"), "cpu")]
        if self.device == "cpu" or self.backend == "numpy" or not work.flops or not has_gpu_driver():
            return on_cpu
        return [(name, "cuda") for name in self._gpu_backends() if self._gpu_wins(name, work, cores)] + on_cpu

    def _gpu_backends(self) -> list[str]:
        if self.backend != "auto":
            return [self.backend]
        return ["cupy", "torch"] if find_spec("cupy") else ["torch"]

    def _gpu_wins(self, name: str, work: Work, cores: int) -> bool:
        """Reading and writing cost the same on both sides, so they are left out."""
        start = 1.0 if self.backend == "torch" else _GPU_START_SECONDS[name]  # torch is then imported either way
        gpu = start + work.flops / _GPU_FLOPS + work.nbytes / _GPU_BYTES_PER_SECOND + work.jobs * _GPU_SECONDS_PER_JOB
        return gpu < work.flops / (_CORE_FLOPS * cores**_CORE_SCALING)


class Fallback:
    """Backends and devices, best first. One that fails is dropped, and its work is done again on the next."""

    def __init__(self, candidates: Sequence[tuple[str, str]]) -> None:
        self._candidates = list(candidates)

    def attempt[T](self, work: Callable[[str, str], T]) -> T:
        while True:
            try:
                return work(*self._candidates[0])
            except DeviceError:
                if len(self._candidates) == 1:
                    raise
                del self._candidates[0]


def has_gpu_driver() -> bool:
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not hidden and any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg")))


@cache
def start_backend(name: str, device: str) -> Backend:
    if name == "numpy":
        return NumpyBackend()
    if name == "torch":
        from fusecli.backends.torch_backend import TorchBackend

        return TorchBackend(device)
    try:
        from fusecli.backends.cupy_backend import CupyBackend
    except ImportError as error:
        raise DeviceError(
            "CuPy can't be imported", 'Install the extra (pip install ".[cupy]"), or use --backend torch.'
        ) from error
    return CupyBackend(device)
