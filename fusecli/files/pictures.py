"""The files of --plot."""

import os
from collections.abc import Collection
from importlib.util import find_spec
from typing import Any

from fusecli.base.errors import FileError, FusecliError, UsageError, os_errors_as
from fusecli.files.atomic import Destination, check_writable, whole_file
from fusecli.files.overwrite import FORCE_HINT, FileId, holds_data


def check_picture_name(path: str) -> None:
    if not path.lower().endswith((".png", ".svg")):
        raise UsageError(f"--plot can't draw {path}", "Use a name that ends in .png or .svg.")
    if not find_spec("matplotlib"):
        raise FusecliError("--plot needs matplotlib", 'Install the extra: pip install ".[plot]" in fusecli\'s folder.')


def check_picture_target(path: str, title: str, force: bool, protected: Collection[FileId]) -> None:
    """An earlier plot is known by the title in its metadata."""
    if holds_data(to := Destination(path), protected) and not force:
        with os_errors_as(path, "can't be written"), open(path, "rb") as file:
            if title.encode() not in file.read(2048):
                raise FileError("this file exists, and isn't an earlier plot", FORCE_HINT)
    check_writable(to)


def save_picture(figure: Any, path: str, title: str) -> None:
    from matplotlib import rc_context

    # Without a salt and with a date, the same plot would give other bytes each time.
    with (
        rc_context({"svg.hashsalt": title}),
        whole_file(Destination(path)) as descriptor,
        open(descriptor, "wb", closefd=False) as file,
    ):
        figure.savefig(file, format=os.path.splitext(path)[1][1:].lower(), metadata={"Title": title, "Date": None})
