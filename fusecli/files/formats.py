"""Telling what a file is from its name and its first bytes. Libraries' own errors don't tell these cases apart."""

import os

from fusecli.base.errors import FileError
from fusecli.base.text import counted
from fusecli.files.source import OpenFile

INDEX_SUFFIX = ".safetensors.index.json"
_BY_SUFFIX = {
    INDEX_SUFFIX: "index",
    ".safetensors": "safetensors",
    ".npy": "npy",
    ".npz": "npz",
    ".pt": "torch",
    ".pth": "torch",
    ".ckpt": "torch",
}
_DESCRIPTIONS = {
    "index": "a JSON file",
    "safetensors": "a safetensors file",
    "npy": "a NumPy .npy file",
    "npz": "a NumPy .npz zip archive",
    "torch": "a PyTorch .pt file (a zip archive or pickle)",
}
_TORCH_LEGACY_MAGIC = b"\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19"
_FOREIGN = {
    b"version https://git-lfs": ("a Git LFS pointer, not the data", "Run `git lfs pull` to fetch it."),
    b"\x1f\x8b": ("a gzip archive", "Unpack it, or pipe it in: <(gunzip -c FILE)."),
    b"\x28\xb5\x2f\xfd": ("a zstd archive", "Unpack it, or pipe it in: <(zstd -dc FILE)."),
    b"\x89HDF": ("an HDF5 file", "Save its arrays as safetensors, .npy or .npz."),
    b"GGUF": ("a GGUF file", "Save its tensors as safetensors."),
    b"PAR1": ("a Parquet file", "Save its columns as safetensors, .npy or .npz."),
    b"PK\x03\x04": ("a zip archive of something else than tensors", "Unpack it, and name the files inside."),
    b"\x80": ("a plain Python pickle, which can't be read without running it", "Save the tensors with safetensors."),
}
COPY_AGAIN = "Download or copy it again."


def split_name(path: str) -> tuple[str, str | None]:
    """A file's stem, and the format that its extension promises."""
    name = os.path.basename(path)
    for suffix, promised in _BY_SUFFIX.items():
        if name.lower().endswith(suffix):
            return name[: -len(suffix)], promised
    return os.path.splitext(name)[0], None


def truncated(file: OpenFile, promise: str) -> FileError:
    return FileError(f"truncated: {file.status.st_size:,} bytes are there, and {promise}", COPY_AGAIN)


def identify(file: OpenFile) -> str:
    head = os.pread(file.descriptor, 512, 0)
    promised, found = split_name(file.path)[1], _sniff(head)
    if found and promised in (None, found):
        return found
    if found and file.status.st_size >= 64:
        suffix = next(suffix for suffix, name in _BY_SUFFIX.items() if name == found)
        hint = "Download it again." if found == "index" else f"Rename it to end in {suffix}."
        raise FileError(f"this is {_DESCRIPTIONS[found]}, renamed as another format", hint)
    raise _diagnose(head, promised)


def _sniff(head: bytes) -> str | None:
    # The four high bytes of a safetensors header's length are zero, which they are in no text.
    if head[4:8] == bytes(4) and head[8:].lstrip().startswith(b"{"):
        return "safetensors"
    if head.startswith(b"\x93NUMPY"):
        return "npy"
    if head.startswith(b"PK\x03\x04"):
        first_member = head[30 : 30 + int.from_bytes(head[26:28], "little")]
        return "npz" if first_member.endswith(b".npy") else "torch" if first_member.endswith(b"/data.pkl") else None
    if head.startswith(b"\x80") and _TORCH_LEGACY_MAGIC in head[:32]:
        return "torch"
    return "index" if _text_start(head).startswith(b"{") and b"\0" not in head else None


def _text_start(head: bytes) -> bytes:
    return head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()


def _diagnose(head: bytes, promised: str | None) -> FileError:
    if not head:
        return FileError("the file is empty (0 bytes)", "Check the step that should have written it.")
    if _text_start(head).startswith(b"<") and any(tag in head.lower() for tag in (b"<html", b"<!doctype", b"<head")):
        return FileError("this is an HTML page, not tensors", "The download went wrong: check its link and your login.")
    if head.startswith(b"PK\x05\x06"):
        return FileError("this is an empty zip archive", "Check the step that should have written it.")
    if len(head) <= (16 if head[0] == 0x80 else 8) or (
        head.startswith(b"PK") and len(head) < 30 + int.from_bytes(head[26:28], "little")
    ):
        return FileError(f"truncated after {counted(len(head), 'byte')}", COPY_AGAIN)
    for magic, (what, hint) in _FOREIGN.items():
        if head.startswith(magic):
            return FileError(f"this is {what}", hint)
    expected = _DESCRIPTIONS[promised] if promised else "a safetensors, .npy, .npz or .pt file"
    return FileError(f"not {expected}: it starts with {head[:12]!r}", "Check that it is the right file, and whole.")
