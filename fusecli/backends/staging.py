"""The way to a device and back: a stream and two reused host buffers for each worker.

A worker waits for its own copies, so a buffer is free again when the call returns. Reading, copying, computing
and writing overlap because the workers are at different stages.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Protocol

import numpy as np

from fusecli.backends.base import Lane
from fusecli.base.errors import DeviceError


def forbid_tf32() -> None:
    """TF32 products keep three digits. Set before cuBLAS starts, this overrides every other setting."""
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"


def out_of_memory(device: str) -> DeviceError:
    return DeviceError(
        f"{device} is out of memory", "Free up to 2 GB on it, choose another with --device cuda:N, or use --device cpu."
    )


def missing_device(device: str, count: int) -> DeviceError:
    return DeviceError(
        f"{device} was asked for, but CUDA sees {count or 'no'} GPU{'' if count == 1 else 's'}",
        "Check nvidia-smi and CUDA_VISIBLE_DEVICES, or use --device cpu.",
    )


class HostBuffer:
    """Grows to the largest request and is then reused, since pinning memory is slow."""

    def __init__(self, allocate_bytes: Callable[[int], np.ndarray]) -> None:
        self._allocate_bytes, self._memory = allocate_bytes, np.empty(0, "u1")

    def take(self, count: int, storage: str) -> np.ndarray:
        nbytes = count * np.dtype(storage).itemsize
        if nbytes > len(self._memory):
            self._memory = self._allocate_bytes(1 << (nbytes - 1).bit_length())
        return self._memory[:nbytes].view(storage)


class DeviceLane(Lane, Protocol):
    def active(self) -> AbstractContextManager[None]:
        """Direct this thread's work to the lane's stream."""


class LanePool:
    """Lanes outlive their threads, so the jobs of a batch share buffers and streams."""

    def __init__(self, make_lane: Callable[[], DeviceLane]) -> None:
        self._make_lane = make_lane
        self._idle = [make_lane()]

    def expect_halves(self, count: int) -> bool:
        return False

    @contextmanager
    def lane(self) -> Iterator[Lane]:
        try:
            lane = self._idle.pop()
        except IndexError:
            lane = self._make_lane()
        try:
            with lane.active():
                yield lane
        finally:
            self._idle.append(lane)
