"""The weights file that lies beside a run's inputs."""

import filecmp
import os

from fusecli.base.errors import InputError, os_errors_as
from fusecli.batch.discovery import Found
from fusecli.fusion.storage import SIDECAR_NAME


def find_sidecar(found: Found) -> str:
    first = found.groups[0][0]
    path = os.path.join(found.folders[0], SIDECAR_NAME)
    if first.spool is not None or not os.path.lexists(path):
        raise InputError(
            f"fuse needs weights, and no {SIDECAR_NAME} lies beside the input",
            "Give --weights FILE for trained ones, or --hidden-dim H for new, untrained ones.",
            first.path,
        )
    beside = (os.path.dirname(given.path) for group in found.groups for given in group if given.spool is None)
    for folder in dict.fromkeys([*found.folders, *beside]):
        other = os.path.join(folder, SIDECAR_NAME)
        with os_errors_as(other):
            if other != path and os.path.exists(other) and not filecmp.cmp(path, other, shallow=False):
                raise InputError(
                    f"the inputs have different weights beside them: {path} and {other}",
                    "Choose one with --weights, or run the folders separately.",
                )
    return path
