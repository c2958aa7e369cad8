"""Streaming through torch. The CPU takes the same path as a GPU, without a stream or pinning."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
import torch

from fusecli.backends import base
from fusecli.backends.staging import HostBuffer, LanePool, forbid_tf32, missing_device, out_of_memory
from fusecli.backends.torch_ops import TorchOps
from fusecli.base.dtypes import DType
from fusecli.base.errors import DeviceError


def start_device(name: str) -> torch.device:
    """The device, ready for full float32 arithmetic."""
    device = torch.device(name)
    if device.type == "cpu":
        return device
    if not torch.backends.cuda.is_built():
        raise DeviceError(
            f"{name} was asked for, but this torch ({torch.__version__}) is a CPU-only build",
            "Install a CUDA build of torch, or use --device cpu.",
        )
    forbid_tf32()
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if (device.index or 0) >= count:
        raise missing_device(name, count)
    torch.backends.cuda.matmul.fp32_precision = "ieee"
    with device_errors(device):
        return torch.zeros(1, device=device).device


@contextmanager
def device_errors(device: torch.device) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        # Memory that runs out inside CUDA or cuBLAS doesn't raise torch's own OutOfMemoryError.
        if "can't allocate memory" in str(error):  # the host's, whatever the device
            raise MemoryError from error
        if "out of memory" in str(error) or "ALLOC_FAILED" in str(error):
            raise out_of_memory(str(device)) from error
        if "CUDA" in str(error):
            cause = str(error).partition("\n")[0]
            raise DeviceError(f"{device} can't be used ({cause})", "Check nvidia-smi, or use --device cpu.") from error
        raise


class TorchLane(TorchOps):
    def __init__(self, device: torch.device) -> None:
        self._device, self._on_gpu = device, device.type == "cuda"
        with device_errors(device):
            self._stream = torch.cuda.Stream(device) if self._on_gpu else None
        self._inbound, self._outbound = HostBuffer(self._host_bytes), HostBuffer(self._host_bytes)

    def _host_bytes(self, nbytes: int) -> np.ndarray:
        return torch.empty(nbytes, dtype=torch.uint8, pin_memory=self._on_gpu).numpy()

    @contextmanager
    def active(self) -> Iterator[None]:
        torch.set_num_threads(1)  # the workers are the threads
        stream = torch.cuda.stream(self._stream) if self._stream else nullcontext()
        with device_errors(self._device), torch.inference_mode(), stream:
            yield
            self.synchronize()

    def allocate(self, count: int, storage: str) -> np.ndarray:
        return self._inbound.take(count, storage)

    def load(self, stored: np.ndarray, dtype: DType, as_dtype: DType) -> torch.Tensor:
        arrived = torch.from_numpy(stored).view(getattr(torch, dtype.common_name)).to(self._device)
        return arrived.to(getattr(torch, as_dtype.common_name), copy=not self._on_gpu)

    def store(self, values: torch.Tensor, dtype: DType) -> np.ndarray:
        stored = self._outbound.take(values.numel(), dtype.storage).reshape(values.shape)
        values = self.cast(values, dtype)
        torch.from_numpy(stored).view(values.dtype).copy_(values)
        return stored

    def synchronize(self) -> None:
        if self._stream:
            self._stream.synchronize()


class TorchBackend(LanePool):
    name = "torch"

    def __init__(self, device_name: str) -> None:
        device = start_device(device_name)
        super().__init__(lambda: TorchLane(device))
        self.device = str(device)
        self.budget = base.GPU_BUDGET if device.type == "cuda" else base.CPU_BUDGET
