"""Scores of predictions on held-out rows, with their standard errors."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fusecli.learning.targets import Targets


class Score(NamedTuple):
    value: float
    error: float
    worst_column: float | None = None  # of several target columns


def score(predicted: np.ndarray, actual: np.ndarray, balanced: bool, clusterings: Sequence[np.ndarray] = ()) -> Score:
    """Each of `clusterings` gives every row a number, which it shares with rows that may not be independent of it."""
    if actual.dtype.kind == "f":
        found, influence = _r_squared(predicted, actual)
    else:
        found, influence = _balanced_accuracy(predicted == actual, actual if balanced else np.zeros_like(actual))
    return found._replace(error=max([found.error, *(_clustered_error(influence, one) for one in clusterings)]))


def _balanced_accuracy(is_right: np.ndarray, actual: np.ndarray) -> tuple[Score, np.ndarray]:
    """The mean of each class's share of right predictions, and how far each row moves it."""
    _, class_of_row, counts = np.unique(actual, return_inverse=True, return_counts=True)
    right, classes = np.bincount(class_of_row, is_right), len(counts)
    shares = right / counts
    # One more right and one more wrong row, so that a few rows that all agree don't pass for certainty.
    smoothed = (right + 1 / classes) / (counts + 2 / classes)
    error = np.sqrt(np.sum(smoothed * (1 - smoothed) / counts)) / classes
    influence = (is_right - shares[class_of_row]) / (classes * counts[class_of_row])
    return Score(float(shares.mean()), float(error)), influence


def _r_squared(predicted: np.ndarray, actual: np.ndarray) -> tuple[Score, np.ndarray]:
    """The mean of the columns' own, so that one in large units can't hide another. Constant ones don't count."""
    varies = np.ptp(actual, 0) > 0
    if not varies.any():
        return Score(0.0, 0.0), np.zeros(len(actual))
    errors = (predicted - actual)[:, varies] ** 2
    deviations = (actual - actual.mean(0))[:, varies] ** 2
    unexplained = errors.sum(0) / deviations.sum(0)
    influence = ((unexplained * deviations - errors) / deviations.sum(0)).mean(1)  # by the delta method
    worst = float(1 - unexplained.max()) if actual.shape[1] > 1 else None
    return Score(float(1 - unexplained.mean()), float(np.linalg.norm(influence)), worst), influence


def _clustered_error(influence: np.ndarray, cluster_of_row: np.ndarray) -> float:
    totals = np.bincount(np.unique(cluster_of_row, return_inverse=True)[1], influence)
    return float(np.linalg.norm(totals) * np.sqrt(len(totals) / max(1, len(totals) - 1)))


def baseline_prediction(targets: Targets, training_rows: np.ndarray, count: int) -> np.ndarray:
    """Always the commonest class, or the mean."""
    seen = targets.values[training_rows]
    return np.broadcast_to(np.bincount(seen).argmax() if targets.classes else seen.mean(0), (count, *seen.shape[1:]))
