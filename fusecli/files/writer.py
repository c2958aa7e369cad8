"""Writing tensors piece by piece, in any order. The safetensors library can only write whole arrays."""

import io
import json
import math
import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fusecli.base.dtypes import BF16, DType
from fusecli.base.errors import InputError
from fusecli.base.slicing import Box
from fusecli.base.text import listed
from fusecli.files.descriptor import write_box, write_exactly
from fusecli.files.source import check_header_size

_PREALLOCATE_BYTES = 1 << 20


class TensorSpec(NamedTuple):
    name: str
    dtype: DType
    shape: tuple[int, ...]
    axes: tuple[str, ...] = ()

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.bits // 8


class FilePlan(NamedTuple):
    header: bytes
    offsets: dict[str, int]
    nbytes: int


def is_npy(path: str) -> bool:
    return path.lower().endswith(".npy")


def plan_safetensors(tensors: Sequence[TensorSpec], metadata: Mapping[str, str]) -> FilePlan:
    entries: dict[str, object] = {"__metadata__": metadata}
    starts, end = {}, 0
    # Widest elements first, so that every tensor is aligned.
    for name, dtype, shape, _ in sorted(tensors, key=lambda tensor: -tensor.dtype.bits):
        if name in entries or name.encode(errors="replace").decode() != name:
            raise InputError(
                f"the result can't hold a tensor named {name}: the name is taken or invalid",
                "Use --output-name, or leave it out of --keep.",
            )
        starts[name], end = end, end + math.prod(shape) * dtype.itemsize
        entries[name] = {"dtype": dtype.name, "shape": shape, "data_offsets": (starts[name], end)}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    header = len(text).to_bytes(8, "little") + text
    check_header_size(len(header))
    return FilePlan(header, {name: len(header) + start for name, start in starts.items()}, len(header) + end)


def plan_npy(tensors: Sequence[TensorSpec]) -> FilePlan:
    from numpy.lib import format as npy

    result, *others = tensors
    if others:
        raise InputError(
            f"a .npy file holds one array, but this job also yields {listed(other.name for other in others)}",
            "Write a .safetensors file instead.",
        )
    if result.dtype == BF16:
        raise InputError("a .npy file can't hold bfloat16", "Write a .safetensors file, or choose another --dtype.")
    stream = io.BytesIO()
    npy.write_array_header_1_0(
        stream, {"descr": f"<{result.dtype.storage}", "fortran_order": False, "shape": result.shape}
    )
    return FilePlan(stream.getvalue(), {result.name: stream.tell()}, stream.tell() + result.nbytes)


class Writer(NamedTuple):
    descriptor: int
    offsets: Mapping[str, int]

    @classmethod
    def start(cls, descriptor: int, plan: FilePlan) -> "Writer":
        # Reserving the space finds a full disk before the work, and makes the writes faster.
        if plan.nbytes >= _PREALLOCATE_BYTES and hasattr(os, "posix_fallocate"):
            os.posix_fallocate(descriptor, 0, plan.nbytes)
        write_exactly(descriptor, plan.header, 0)
        return cls(descriptor, plan.offsets)

    def write(self, name: str, shape: Sequence[int], box: Box, stored: np.ndarray) -> None:
        """Write one box of the tensor `name`, seen as having `shape`."""
        write_box(self.descriptor, self.offsets[name], shape, box, stored)

    def after(self, tensors: Sequence[TensorSpec]) -> "Writer":
        """A writer whose rows follow those of `tensors`."""
        return Writer(self.descriptor, {tensor.name: self.offsets[tensor.name] + tensor.nbytes for tensor in tensors})
