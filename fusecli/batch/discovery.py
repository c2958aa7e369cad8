"""Turning the command line's inputs into groups of files, one group for each job."""

import os
import re
import sys
from codecs import BOM_UTF8
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import NamedTuple

from fusecli.base.errors import FileError, InputError, UsageError, os_errors_as
from fusecli.base.text import listed, natural_key
from fusecli.files.formats import split_name
from fusecli.files.inputs import STANDARD_STREAM, Input, find_input
from fusecli.files.overwrite import earlier_record, file_id, file_ids

_NOT_INPUTS = (".weights.safetensors", ".aggregated.safetensors", ".fused.safetensors")


class InputOptions(NamedTuple):
    paths: tuple[str, ...]
    files_from: str | None = None
    null: bool = False
    join: bool = False


class Found(NamedTuple):
    groups: Sequence[tuple[Input, ...]]
    batch: bool
    folders: list[str]  # each input argument's folder: itself if it is one, else the one it lies in


def find_inputs(options: InputOptions, output: str | None, spools: ExitStack) -> Found:
    if [*options.paths, options.files_from].count(STANDARD_STREAM) > 1:
        raise UsageError("standard input (-) is named twice", "It can be read only once; use <(...) for the other.")
    if not options.paths and options.files_from is None:
        raise UsageError("no input is given", "Name files or folders, - for standard input, or --files-from LIST.")
    paths = [*options.paths, *(_read_list(options.files_from, options.null) if options.files_from is not None else ())]
    if not paths:
        raise InputError("the list names no file", "Check the command that made it.", options.files_from)
    aliased = [_split_alias(path) if options.join else (None, path) for path in paths]
    is_folder = [path != STANDARD_STREAM and os.path.isdir(path) for _, path in aliased]
    places = (path if folder else os.path.dirname(path) for (_, path), folder in zip(aliased, is_folder, strict=True))
    piped = {STANDARD_STREAM, "/dev/stdin", *(path for _, path in aliased if path.startswith("/dev/fd/"))}
    folders = list(
        dict.fromkeys(place for place, (_, path) in zip(places, aliased, strict=True) if path not in piped)
    ) or ["."]
    if options.join and any(is_folder):
        if not all(is_folder):
            raise UsageError(
                "--join was given both files and folders", "Give one file, or one folder, for each modality."
            )
        return Found(_pair_folders(aliased, output), True, folders[:1])
    if options.join:
        return Found([tuple(find_input(path, spools, alias) for alias, path in aliased)], False, folders)
    groups = [
        (Input(file, split_name(file)[0]) if folder else find_input(file, spools),)
        for path, folder in zip(paths, is_folder, strict=True)
        for file in ([os.path.join(path, name) for name in _search(path, output)] if folder else [path])
    ]
    return Found(groups, len(paths) > 1 or any(is_folder) or options.files_from is not None, folders)


def _read_list(path: str, null: bool) -> list[str]:
    source = sys.stdin.fileno() if path == STANDARD_STREAM else path
    with os_errors_as(path), open(source, "rb") as file:
        text = os.fsdecode(file.read().removeprefix(BOM_UTF8))
    if not null and "\0" in text:
        raise InputError(
            "the list holds NUL bytes", "Add -0 if they separate the names; otherwise save it as UTF-8.", path
        )
    names = text.split("\0") if null else re.split(r"[\r\n]", text)
    return [os.path.join(".", name) if name == STANDARD_STREAM else name for name in names if name.strip()]


def _split_alias(text: str) -> tuple[str | None, str]:
    alias, sign, path = text.partition("=")
    return (alias, path) if sign and alias and "/" not in alias and not os.path.exists(text) else (None, text)


def _pair_folders(folders: Sequence[tuple[str | None, str]], output: str | None) -> list[tuple[Input, ...]]:
    """A file that lacks its partner fails as a job of its own, since the partner can't be opened."""
    stems = [alias or os.path.basename(os.path.abspath(folder)) for alias, folder in folders]
    names = sorted({name for _, folder in folders for name in _search(folder, output)}, key=_path_key)
    return [
        tuple(Input(os.path.join(folder, name), stem) for (_, folder), stem in zip(folders, stems, strict=True))
        for name in names
    ]


def _path_key(path: str) -> list[str]:
    return [natural_key(part) for part in path.split(os.sep)]


def _search(folder: str, output: str | None) -> list[str]:
    """The inputs under `folder`, as paths relative to it."""
    left_out = file_ids([output] if output and (os.path.isdir(output) or _is_merged_result(output)) else [])
    if not (found := list(_walk(folder, "", left_out, {file_id(os.stat(folder))}))):
        raise FileError(
            "this folder holds no *.safetensors input",
            f"Files that end in {listed(_NOT_INPUTS)} are left out; name those, and other formats, "
            "one by one or with --files-from.",
            folder,
        )
    return found


def _is_merged_result(path: str) -> bool:
    with os_errors_as(path):
        return (
            os.path.isfile(path) and (record := earlier_record(path)) is not None and (not record or "merged" in record)
        )


def _is_folder(entry: os.DirEntry[str]) -> bool:
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()  # a link may be a loop


def _walk(root: str, below: str, left_out: set[tuple[int, int]], ancestors: set[tuple[int, int]]) -> Iterator[str]:
    folder = os.path.join(root, below)
    with os_errors_as(folder), os.scandir(folder) as listing:
        entries = [(entry.name, _is_folder(entry)) for entry in listing]
    for name, is_folder in sorted(entries, key=lambda entry: natural_key(entry[0])):
        path = os.path.join(below, name)
        # macOS puts a ._ file of attributes beside each file on foreign disks.
        if not is_folder and (not name.endswith(".safetensors") or name.endswith(_NOT_INPUTS) or name.startswith("._")):
            continue
        identity = file_ids([os.path.join(root, path)]) if is_folder or left_out else set()
        if identity & (left_out | ancestors):
            continue
        yield from _walk(root, path, left_out, ancestors | identity) if is_folder else [path]
