"""Ridge regression in closed form, on standardised columns; classes are regressed as zeros and ones.

Rows are weighted so that all classes count alike. With fewer columns than rows it is solved from sums over the rows
(the primal form), and otherwise from the products of pairs of rows (the dual form).
"""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, chain, pairwise
from typing import NamedTuple, Protocol

import numpy as np

from fusecli.base.slicing import cut
from fusecli.learning.cholesky import Cholesky
from fusecli.learning.splits import Trial
from fusecli.learning.standardising import standardiser_of
from fusecli.learning.targets import Targets

_BLOCK_ELEMENTS = 1 << 22
_FLOAT64_UP_TO = 256  # columns; larger systems are solved in float32
# Penalties are 10^exponent times the training rows' weight. float32 sums leave no room for smaller ones.
_EXPONENTS = range(-5, 5)
_FLAT = 2e-3  # heavy penalties all classify alike, so the loss has levelled off once it falls by less
Map = Callable[..., Iterator]  # the built-in one, or a thread pool's


class Columns(Protocol):
    """A feature's pooled values for all rows, which needn't fit in memory."""

    @property
    def width(self) -> int: ...

    def read(self, rows: slice, columns: slice) -> np.ndarray: ...


class Task(NamedTuple):
    targets: Targets
    parts: np.ndarray  # each row's; -1 if it isn't used
    trials: Sequence[Trial]
    weights: np.ndarray  # each row's
    wanted: np.ndarray  # for regression, standardised

    @classmethod
    def of(cls, targets: Targets, parts: np.ndarray, trials: Sequence[Trial]) -> "Task":
        if not targets.classes:
            standardise = standardiser_of([targets.values], targets.values.shape[1])
            targets = targets._replace(values=standardise(targets.values).astype("f8"))  # which changes no R squared
            return cls(targets, parts, trials, np.ones(len(parts), "f4"), targets.values.astype("f4"))
        distinct, classes = np.unique(targets.values, return_inverse=True)
        is_seen = np.isin(parts, [part for trial in trials for part in trial.training])
        counts = np.bincount(classes[is_seen], minlength=len(distinct)).clip(1)
        weights = (counts.mean() / counts[classes]).astype("f4")
        return cls(targets._replace(values=classes, classes=len(counts)), parts, trials, weights, classes)

    def outputs(self, rows: np.ndarray) -> np.ndarray:
        """What the model should give."""
        if not self.targets.classes:
            return self.wanted[rows]
        return (self.wanted[rows, None] == np.arange(self.targets.classes)).astype("f4")

    def predictions(self, outputs: np.ndarray, mean_output: np.ndarray) -> np.ndarray:
        """Whole groups leave the classes unequal in training, and a weak model would always give the commonest."""
        if not self.targets.classes:
            return outputs
        return np.divide(outputs, mean_output, out=np.full(outputs.shape, -np.inf), where=mean_output > 0).argmax(1)

    def loss(self, squares: float, cross: float) -> float:
        """From Σ p² and Σ p y, for predictions p and wanted outputs y, both less the mean output.

        For regression it is the squared error, up to a constant. Shrinking all outputs changes no predicted class, so
        there it is minus their correlation, up to a factor.
        """
        if not self.targets.classes:
            return squares - 2 * cross
        return -cross / math.sqrt(squares) if squares > 0 else 0

    def rows_in(self, parts: Sequence[int]) -> np.ndarray:
        return np.flatnonzero(np.isin(self.parts, parts))


def choose_penalty(loss: Callable[[float], float], columns_per_row: float) -> float:
    """Walk downhill through the powers of ten, from one that suits the problem's shape."""
    losses: dict[int, float] = {}

    def at(exponent: int) -> float:
        if exponent not in losses:
            try:
                losses[exponent] = loss(10.0**exponent) if exponent in _EXPONENTS else math.inf
            except np.linalg.LinAlgError:
                losses[exponent] = math.inf
        return losses[exponent]

    def falls(start: int, direction: int) -> bool:
        least_gain = _FLAT * abs(at(start)) if direction > 0 else 0
        return at(start) == math.inf or at(start + direction) < at(start) - least_gain

    best = min(max(round(math.log10(3 * columns_per_row)), _EXPONENTS[1]), _EXPONENTS[-2])
    direction = 1 if falls(best, 1) else -1
    while best + direction in _EXPONENTS and falls(best, direction):
        best += direction
    if not all(math.isfinite(losses.get(best + side, math.inf)) for side in (-1, 1)):
        return 10.0**best
    left, middle, right = losses[best - 1], losses[best], losses[best + 1]
    curvature = left + right - 2 * middle
    to_lowest_point = (left - right) / (2 * curvature) if curvature > 0 else 0  # of the parabola through the three
    return 10.0 ** (best + min(max(to_lowest_point, -1), 1))


def predict(features: Sequence[Columns], task: Task, without_each: bool, map_: Map = map) -> list[np.ndarray]:
    """For the scored rows, trial after trial: by all features together, and then by all but each one."""
    form = _Dual if _is_dual(sum(feature.width for feature in features), len(task.parts)) else _Primal
    by_trial = list(map_(form(features, task, without_each, map_).predict, task.trials))
    return [np.concatenate(predictions) for predictions in zip(*by_trial, strict=True)]


def system_size(columns: int, rows: int) -> int:
    """The length of a side of the matrices that are held."""
    return rows if _is_dual(columns, rows) else columns


def _is_dual(columns: int, rows: int) -> bool:
    return 3 * rows < 2 * columns


class _Sums(NamedTuple):
    """Weighted, over some rows."""

    weight: float
    x: np.ndarray
    y: np.ndarray
    xx: np.ndarray
    xy: np.ndarray


class _Primal:
    def __init__(self, features: Sequence[Columns], task: Task, without_each: bool, map_: Map) -> None:
        self._features, self._task = features, task
        edges = list(accumulate((feature.width for feature in features), initial=0))
        self._width, self._left_out = edges[-1], [slice(*pair) for pair in pairwise(edges)] if without_each else []
        self._blocks = cut(len(task.parts), _BLOCK_ELEMENTS // self._width)
        self._dtype = "f8" if self._width <= _FLOAT64_UP_TO else "f4"
        # This only keeps the sums accurate. Each model standardises by its own training rows, from their sums.
        self._roughly = standardiser_of(map(self._read, self._blocks), self._width)
        parts = range(task.parts.max() + 1)
        self._sums = list(map_(self._sum, parts))

    def _read(self, rows: slice) -> np.ndarray:
        parts = [feature.read(rows, slice(0, feature.width)) for feature in self._features]
        return parts[0] if len(parts) == 1 else np.concatenate(parts, 1)

    def _rows_of(self, part: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for block in self._blocks:
            if (rows := block.start + np.flatnonzero(self._task.parts[block] == part)).size:
                values = self._read(slice(rows[0], rows[-1] + 1))[rows - rows[0]]
                yield rows, self._roughly(values).astype(self._dtype, copy=False)

    def _sum(self, part: int) -> _Sums:
        total = None
        for rows, x in self._rows_of(part):
            root = np.sqrt(self._task.weights[rows], dtype=self._dtype)
            x *= root[:, None]
            y = self._task.outputs(rows) * root[:, None]
            sums = _Sums(float(root @ root), root @ x, root @ y, x.T @ x, x.T @ y)
            total = sums if total is None else _added([total, sums])
        assert total
        return total

    def _system(self, sums: _Sums) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The scatter matrix, each column's weight in the penalty, and the right-hand side. It reuses `sums.xx`."""
        mean = sums.x / sums.weight
        scatter, floor = sums.xx, 1e-5 * np.maximum(sums.xx.diagonal(), 1e-3 * sums.weight)
        for rows in cut(self._width, 64):
            scatter[rows] -= np.outer(sums.x[rows], mean)
        # A column that varies no more than rounding does is penalised out of the model.
        variances = np.where(scatter.diagonal() > floor, scatter.diagonal(), np.float32(1e20))
        return scatter, variances, sums.xy - np.outer(mean, sums.y)

    def predict(self, trial: Trial) -> list[np.ndarray]:
        penalty, sums = self._penalty(trial), _added([self._sums[part] for part in trial.training])
        scatter, variances, right = self._system(sums)
        factor = _factor(scatter, variances, penalty)
        half_solved = factor.forward(right)
        # Holding some coefficients at zero takes away the part of the solution that lies along their columns of L⁻¹.
        halves = [half_solved]
        for columns in self._left_out:
            unit_vectors = np.eye(self._width, columns.stop - columns.start, -columns.start, self._dtype)
            along = factor.forward(unit_vectors, columns.start)
            below = along[columns.start :]
            gram = (below.T @ below).astype("f8")
            halves.append(half_solved - along @ np.linalg.solve(gram, along.T @ half_solved).astype(self._dtype))
        coefficients = factor.backward(np.concatenate(halves, 1))
        intercepts = (np.tile(sums.y, len(halves)) - sums.x @ coefficients) / sums.weight
        by_block = []
        for _, x in self._rows_of(trial.scored):
            each = np.split(x @ coefficients + intercepts, len(halves), 1)
            by_block.append([self._task.predictions(outputs, sums.y / sums.weight) for outputs in each])
        return [np.concatenate(predictions) for predictions in zip(*by_block, strict=True)]

    def _penalty(self, trial: Trial) -> float:
        if trial.tuning is None:
            return self._width / len(self._task.parts)
        held = self._sums[trial.tuning]
        sums = _added([self._sums[part] for part in trial.training if part != trial.tuning])
        scatter, variances, right = self._system(sums)

        def loss(penalty: float) -> float:
            w = Cholesky(scatter, penalty * variances).solve(right)
            b, mean_output = -(sums.x @ w) / sums.weight, sums.y / sums.weight  # so that p = Xw + b
            squares = np.sum(w * (held.xx @ w), dtype="f8") + 2 * b @ (held.x @ w) + held.weight * b @ b
            cross = np.sum(w * held.xy, dtype="f8") + b @ held.y - (held.x @ w + held.weight * b) @ mean_output
            return self._task.loss(float(squares), float(cross))

        return choose_penalty(loss, self._width / sums.weight)


def _added(parts: Sequence[_Sums]) -> _Sums:
    totals = [np.array(value) for value in parts[0]]
    for part in parts[1:]:
        for total, value in zip(totals, part, strict=True):
            total += value
    return _Sums(float(totals[0]), *totals[1:])


def _factor(matrix: np.ndarray, diagonal: np.ndarray, penalty: float) -> Cholesky:
    """A penalty that served fewer rows may be too small for the rounding in more."""
    while True:
        try:
            return Cholesky(matrix, penalty * diagonal)
        except np.linalg.LinAlgError:
            if (penalty := penalty * 10) > 10.0 ** _EXPONENTS[-1]:
                raise


class _Dual:
    def __init__(self, features: Sequence[Columns], task: Task, without_each: bool, _map: Map) -> None:
        self._features, self._task, self._without_each = features, task, without_each

    def _kernel(self, features: Sequence[Columns], training: np.ndarray, scored: np.ndarray) -> np.ndarray:
        """(training and then scored rows, training rows): their products, standardised as the training rows are."""
        count, rows = len(self._task.parts), np.concatenate([training, scored])
        kernel = np.zeros((len(rows), len(training)), "f4")
        for feature in features:
            for columns in cut(feature.width, 2 * _BLOCK_ELEMENTS // count):
                x = feature.read(slice(0, count), columns)[rows]
                x = standardiser_of([x[: len(training)]], x.shape[1])(x)
                seen = x[: len(training)]
                kernel[: len(training)] += seen @ seen.T
                kernel[len(training) :] += x[len(training) :] @ seen.T
        return kernel

    def predict(self, trial: Trial) -> list[np.ndarray]:
        task, features = self._task, self._features
        fitted = task.rows_in([part for part in trial.training if part != trial.tuning])
        training = fitted if trial.tuning is None else np.concatenate([fitted, task.rows_in([trial.tuning])])
        scored = task.rows_in([trial.scored])
        left_out = [self._kernel([one], training, scored) for one in features] if self._without_each else []
        kernel = sum(left_out[1:], left_out[0]) if left_out else self._kernel(features, training, scored)
        outputs, weights = task.outputs(training), task.weights[training]
        width, count = sum(feature.width for feature in features), len(fitted)

        def predicted(kernel: np.ndarray, seen: int, stop: int, penalty: float) -> np.ndarray:
            """For the rows from `seen` to `stop`, by those before. The intercept makes the solution sum to 0."""
            factor = _factor(kernel[:seen, :seen], weights[:seen].sum() / weights[:seen], penalty)
            solved = factor.solve(np.column_stack([outputs[:seen], np.ones(seen, "f4")]))
            intercepts = solved[:, :-1].sum(0) / solved[:, -1].sum()
            return kernel[seen:stop, :seen] @ (solved[:, :-1] - np.outer(solved[:, -1], intercepts)) + intercepts

        fitted_mean = np.average(outputs[:count].astype("f8"), 0, weights[:count])
        y = outputs[count:] - fitted_mean

        def loss(penalty: float) -> float:
            p = predicted(kernel, count, len(training), penalty) - fitted_mean
            return task.loss(weights[count:] @ (p * p).sum(1), weights[count:] @ (p * y).sum(1))

        penalty = width / count if trial.tuning is None else choose_penalty(loss, width / count)
        kernels = chain([kernel], (kernel - part for part in left_out))
        mean_output = weights @ outputs / weights.sum()
        return [task.predictions(predicted(one, len(training), len(one), penalty), mean_output) for one in kernels]
