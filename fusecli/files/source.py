"""An opened input: its tensors, and the files that they come from."""

import os
import stat
from contextlib import ExitStack

from fusecli.base import limits
from fusecli.base.errors import FileError
from fusecli.base.text import size_text
from fusecli.files.stores import OpenFile
from fusecli.files.tensors import Tensor

COPY_AGAIN = "Download or copy it again."


class Source(ExitStack):
    """A format's reader fills one in; leaving it as a context closes its files."""

    def __init__(self, path: str, stem: str, checkpoint: bool = False) -> None:
        super().__init__()
        self.path, self.stem = path, stem  # a tensor that has no name is called by the stem
        self.checkpoint = checkpoint  # only tensors are wanted, and not text or lists of numbers
        self.id = stem  # of its row, if it is one sample
        self.is_stand_in = False  # for a file that is missing: only its shapes count
        self.format = ""
        self.tensors: dict[str, Tensor] = {}
        self.metadata: dict[str, str] = {}
        self.files: list[OpenFile] = []
        self.unnamed: set[str] = set()  # tensors that are items of a list or tuple, and so end in their position
        self.in_nested_lists: set[str] = set()  # those of them whose list is itself an item of a list

    def open(self, path: str, spool: int | None = None) -> OpenFile:
        descriptor = open_for_reading(path) if spool is None else os.dup(spool)
        self.callback(os.close, descriptor)
        file = OpenFile(path, descriptor)
        if not stat.S_ISREG(file.status.st_mode):
            what = "a folder" if stat.S_ISDIR(file.status.st_mode) else "a pipe or a device"
            raise FileError(f"this is {what}, not a file", "Name a file of tensors.", path)
        self.files.append(file)
        return file

    def add(self, name: str, tensor: Tensor) -> None:
        if name in self.tensors:
            raise FileError(f"two tensors are named {name}", "Rename one of them and save the file again.")
        check_tensor_count(len(self.tensors) + 1)
        self.tensors[name] = tensor

    def check_unchanged(self) -> None:
        """What was read from a file that changed meanwhile may be half old and half new."""
        for file in self.files:
            before, now = file.status, os.fstat(file.descriptor)
            if now.st_size != before.st_size or now.st_mtime_ns != before.st_mtime_ns:
                what = "truncated" if now.st_size < before.st_size else "changed"
                raise FileError(
                    f"{what} while it was being read", "Let whatever writes it finish, then run again.", file.path
                )


def open_for_reading(path: str) -> int:
    return os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # else a named pipe that nobody writes to would hang


def truncated(file: OpenFile, promise: str) -> FileError:
    return FileError(f"truncated: {file.status.st_size:,} bytes are there, and {promise}", COPY_AGAIN)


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
    """`expanded_bytes` is the size of all the file's tensors together."""
    if expanded_bytes > max(limits.EXPANSION_FLOOR_BYTES, limits.EXPANSION * file.status.st_size):
        raise FileError(
            f"its {size_text(file.status.st_size)} would expand to {size_text(expanded_bytes)}, "
            f"over the limit of {limits.EXPANSION} times",
            "If you trust it, save its tensors again as safetensors.",
        )
