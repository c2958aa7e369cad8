"""Scores in the reports of probe and fit."""

from fusecli.cli.console import Cell, Printer
from fusecli.learning.scores import Score


def score_cell(to: Printer, score: Score, number_format: str, emphasis: str, width: int = 0) -> Cell:
    rest = f" {'±' if to.has_unicode else '+-'} {score.error:{number_format}}"
    if score.worst_column is not None:
        rest += f", worst column {score.worst_column:{number_format}}"
    return [(f"{score.value:{number_format}}".rjust(width), emphasis), (rest, "dim")]


def baseline_text(has_classes: bool) -> str:
    return "always the commonest class" if has_classes else "always the mean"
