"""Searching a folder for inputs."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

from fusecli.base.errors import FileError, os_errors_as
from fusecli.base.text import counted, listed, natural_key, shell_words
from fusecli.files.formats import FORMATS, SAFETENSORS, Format
from fusecli.files.overwrite import FileId, earlier_record, file_id, file_ids

_NOT_INPUTS = (".weights.safetensors", ".aggregated.safetensors", ".fused.safetensors")
_BY_EXTENSION = {suffix[1:]: format for format in FORMATS for suffix in format.suffixes if suffix != ".ckpt"}


def search(folder: str, left_out: Collection[FileId]) -> list[str]:
    """Paths below `folder`, in natural order. One that can't be listed is among them, so that it fails as a job."""
    by_format: dict[Format | None, list[str]] = defaultdict(list)
    with os_errors_as(folder):
        for path, format in _walk(folder, "", left_out, {file_id(os.stat(folder))}):
            by_format[format].append(path)
    unlisted = by_format.pop(None, [])
    if SAFETENSORS in by_format and not _is_a_merge_of_the_others(folder, by_format):
        return by_format[SAFETENSORS] + unlisted
    if len(by_format) > 1:
        by_format = dict(sorted(by_format.items(), key=lambda pair: -len(pair[1])))
        kinds = [os.path.splitext(paths[0])[1] for paths in by_format.values()]
        counts = listed(
            counted(len(paths), f"{kind} file") for kind, paths in zip(kinds, by_format.values(), strict=True)
        )
        command = shell_words(["find", folder, "-name", f"*{kinds[0]}"])
        hint = f"Name the folder that holds one kind, or list them: {command} | sort -V | fusecli ... --files-from -"
        raise FileError(f"this folder holds {counts}, which may be the same samples twice", hint, folder)
    if not by_format and not unlisted:
        raise FileError(
            "this folder holds no file of tensors",
            f"Hidden files are left out, and those that end in {listed(_NOT_INPUTS)}; name them one by one.",
            folder,
        )
    return next(iter(by_format.values()), []) + unlisted


def _is_a_merge_of_the_others(folder: str, by_format: Mapping[Format | None, Sequence[str]]) -> bool:
    """A merged result that was left among its inputs would hide them."""
    if len(by_format) == 1 or len(by_format[SAFETENSORS]) >= max(map(len, by_format.values())):
        return False
    return all("merged" in (earlier_record(os.path.join(folder, path)) or ()) for path in by_format[SAFETENSORS])


def _walk(
    root: str, below: str, left_out: Collection[FileId], ancestors: set[FileId]
) -> Iterator[tuple[str, Format | None]]:
    inodes = {inode for _, inode in left_out}
    with os.scandir(os.path.join(root, below)) as listing:
        entries = [entry for entry in listing if entry.name[0] != "." and entry.name != "lost+found"]
    for entry in sorted(entries, key=lambda entry: natural_key.__wrapped__(entry.name)):
        path, is_link = below + entry.name, entry.is_symlink()
        if os.path.isdir(entry) if is_link else entry.is_dir():  # a link may be a loop
            identity = file_ids([entry.path])
            if identity.isdisjoint(left_out) and identity.isdisjoint(ancestors):
                try:
                    yield from _walk(root, path + os.sep, left_out, ancestors | identity)
                except PermissionError:
                    yield path, None
        elif (format := _BY_EXTENSION.get(entry.name.rpartition(".")[2])) and not path.endswith(_NOT_INPUTS):
            may_be_left_out = inodes and (is_link or entry.inode() in inodes or len(entries) < 1000)
            if "." in entry.name and not (may_be_left_out and not file_ids([entry.path]).isdisjoint(left_out)):
                yield path, format
