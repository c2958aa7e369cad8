"""Files written by pickle.dump."""

from fusecli.base.errors import FileError
from fusecli.files.pickles.records import unpickle
from fusecli.files.pickles.spans import Span, report_damage
from fusecli.files.pickles.storages import Storages
from fusecli.files.pickles.walk import add_tensors
from fusecli.files.source import Source, truncated
from fusecli.files.stores import OpenFile


def read_pickle(source: Source, file: OpenFile) -> None:
    with report_damage(file.path):
        try:
            content, _, end = unpickle(Span(file, 0, file.status.st_size))
        except EOFError as error:
            raise truncated(file, "its pickle promises more") from error
        if left := file.status.st_size - end:
            raise FileError(
                f"{left:,} bytes follow its pickle, as after several pickle.dump calls on one file",
                "Save one dict or list that holds everything.",
            )
        add_tensors(source, file, content, Storages(lambda _: None))
