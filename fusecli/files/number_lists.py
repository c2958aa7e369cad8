"""Lengths or offsets in a file of their own: text with a number on each line, or one tensor in any format."""

import os

import numpy as np

from fusecli.base.errors import FileError, os_errors_as
from fusecli.base.text import listed
from fusecli.files.formats import format_shown_by, reader_of
from fusecli.files.source import Source
from fusecli.files.stores import OpenFile
from fusecli.files.tensors import tensor_of

_MOST_BYTES = 1 << 30


def read_number_list(path: str) -> Source:
    """The file is closed again. Its numbers are in memory, as a tensor that goes by its path."""
    with os_errors_as(path), Source(path, path) as source:
        file = source.open(path)
        if format := format_shown_by(file):
            reader_of(format)(source, file)
        source.tensors = {path: tensor_of(_only_tensor(source) if format else _numbers_in_text(file))}
    return source


def _only_tensor(source: Source) -> np.ndarray:
    if len(source.tensors) == 1:
        (tensor,) = source.tensors.values()
        if tensor.dtype.kind in ("integer", "float") and len(tensor.shape) == 1 and tensor.nbytes <= _MOST_BYTES:
            return tensor.values()
    raise FileError(
        f"it isn't a lone list of numbers (its tensors are {listed(source.tensors, 6)})",
        "Give it as another input, with --join, and name the tensor instead of the file.",
        source.path,
    )


def _numbers_in_text(file: OpenFile) -> np.ndarray:
    text = os.pread(file.descriptor, min(file.status.st_size, _MOST_BYTES), 0).decode("utf-8-sig", "replace")
    lines = text.splitlines()
    try:
        return np.array([line for line in lines if line.strip()], "f8")
    except ValueError as error:
        number, line = next((i, line) for i, line in enumerate(lines, 1) if line.strip() and not _is_number(line))
        hint = "Save it as UTF-8 text with one number on each line, and nothing else."
        raise FileError(f"line {number} is {line[:40]!r}, which isn't a number", hint, file.path) from error


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True
