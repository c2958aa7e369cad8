"""The table of formats, and telling a file's from its name and its first bytes."""

import os
import re
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import NamedTuple

from fusecli.base.errors import FileError
from fusecli.base.text import counted, portable
from fusecli.files.source import COPY_AGAIN, Source
from fusecli.files.stores import OpenFile

Reader = Callable[[Source, OpenFile], None]


class Format(NamedTuple):
    name: str
    suffixes: tuple[str, ...]
    description: str
    signature: bytes  # a pattern for the first bytes
    reader: str  # MODULE.FUNCTION under fusecli.files, imported when such a file is met


_INDEX_SUFFIX = ".safetensors.index.json"
_ZIP = rb"PK\x03\x04.{26}"
# The four high bytes of a safetensors header's length are zero, which they are in no text.
SAFETENSORS = Format(
    "safetensors", (".safetensors",), "a safetensors file", rb".{4}\0{4}\s*\{", "safetensors_reader.read_file"
)
NPY = Format("npy", (".npy",), "a NumPy .npy file", rb"\x93NUMPY", "numpy_reader.read_npy")
PARQUET = Format("parquet", (".parquet",), "a Parquet file", rb"PAR1", "arrow_reader.read_parquet")
FORMATS = (
    SAFETENSORS,
    NPY,
    PARQUET,
    Format(
        "index",
        (_INDEX_SUFFIX,),
        "a JSON file",
        rb"(\xef\xbb\xbf)?\s*\{[^\0]*\Z",
        "safetensors_reader.read_index",
    ),
    Format(
        "torch",
        (".pt", ".pth", ".ckpt"),
        "a PyTorch .pt file (a zip archive or pickle)",
        _ZIP + rb"[^\0]*?/data\.pkl|\x80.{1,19}\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19",
        "pickles.torch_reader.read_torch",
    ),
    Format("npz", (".npz",), "a NumPy .npz zip archive", _ZIP + rb"[^\0]*?\.npy", "numpy_reader.read_npz"),
    Format("pickle", (".pkl", ".pickle"), "a Python pickle", rb"\x80[\x02-\x05]", "pickles.plain_reader.read_pickle"),
    Format("hdf5", (".h5", ".hdf5"), "an HDF5 file", rb"(.{512})?\x89HDF\r\n", "hdf5_reader.read_hdf5"),
    Format("arrow", (".arrow", ".feather"), "an Arrow file", rb"ARROW1|\xff{4}", "arrow_reader.read_arrow"),
)
_BY_SUFFIX = {suffix: format for format in FORMATS for suffix in format.suffixes}
# Tools save with torch.save under .pkl, and with pickle.dump under .pt.
_INTERCHANGEABLE = {"torch", "pickle"}
_FOREIGN = {
    b"version https://git-lfs": ("a Git LFS pointer, not the data", "Run `git lfs pull` to fetch it."),
    b"\x1f\x8b": ("a gzip archive", "Unpack it, or pipe it in: <(gunzip -c FILE)."),
    b"\x28\xb5\x2f\xfd": ("a zstd archive", "Unpack it, or pipe it in: <(zstd -dc FILE)."),
    b"x\x9c": ("compressed with zlib, as by joblib", "Save its arrays with np.savez."),
    b"GGUF": ("a GGUF file", "Save its tensors as safetensors."),
    b"PK\x03\x04": ("a zip archive of something else than tensors", "Unpack it, and name the files inside."),
}
_HEAD_BYTES = 520


def split_name(path: str) -> tuple[str, Format | None]:
    """A file's stem, and the format that its extension promises."""
    name = portable(path.rpartition(os.sep)[2])
    dot = len(name) - len(_INDEX_SUFFIX) if name.lower().endswith(_INDEX_SUFFIX, 1) else name.rfind(".", 1)
    return (name[:dot], _BY_SUFFIX.get(name[dot:].lower())) if dot > 0 else (name, None)


@cache
def reader_of(format: Format) -> Reader:
    module, _, function = format.reader.rpartition(".")
    return getattr(import_module(f"fusecli.files.{module}"), function)


def format_shown_by(file: OpenFile) -> Format | None:
    return _match(os.pread(file.descriptor, _HEAD_BYTES, 0))


def _match(head: bytes) -> Format | None:
    return next((format for format in FORMATS if re.match(format.signature, head, re.DOTALL)), None)


def identify(file: OpenFile) -> Format:
    """Libraries' own errors don't tell a failed download from a renamed file."""
    head, promised = os.pread(file.descriptor, _HEAD_BYTES, 0), split_name(file.path)[1]
    if promised and re.match(promised.signature, head, re.DOTALL):
        return promised
    found = _match(head)
    if not found and promised and promised.name == "torch" and head.startswith(b"PK\x03\x04") and len(head) > 64:
        return promised  # a TorchScript archive, or one that was zipped again
    if found and (not promised or {found.name, promised.name} == _INTERCHANGEABLE):
        return found
    if found and file.status.st_size >= 64:
        hint = "Download it again." if found.name == "index" else f"Rename it to end in {found.suffixes[0]}."
        raise FileError(f"this is {found.description}, renamed as another format", hint)
    if head and file.path.lower().endswith((".csv", ".tsv")):
        raise FileError("this is a table, which can't hold features", "Give it beside them, with --table.")
    raise _diagnose(head, promised)


def _diagnose(head: bytes, promised: Format | None) -> FileError:
    if not head:
        return FileError("the file is empty (0 bytes)", "Check the step that should have written it.")
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if text.startswith(b"<") and any(tag in text for tag in (b"<html", b"<!doctype", b"<head")):
        return FileError("this is an HTML page, not tensors", "The download went wrong: check its link and your login.")
    if head.startswith(b"PK\x05\x06"):
        return FileError("this is an empty zip archive", "Check the step that should have written it.")
    ends_in_a_zip_name = head.startswith(b"PK") and len(head) < 30 + int.from_bytes(head[26:28], "little")
    if len(head) <= 8 or ends_in_a_zip_name:
        return FileError(f"truncated after {counted(len(head), 'byte')}", COPY_AGAIN)
    for magic, (what, hint) in _FOREIGN.items():
        if head.startswith(magic):
            return FileError(f"this is {what}", hint)
    expected = promised.description if promised else "a file of tensors"
    hint = f"Check that it is the right file, and whole. The formats are {', '.join(f.suffixes[0] for f in FORMATS)}."
    return FileError(f"not {expected}: it starts with {head[:12]!r}", hint)
