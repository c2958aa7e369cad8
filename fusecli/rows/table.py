"""The table of labels that --table adds to every input of a run."""

import os
from collections.abc import Sequence
from contextlib import ExitStack

from fusecli.base.errors import FileError, os_errors_as
from fusecli.files.formats import format_shown_by, split_name
from fusecli.files.inputs import find_input, open_input
from fusecli.files.source import Source
from fusecli.files.tensors import Tensor, tensor_of, text_tensor
from fusecli.rows.id_index import IdIndex
from fusecli.rows.id_signs import other_spelling
from fusecli.rows.steps import ABSENT


def open_any(path: str, opened: ExitStack) -> Source:
    """A file of tensors, or else a CSV or TSV table. It stays open as long as `opened`."""
    given = find_input(path, opened)
    with os_errors_as(path):
        source = opened.enter_context(Source(path, given.stem))
        file = source.open(path, given.spool)
        if not split_name(path)[1] and (path.lower().endswith((".csv", ".tsv")) or not format_shown_by(file)):
            from fusecli.files.tables.csv_reader import read_csv

            source.format = "csv"
            read_csv(source, file)
            return source
    return opened.enter_context(open_input(given))


class Table:
    """It is read once, and then serves all jobs."""

    def __init__(self, path: str, file_ids: Sequence[str] = ()) -> None:
        self.opened = ExitStack()
        self.path, self.source = path, open_any(path, self.opened)
        self.file_ids = file_ids  # of the run's inputs, for counting those that the table lacks
        self.indexes: dict[Tensor, IdIndex] = {}
        self._lacking: dict[IdIndex, tuple[int, str | None]] = {}
        self._in_memory: dict[Tensor, Tensor] = {}

    def __reduce__(self) -> tuple[type, tuple[str, Sequence[str]]]:
        return Table, (os.path.abspath(self.path), self.file_ids)

    def files_lacking(self, index: IdIndex) -> tuple[int, str | None]:
        """How many of the run's files aren't in `index`, and how it spells them otherwise, if it does."""
        if index not in self._lacking:
            ids = text_tensor(self.file_ids).values()
            lacking = ids[index.rows_of(ids) == ABSENT]
            self._lacking[index] = max(1, len(lacking)), other_spelling(lacking, index.ids)
        return self._lacking[index]

    def column(self, tensor: Tensor, or_text: bool) -> Tensor:
        """As numbers if it holds only those, and quick to read at any row. `or_text` lets unclear ones pass."""
        if tensor not in self._in_memory:
            try:
                typed = tensor.typed()
            except FileError:
                if not or_text:
                    raise
                typed = tensor
            is_plain = len(typed.shape) == 1 and typed.dtype.kind in ("integer", "float") and typed.dtype.bits != 16
            self._in_memory[tensor] = tensor_of(typed.values()) if is_plain else typed
        return self._in_memory[tensor]
