"""An opened input: its tensors, and the files that they come from."""

import os
import stat
from contextlib import ExitStack
from typing import NamedTuple

from fusecli.base import limits
from fusecli.base.errors import FileError
from fusecli.base.text import size_text
from fusecli.files.tensors import Tensor


class OpenFile(NamedTuple):
    path: str
    descriptor: int
    status: os.stat_result


class Source(ExitStack):
    """Readers fill one in; leaving it as a context closes its files."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self.path = path
        self.format = "safetensors"
        self.tensors: dict[str, Tensor] = {}
        self.metadata: dict[str, str] = {}
        self.files: list[OpenFile] = []

    def open(self, path: str, spool: int | None = None) -> OpenFile:
        # Without O_NONBLOCK, opening a named pipe that nobody writes to would hang.
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK) if spool is None else os.dup(spool)
        self.callback(os.close, descriptor)
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            what = "a folder" if stat.S_ISDIR(status.st_mode) else "a pipe or a device"
            raise FileError(f"this is {what}, not a file", "Name a file of tensors.", path)
        self.files.append(OpenFile(path, descriptor, status))
        return self.files[-1]

    def add(self, name: str, tensor: Tensor) -> None:
        if name in self.tensors:
            raise FileError(f"two tensors are named {name}", "Rename one of them and save the file again.")
        check_tensor_count(len(self.tensors) + 1)
        self.tensors[name] = tensor

    def check_unchanged(self) -> None:
        """What was read from a file that changed meanwhile may be half old and half new."""
        for path, descriptor, before in self.files:
            now = os.fstat(descriptor)
            if (now.st_size, now.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
                what = "truncated" if now.st_size < before.st_size else "changed"
                raise FileError(
                    f"{what} while it was being read", "Let whatever writes it finish, then run again.", path
                )


def check_tensor_count(count: int) -> None:
    if count > limits.TENSORS:
        raise FileError(f"it holds more tensors than the limit of {limits.TENSORS:,}", "Split it into several files.")


def check_header_size(nbytes: int) -> None:
    if nbytes > limits.HEADER_BYTES:
        raise FileError(
            f"its header of {size_text(nbytes)} is over the limit of {limits.HEADER_BYTES >> 20} MiB",
            "Use several files, each with fewer tensors or less metadata.",
        )


def check_expansion(expanded_bytes: int, file: OpenFile) -> None:
    if expanded_bytes > max(limits.EXPANSION_FLOOR_BYTES, limits.EXPANSION * file.status.st_size):
        raise FileError(
            f"its {size_text(file.status.st_size)} would expand to {size_text(expanded_bytes)}, "
            f"over the limit of {limits.EXPANSION} times",
            "If you trust it, save its tensors again as safetensors.",
        )
