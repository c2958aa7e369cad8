"""Positional writes, and temporary files that are written and read back."""

import math
import os
from collections.abc import Sequence

import numpy as np

from fusecli.base.errors import os_errors_as
from fusecli.base.slicing import Box, extent
from fusecli.files.stores import OpenFile


def write_exactly(descriptor: int, data: memoryview | bytes, address: int) -> None:
    while (put := os.pwrite(descriptor, data, address)) < len(data):
        data, address = data[put:], address + put


def bytes_of(values: np.ndarray) -> memoryview:
    return np.ascontiguousarray(values).reshape(-1).view("u1").data


class ScratchFile(OpenFile):
    """A file without a name, by default in TMPDIR. It goes when this object does."""

    def __init__(self, folder: str | None = None) -> None:
        import tempfile

        path = folder or "the temporary folder (TMPDIR)"
        with os_errors_as(path, "can't be written"):
            self._file = tempfile.TemporaryFile(buffering=0, dir=folder)  # noqa: SIM115
        super().__init__(path, self._file.fileno())

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()

    def write(self, address: int, data: memoryview | bytes) -> None:
        with os_errors_as(self.path, "can't be written"):
            write_exactly(self.descriptor, data, address)

    def write_box(self, address: int, shape: Sequence[int], box: Box, values: np.ndarray) -> None:
        """Write one box of the row-major array that starts at `address`."""
        axis = len(shape) - 1
        while axis > 0 and extent(box[axis]) == shape[axis]:
            axis -= 1
        stride = math.prod(shape[axis + 1 :]) * values.itemsize
        starts, size = [address + box[axis].start * stride], extent(box[axis]) * stride
        for outer in reversed(range(axis)):
            stride *= shape[outer + 1]
            starts = [index * stride + start for index in range(box[outer].start, box[outer].stop) for start in starts]
        data = bytes_of(values)
        with os_errors_as(self.path, "can't be written"):
            for i, start in enumerate(starts):
                write_exactly(self.descriptor, data[i * size : (i + 1) * size], start)
