"""How to train. Importing this doesn't import torch."""

from typing import NamedTuple

from fusecli.base.errors import InputError
from fusecli.fusion.weights import NewWeights


class Settings(NamedTuple):
    start: NewWeights
    residual: bool
    dropout: float
    epochs: int
    patience: int
    batch_size: int
    learning_rate: float
    validation: float

    def validation_rows(self, rows: int) -> int:
        if rows < 2:
            raise InputError(f"training and validation need a row each, and the inputs have {rows}", "Give more rows.")
        return min(rows - 1, max(1, round(rows * self.validation)))
