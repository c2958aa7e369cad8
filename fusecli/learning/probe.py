"""`probe`: which features, under which pooling, let a linear model predict a target."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from fusecli.aggregate.recipe import Recipe
from fusecli.base import limits
from fusecli.base.errors import InputError
from fusecli.base.slicing import cut
from fusecli.base.text import shape_text
from fusecli.batch.discovery import Found
from fusecli.learning import ridge
from fusecli.learning.corpus import Corpus, Labelling
from fusecli.learning.pooled import AS_IT_IS, Pooled, Pooler
from fusecli.learning.ridge import Columns, Task
from fusecli.learning.scores import Score, baseline_prediction, score
from fusecli.learning.standardising import standardiser_of
from fusecli.rows.contents import Contents
from fusecli.rows.feature import Feature
from fusecli.rows.options import Selection
from fusecli.rows.selection import Needs

MOST_LEFT_OUT = 8  # features, for which all but each one are tried
LARGEST_SYSTEM, FOLDED_WIDTH = 6144, 4096  # with more rows and more columns than that, columns are folded together
_SYSTEMS_BYTES = 1000 << 20  # of all threads together
Progress = Callable[[str, float], None]  # is given the stage, and the share of it that is done


class Candidate(NamedTuple):
    features: tuple[str, ...]
    mode: str
    score: Score
    left_out: str | None = None  # where it has all features but this

    def is_as_good_as(self, best: "Candidate") -> bool:
        """Whether the gap is within two of its standard errors."""
        return best.score.value - self.score.value <= 2 * math.hypot(best.score.error, self.score.error)


class Probed(NamedTuple):
    task: str
    rows: int
    classes: int
    split: str
    baseline: float
    candidates: list[Candidate]  # the best first
    features: list[Feature]
    has_same_names: bool
    notes: list[str]

    @property
    def measure(self) -> str:
        return "balanced accuracy" if self.classes else "R squared"

    def label(self, name: str) -> str:
        """Where each file has its own name for the tensor, the first one's would mislead."""
        is_layer = self.features[0].entry is not self.features[0].entry.whole
        return f"layer {name.rpartition('.')[2]}" if is_layer and not self.has_same_names else name


class Probe:
    def __init__(self, found: Found, selection: Selection, labelling: Labelling, recipe: Recipe, threads: int) -> None:
        needs = Needs((2, 3), shared_time_axis=True, refuses_whole_output=True)
        self.corpus = Corpus(found, selection, labelling, needs, _checked)
        self._pooler, self._threads = Pooler(recipe, threads), threads
        self._notes: list[str] = []

    def run(self, progress: Progress) -> Probed:
        corpus = self.corpus

        def pool(contents: Contents) -> None:
            self._pooler.add(contents)
            progress("pooling", (len(corpus.first_rows) - 1) / len(corpus.jobs))

        corpus.read(pool)
        self._task = task = Task.of(corpus.targets, *corpus.splitter.for_probing())
        if task.targets.classes > limits.PROBED_CLASSES:
            cause = f"the target has {task.targets.classes:,} classes, over the limit of {limits.PROBED_CLASSES:,}"
            raise InputError(cause, "Join rare classes, or use fit.")
        self._scored = [task.rows_in([trial.scored]) for trial in task.trials]
        pooled, candidates = self._pooler.pooled(corpus.features), []
        with self._threads_for(max(one.width for one in pooled), systems=9) as threads:
            for one, (found,) in zip(pooled, threads.map(lambda one: self._scores([one]), pooled), strict=True):
                candidates.append(Candidate((one.name,), one.mode, found))
                progress("scoring", len(candidates) / (len(pooled) + 1))
        if len(corpus.features) > 1:
            with_steps = [candidate for candidate in candidates if candidate.mode != AS_IT_IS] or candidates
            mode = max(with_steps, key=lambda candidate: candidate.score.value).mode
            order = [feature.name for feature in corpus.features]
            chosen = [one for one in pooled if one.mode in (mode, AS_IT_IS)]
            candidates += self._combinations(sorted(chosen, key=lambda one: order.index(one.name)), mode)
        candidates.sort(key=lambda candidate: (-candidate.score.value, len(candidate.features)))
        rows = sum(map(len, self._scored))
        how = f"{len(task.trials)} folds" if len(task.trials) > 1 else f"{rows:,} rows held out"
        return Probed(
            corpus.targets.task,
            len(task.parts),
            task.targets.classes,
            f"{how} ({corpus.splitter.description})",
            self._baseline(),
            candidates,
            corpus.features,
            corpus.has_same_names,
            [*corpus.notes, *dict.fromkeys(self._notes)],
        )

    def _threads_for(self, columns: int, systems: int) -> ThreadPoolExecutor:
        """As many as can each hold so many matrices."""
        size = min(ridge.system_size(columns, len(self._task.parts)), LARGEST_SYSTEM)
        return ThreadPoolExecutor(max(1, min(self._threads, _SYSTEMS_BYTES // (4 * systems * size**2))))

    def _combinations(self, pooled: Sequence[Pooled], mode: str) -> list[Candidate]:
        names, without_each = tuple(one.name for one in pooled), 2 < len(pooled) <= MOST_LEFT_OUT
        columns = sum(one.width for one in pooled)
        with self._threads_for(columns, systems=4 + (len(pooled) if without_each else 0)) as threads:
            together, *others = self._scores(pooled, without_each, threads.map)
        candidates = [Candidate(names, mode, together)]
        for left_out, found in zip(pooled, others, strict=False):
            rest = [one for one in pooled if one is not left_out]
            own_mode = mode if any(one.mode == mode for one in rest) else AS_IT_IS
            candidates.append(Candidate(tuple(one.name for one in rest), own_mode, found, left_out.name))
        return candidates

    def _scores(self, pooled: Sequence[Pooled], without_each: bool = False, map_: ridge.Map = map) -> list[Score]:
        columns, rows = sum(one.width for one in pooled), len(self._task.parts)
        if ridge.system_size(columns, rows) <= LARGEST_SYSTEM:
            return list(map(self._score, ridge.predict(pooled, self._task, without_each, map_)))
        self._notes.append(
            f"candidates wider than {LARGEST_SYSTEM:,} were folded to {FOLDED_WIDTH:,} columns, and may score low"
        )
        subsets = [pooled]
        if without_each:
            subsets += [[one for one in pooled if one is not left_out] for left_out in pooled]
        return [self._score(ridge.predict([_Folded(some, rows)], self._task, False, map_)[0]) for some in subsets]

    def _score(self, predicted: np.ndarray) -> Score:
        """Rows that are alike make the folds differ by more than their own errors say, and then that counts."""
        task, rows = self._task, np.concatenate(self._scored)
        return score(predicted, task.targets.values[rows], True, [task.parts[rows], self.corpus.splitter.groups[rows]])

    def _baseline(self) -> float:
        task = self._task
        if task.targets.classes:  # any one class is right for all rows of one class
            return 1 / len(np.unique(task.targets.values[np.concatenate(self._scored)]))
        trials = zip(task.trials, self._scored, strict=True)
        means = [baseline_prediction(task.targets, task.rows_in(trial.training), len(rows)) for trial, rows in trials]
        return self._score(np.concatenate(means)).value


class _Folded:
    """Standardised columns, added up with random signs into fewer. That keeps rows' products, on average."""

    def __init__(self, features: Sequence[Columns], rows: int) -> None:
        generator, self._pieces, self.width = np.random.default_rng(0), [], FOLDED_WIDTH
        for feature in features:
            for columns in cut(feature.width, self.width):
                count = columns.stop - columns.start
                standardise = standardiser_of((feature.read(some, columns) for some in cut(rows, 1024)), count)
                signed = standardise._replace(scale=standardise.scale * generator.choice((-1, 1), count))
                self._pieces.append((feature, columns, signed, generator.permutation(self.width)[:count]))

    def read(self, rows: slice, columns: slice) -> np.ndarray:
        folded = np.zeros((rows.stop - rows.start, self.width), "f4")
        for feature, own, standardise, places in self._pieces:
            folded[:, places] += standardise(feature.read(rows, own))
        return folded[:, columns]


def _checked(features: list[Feature]) -> list[Feature]:
    if feature := next((feature for feature in features if feature.frames is not None), None):
        hint = "Give --layout BTTD to pool its frames and tokens together, or leave it out with --features."
        raise InputError(f"probe takes rows of steps, but {feature.name} is {shape_text(feature.shape)}", hint)
    return features
