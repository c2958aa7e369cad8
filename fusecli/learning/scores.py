"""Scores of predictions on held-out rows, with their standard errors."""

from typing import NamedTuple

import numpy as np

from fusecli.learning.targets import Targets


class Score(NamedTuple):
    value: float
    error: float  # if the rows are independent
    worst_column: float | None = None  # of several target columns


def accuracy(predicted: np.ndarray, actual: np.ndarray) -> Score:
    return balanced_accuracy(predicted == actual, np.zeros_like(actual))


def balanced_accuracy(is_right: np.ndarray, actual: np.ndarray) -> Score:
    """The mean of each class's share of right predictions."""
    counts = np.bincount(actual)
    right, counts = np.bincount(actual, is_right)[counts > 0], counts[counts > 0]
    # One more right and one more wrong row, so that a few rows that all agree don't pass for certainty.
    smoothed = (right + 1 / len(counts)) / (counts + 2 / len(counts))
    return Score(
        float(np.mean(right / counts)), float(np.sqrt(np.sum(smoothed * (1 - smoothed) / counts)) / len(counts))
    )


def r_squared(predicted: np.ndarray, actual: np.ndarray) -> Score:
    """The mean of the columns' own, so that one in large units can't hide another. Constant ones don't count."""
    varies = np.ptp(actual, 0) > 0
    if not varies.any():
        return Score(0.0, 0.0)
    errors, deviations = (predicted - actual)[:, varies] ** 2, (actual - actual.mean(0))[:, varies] ** 2
    unexplained = errors.mean(0) / deviations.mean(0)
    influence = ((errors - unexplained * deviations) / deviations.mean(0)).mean(1)  # of each row, by the delta method
    worst = float(1 - unexplained.max()) if actual.shape[1] > 1 else None
    return Score(float(1 - unexplained.mean()), float(influence.std() / np.sqrt(len(actual))), worst)


def score(predicted: np.ndarray, rows: np.ndarray, targets: Targets, balanced: bool) -> Score:
    actual = targets.values[rows]
    if not targets.classes:
        return r_squared(predicted, actual)
    return balanced_accuracy(predicted == actual, actual) if balanced else accuracy(predicted, actual)


def baseline_prediction(targets: Targets, training_rows: np.ndarray, count: int) -> np.ndarray:
    """Always the commonest class, or the mean."""
    seen = targets.values[training_rows]
    return np.broadcast_to(np.bincount(seen).argmax() if targets.classes else seen.mean(0), (count, *seen.shape[1:]))
