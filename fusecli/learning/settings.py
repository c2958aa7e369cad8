"""How to train, and what comes of it. Importing this doesn't import torch."""

from typing import NamedTuple

from fusecli.fusion.model import Design, Model
from fusecli.learning.scores import Score


class Settings(NamedTuple):
    design: Design
    fusions: tuple[str, ...]
    hidden: int
    dropout: float
    epochs: int
    patience: int
    batch_size: int
    learning_rate: float
    validation: float
    seed: int = 0


class Evaluation(NamedTuple):
    rows: int
    loss: float  # cross-entropy, or the squared error in the target's units
    score: Score
    baseline: float

    @property
    def merit(self) -> tuple[float, float]:
        """For comparing: of equal scores, that with the lower loss is better."""
        return self.score.value, -self.loss


class Trained(NamedTuple):
    model: Model
    validation: Evaluation  # at the best epoch, which it chose
    test: Evaluation | None
    best_epoch: int
    epochs: int
    device: str

    @property
    def evaluations(self) -> dict[str, Evaluation]:
        return {"validation": self.validation} | ({"test": self.test} if self.test else {})
