"""Turning the command line's inputs into groups of files, one group for each job."""

import os
import re
import stat
import sys
from codecs import BOM_UTF8
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from typing import NamedTuple

from fusecli.base.errors import InputError, UsageError, os_errors_as
from fusecli.base.text import counted, natural_key, portable
from fusecli.batch.folders import search
from fusecli.files.formats import split_name
from fusecli.files.inputs import STANDARD_STREAM, Input, find_input, is_stream_mode
from fusecli.files.overwrite import FileId, earlier_record, file_ids
from fusecli.rows.options import Selection
from fusecli.rows.table import Table

_UTF_16 = re.compile(rb"\xff\xfe|\xfe\xff|(?:[^\0]\0){6}|(?:\0[^\0]){3}")


class InputOptions(NamedTuple):
    paths: tuple[str, ...]
    files_from: str | None = None
    null: bool = False
    join: bool = False
    table: str | None = None
    missing: str = "error"


class Found(NamedTuple):
    groups: Sequence[tuple[Input, ...]]
    batch: bool
    folders: list[str]  # each input argument's folder: itself if it is one, else the one it lies in
    table: Table | None = None
    notes: Sequence[str] = ()

    def added_to(self, selection: Selection) -> Selection:
        return selection._replace(table=self.table)


class _Argument(NamedTuple):
    alias: str | None
    path: str
    mode: int  # 0 if nothing is there

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def is_pipe(self) -> bool:
        return self.path == STANDARD_STREAM or is_stream_mode(self.mode)

    @property
    def has_place(self) -> bool:
        return (
            bool(self.mode)
            and self.path not in (STANDARD_STREAM, "/dev/stdin")
            and not self.path.startswith("/dev/fd/")
        )


def find_inputs(options: InputOptions, output: str | None, spools: ExitStack) -> Found:
    arguments = [_argument(path, options.join) for path in _paths(options)]
    places = (one.path if one.is_folder else os.path.dirname(one.path) for one in arguments if one.has_place)
    folders, are_folders = list(dict.fromkeys(places)) or ["."], [one.is_folder for one in arguments]
    left_out = _left_out(output, options.table) if any(are_folders) else set()
    if options.join and any(are_folders):
        if not all(are_folders):
            raise UsageError(
                "--join was given both files and folders", "Give one file, or one folder, for each modality."
            )
        found = _pair_folders(arguments, left_out, options.missing)
    elif options.join:
        found = Found([tuple(find_input(one.path, spools, one.alias) for one in arguments)], False, folders)
    else:
        is_batch = len(arguments) > 1 or any(are_folders) or options.files_from is not None
        found = Found([(given,) for given in _each_file(arguments, folders, left_out, spools)], is_batch, folders)
    if options.table is None:
        return found
    table = Table(options.table, [group[0].id or group[0].stem for group in found.groups])
    spools.enter_context(table.opened)
    return found._replace(table=table)


def _paths(options: InputOptions) -> list[str]:
    if [*options.paths, options.files_from].count(STANDARD_STREAM) > 1:
        raise UsageError("standard input (-) is named twice", "It can be read only once; use <(...) for the other.")
    if not options.paths and options.files_from is None:
        raise UsageError("no input is given", "Name files or folders, - for standard input, or --files-from LIST.")
    paths = [*options.paths, *(_read_list(options.files_from, options.null) if options.files_from is not None else ())]
    if not paths:
        raise InputError("the list names no file", "Check the command that made it.", options.files_from)
    return paths


def _read_list(path: str, null: bool) -> list[str]:
    with os_errors_as(path), open(sys.stdin.fileno() if path == STANDARD_STREAM else path, "rb") as file:
        data = file.read().removeprefix(BOM_UTF8)
    if _UTF_16.match(data):
        raise InputError("the list is UTF-16 text", "Save it as UTF-8, as by: iconv -f UTF-16 -t UTF-8", path)
    if not null and b"\0" in data:
        raise InputError("the list holds NUL bytes", "Add -0 if they separate the names, as from find -print0.", path)
    names = os.fsdecode(data).split("\0") if null else re.split(r"[\r\n]", os.fsdecode(data))
    return [os.path.join(".", name) if name == STANDARD_STREAM else name for name in names if name.strip()]


def _argument(text: str, may_have_alias: bool) -> _Argument:
    alias, sign, path = text.partition("=")
    if not (may_have_alias and sign and alias and "/" not in alias and not os.path.exists(text)):
        alias, path = "", text
    try:
        return _Argument(alias or None, path, 0 if path == STANDARD_STREAM else os.stat(path).st_mode)
    except OSError:
        return _Argument(alias or None, path, 0)


def _left_out(output: str | None, table: str | None) -> set[FileId]:
    """The table, and the output if it is a folder or an earlier merge of the same folder."""
    paths = [table] if table else []
    if output and os.path.isdir(output):
        paths.append(output)
    elif output and os.path.isfile(output):
        record = earlier_record(output)
        paths += [output] if record is not None and (not record or "merged" in record) else []
    return file_ids(paths)


def _input_below(folder: str, path: str, stem: str | None = None) -> Input:
    """Its id is `path` without the extension."""
    parent, slash, _ = path.rpartition(os.sep)
    own_stem = split_name(path)[0]
    return Input(os.path.join(folder, path), stem or own_stem, id=portable(parent) + slash + own_stem)


def _each_file(
    arguments: Sequence[_Argument], folders: Sequence[str], left_out: Collection[FileId], spools: ExitStack
) -> list[Input]:
    inputs: list[Input] = []
    for one in arguments:
        if one.is_folder:
            inputs += [_input_below(one.path, path) for path in search(one.path, left_out)]
        else:
            inputs.append(find_input(one.path, spools) if one.is_pipe else Input(one.path, split_name(one.path)[0]))
    if len(folders) > 1 and len({given.id or given.stem for given in inputs}) < len(inputs):
        root = common_parent(folders)  # which tells apart the files of one name
        ids = (_input_below(root, os.path.relpath(given.path, root)).id for given in inputs)
        return [given._replace(id=id) for given, id in zip(inputs, ids, strict=True)]
    return inputs


def common_parent(folders: Sequence[str]) -> str:
    return os.path.commonpath([os.path.abspath(folder) for folder in folders])


def _pair_folders(folders: Sequence[_Argument], left_out: Collection[FileId], missing: str) -> Found:
    """Files are partners if their paths agree up to the extension."""
    by_id = []
    for alias, folder, _ in folders:
        stem = alias or portable(os.path.basename(os.path.abspath(folder)))
        by_id.append(
            {given.id: given for given in (_input_below(folder, path, stem) for path in search(folder, left_out))}
        )
    ids = sorted({id for some in by_id for id in some}, key=lambda id: [natural_key(part) for part in id.split(os.sep)])
    groups = []
    for id in ids:
        if missing == "drop" and not all(id in some for some in by_id):
            continue
        if missing == "mask" and id not in by_id[0]:
            continue
        pairs = zip(by_id, folders, strict=True)
        groups.append(tuple(some.get(id) or _absent(some, one.path, id, missing) for some, one in pairs))
    if not groups:
        raise InputError(
            f"no file has a partner of the same name in each folder (the first is {ids[0]})", "Check the folders."
        )
    unused = len(ids) - len(groups)
    notes = [f"{counted(unused, 'name')} without a partner went unused"] if unused else []
    return Found(groups, True, [folders[0].path], notes=notes)


def _absent(others: dict[str, Input], folder: str, id: str, missing: str) -> Input:
    """Another file of the folder shows the shapes of what is masked. Otherwise the job fails, for lack of this file."""
    example = next(iter(others.values()))
    if missing == "mask":
        return example._replace(id=id, is_stand_in=True)
    return example._replace(path=os.path.join(folder, id + os.path.splitext(example.path)[1]), id=id)
