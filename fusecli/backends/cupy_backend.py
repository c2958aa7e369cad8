"""Streaming through CuPy, which starts much sooner than torch. Its arithmetic is NumPy's."""

from collections.abc import Iterator
from contextlib import contextmanager

import cupy
import cupyx
import numpy as np
from cupy.cuda.compiler import CompileException

from fusecli.backends import base
from fusecli.backends.base import Array
from fusecli.backends.numpy_backend import NumpyOps
from fusecli.backends.staging import HostBuffer, LanePool, forbid_tf32, missing_device, out_of_memory
from fusecli.base.dtypes import DType
from fusecli.base.errors import DeviceError
from fusecli.base.minifloats import decode, encode


@contextmanager
def _device_errors(index: int) -> Iterator[None]:
    try:
        yield
    except cupy.cuda.memory.OutOfMemoryError as error:
        raise out_of_memory(f"cuda:{index}") from error
    except (RuntimeError, ImportError, CompileException) as error:  # from CUDA, or from parts of it that are missing
        if "out of memory" in str(error) or "ALLOC_FAILED" in str(error):
            raise out_of_memory(f"cuda:{index}") from error
        cause = str(error).strip().partition("\n")[0]
        raise DeviceError(f"CuPy can't use cuda:{index} ({cause})", "Use --backend torch or --device cpu.") from error


class CupyLane(NumpyOps):
    xp = cupy

    def __init__(self, index: int) -> None:
        self._index = index
        with _device_errors(index), cupy.cuda.Device(index):
            self._stream = cupy.cuda.Stream(non_blocking=True)
        self._inbound, self._outbound = (HostBuffer(lambda nbytes: cupyx.empty_pinned(nbytes, "u1")) for _ in range(2))

    @contextmanager
    def active(self) -> Iterator[None]:
        with _device_errors(self._index), cupy.cuda.Device(self._index), self._stream, np.errstate(all="ignore"):
            yield
            self._stream.synchronize()

    def squared_length(self, values: Array) -> Array:
        return (values * values).sum(-1)

    def matmul(self, left: Array, right: Array, into: Array) -> None:
        into[...] = left @ right

    def allocate(self, count: int, storage: str) -> np.ndarray:
        return self._inbound.take(count, storage)

    def load(self, stored: np.ndarray, dtype: DType, as_dtype: DType) -> Array:
        # Cross the bus in the order of memory, and put the axes back on the other side.
        order = np.argsort(stored.strides, kind="stable")[::-1].tolist()
        dense = stored.transpose(order)
        arrived = cupy.empty(dense.shape, dense.dtype)
        arrived.set(np.ascontiguousarray(dense), self._stream)
        self._stream.synchronize()
        return self.cast(decode(arrived, dtype, cupy), as_dtype).transpose(np.argsort(order).tolist())

    def store(self, values: Array, dtype: DType) -> np.ndarray:
        stored = self._outbound.take(values.size, dtype.storage).reshape(values.shape)
        return cupy.ascontiguousarray(encode(values, dtype, cupy)).get(self._stream, out=stored)

    def synchronize(self) -> None:
        self._stream.synchronize()


class CupyBackend(LanePool):
    name = "cupy"

    def __init__(self, device: str) -> None:
        forbid_tf32()
        index = int(device.partition(":")[2] or 0)
        try:
            count = cupy.cuda.runtime.getDeviceCount()
        except cupy.cuda.runtime.CUDARuntimeError:
            count = 0
        if index >= count:
            raise missing_device(device, count)
        super().__init__(lambda: CupyLane(index))
        self.device, self.budget = f"cuda:{index}", base.GPU_BUDGET
