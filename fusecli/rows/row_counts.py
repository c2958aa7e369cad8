"""How many rows found their partners, for the report."""

from collections.abc import Iterable
from typing import NamedTuple

from fusecli.base.text import counted


class RowCounts(NamedTuple):
    kept: int = 0
    dropped: int = 0
    masked: int = 0  # of the kept ones, those that lack a partner
    in_table: int = 0  # of the kept ones
    table: int = 0  # all of the table's rows, which the jobs of a run share

    def notes(self, is_whole_run: bool = True) -> list[str]:
        notes = []
        for count, fate in ((self.dropped, "left out"), (self.masked, "kept, with padding for what is absent")):
            if count:
                notes.append(f"{counted(count, 'row')} without a partner {'was' if count == 1 else 'were'} {fate}")
        if is_whole_run and self.table > self.in_table:
            notes.append(f"{counted(self.table - self.in_table, 'row')} of the table went unused")
        return notes


def total_of(each: Iterable[RowCounts]) -> RowCounts:
    kept, dropped, masked, in_table, table = zip(RowCounts(), *each, strict=True)
    return RowCounts(sum(kept), sum(dropped), sum(masked), sum(in_table), max(table))
