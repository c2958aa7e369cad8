"""Training examples from files of any size: shuffled pieces are gathered into pools that fit in memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby

import numpy as np

from fusecli.backends.base import Tokens
from fusecli.backends.numpy_backend import NumpyBackend
from fusecli.base.errors import InputError
from fusecli.base.slicing import cut_by_cost, indices_of, starts_of
from fusecli.engine.plan import natural_dtype
from fusecli.engine.worker import nonfinite_hint, row_of_step
from fusecli.fusion.model import Design, query_position
from fusecli.fusion.pairing import with_query_named
from fusecli.fusion.shapes import refuse_rows_without_keys
from fusecli.learning.corpus import Corpus
from fusecli.learning.standardising import Moments, Standardiser
from fusecli.rows.blocks import Loader, chunks_of
from fusecli.rows.contents import Contents
from fusecli.rows.feature import Feature, real_steps_of
from fusecli.rows.padding import empty_row_error
from fusecli.rows.steps import Steps

POOL_ELEMENTS = 1 << 26
PIECES_PER_POOL = 256
_NUMPY = NumpyBackend()


@dataclass(frozen=True)
class Pool:
    samples: np.ndarray  # their positions among all
    features: list[Tokens]  # packed. With frames, a sample has a row for each.
    frames: int

    @cached_property
    def _starts(self) -> list[np.ndarray]:
        return [starts_of(tokens.each_count) for tokens in self.features]

    def batch(self, some: np.ndarray) -> list[Tokens]:
        """Of the samples at some positions in the pool."""
        rows, batch = _rows_of(some, self.frames), []
        for tokens, starts in zip(self.features, self._starts, strict=True):
            counts = tokens.each_count[rows]
            values = tokens.values[indices_of(starts[rows], counts)]
            is_even = counts.min() == counts.max() > 0
            batch.append(Tokens(values.reshape(len(rows), counts[0], -1)) if is_even else Tokens(values, counts))
        return batch

    def means(self) -> "Pool":
        """With each row's mean as its only token."""
        return replace(self, features=[_mean_token(tokens) for tokens in self.features])


def _rows_of(samples: np.ndarray, frames: int) -> np.ndarray:
    return (samples[:, None] * frames + np.arange(frames)).ravel()


def _mean_token(tokens: Tokens) -> Tokens:
    """Added up in float64, since standardising would blow up the rounding in the mean of a constant column."""
    counts, values = tokens.each_count, tokens.values
    starts, means = starts_of(counts), np.empty((len(counts), values.shape[1]), values.dtype)
    for rows in cut_by_cost(len(counts), counts * values.shape[1], _NUMPY.budget.tile):
        own = values[starts[rows.start] :][: counts[rows].sum()].astype("f8")
        means[rows] = _NUMPY.sum_steps(Tokens(own, counts[rows])) / np.maximum(counts[rows], 1)[:, None]
    return Tokens(means, np.ones(len(means), "i8"))


class Examples:
    """Features are read again for each pass, unless they fit in one pool."""

    def __init__(self, corpus: Corpus, query: str | None, fusions: Sequence[str]) -> None:
        self.corpus, self._fusions, self._query_name = corpus, fusions, query
        self._counts: list[np.ndarray] = []
        corpus.read(self._count_tokens)
        features = corpus.features
        self.names, self.widths = [feature.name for feature in features], [feature.width for feature in features]
        self.frames, self.dtype = features[0].frames or 1, natural_dtype(features)
        self.counts = np.concatenate([np.empty((len(features), 0), "i8"), *self._counts], 1)  # (features, rows)
        self._elements = (np.array(self.widths) @ self.counts).reshape(-1, self.frames).sum(1)
        self._standardisers: list[Standardiser] | None = None
        self._as_means = False
        self._only_pool: Pool | None = None
        self._memory = np.empty(0, self.dtype.storage)  # each pool is read over the last, since fresh pages are slow

    def _count_tokens(self, contents: Contents) -> None:
        features = contents.features
        if features is self.corpus.features:  # the first file's
            name = with_query_named(Design(query=self._query_name), contents).query
            self.query = 0 if name is None else query_position(name, [feature.name for feature in features])
        for chunk in chunks_of(features, POOL_ELEMENTS):
            each = real_steps_of(features, range(chunk.start, chunk.stop))
            self._counts.append(np.stack([steps.each_count for steps in each]))
            if not contents.selection.zero_empty_rows:
                self._refuse_empty_rows(features, chunk.start, each)

    def _refuse_empty_rows(self, features: Sequence[Feature], first_row: int, each: Sequence[Steps]) -> None:
        """Attention needs a query and any one key; the other fusions need every feature."""
        others = [i for i in range(len(features)) if i != self.query]
        if others and "attention" in self._fusions:
            names = [features[i].name for i in others]
            refuse_rows_without_keys(
                [each[i] for i in others], names, lambda row: features[0].row_label(first_row + row)
            )
        needs_all = any(fusion != "attention" for fusion in self._fusions)
        for i, (feature, steps) in enumerate(zip(features, each, strict=True)):
            is_needed = needs_all or (i == self.query and not feature.frames)
            if is_needed and (row := steps.first_empty_row) is not None:
                raise empty_row_error(feature.row_label(first_row + row), f"token in {feature.name}")

    def prepare(self, is_training: np.ndarray, as_means: bool) -> list[Standardiser]:
        """From now on, pools hold tokens or their means, standardised as the training samples' are."""
        self._as_means, self._only_pool = as_means, None
        moments = [Moments(width) for width in self.widths]
        elements = len(is_training) * self.frames * sum(self.widths) if as_means else self._elements.sum()
        fits, kept = elements <= POOL_ELEMENTS, []
        for pool in self._read_pools(np.ones_like(is_training), None):
            pool = pool.means() if as_means else pool
            is_training_row = is_training[pool.samples].repeat(self.frames)
            for tokens, one in zip(pool.features, moments, strict=True):
                one.add(tokens.values, np.flatnonzero(is_training_row.repeat(tokens.each_count)))
            if fits:
                kept.append(pool)
                self._memory = np.empty(0, self.dtype.storage)  # a pool that is kept mustn't be read over
        self._standardisers = [one.standardiser() for one in moments]
        self._only_pool = self._standardised(_joined(kept)) if fits else None
        return self._standardisers

    def pools(self, wanted: np.ndarray, generator: np.random.Generator) -> Iterator[Pool]:
        """They hold at least the `wanted` samples. Each is good until the next is asked for."""
        if self._only_pool:
            yield self._only_pool
            return
        for pool in self._read_pools(wanted, generator):
            yield self._standardised(pool.means() if self._as_means else pool)

    def _standardised(self, pool: Pool) -> Pool:
        assert self._standardisers
        pairs = zip(pool.features, self._standardisers, strict=True)
        features = [tokens.holding(standardise(tokens.values, in_place=True)) for tokens, standardise in pairs]
        return replace(pool, features=features)

    def _read_pools(self, wanted: np.ndarray, generator: np.random.Generator | None) -> Iterator[Pool]:
        samples = np.flatnonzero(wanted)
        cuts = cut_by_cost(len(samples), self._elements[samples], POOL_ELEMENTS // PIECES_PER_POOL)
        pieces = [samples[some] for some in cuts]
        if generator:
            pieces = [pieces[i] for i in generator.permutation(len(pieces))]
        sizes = np.array([self._elements[piece].sum() for piece in pieces])
        for some in cut_by_cost(len(pieces), sizes, POOL_ELEMENTS):
            yield self._read(np.sort(np.concatenate(pieces[some])))

    def _read(self, samples: np.ndarray) -> Pool:
        counts = self.counts[:, _rows_of(samples, self.frames)]
        ends = np.cumsum(counts.sum(1) * self.widths)
        if ends[-1] > len(self._memory):
            self._memory = np.empty(max(ends[-1], min(POOL_ELEMENTS, self._elements.sum())), self.dtype.storage)
        parts = zip(np.split(self._memory, ends)[:-1], self.widths, strict=True)
        values = [part.reshape(-1, width) for part, width in parts]
        filled, first_rows = [0] * len(values), self.corpus.first_rows
        jobs = np.searchsorted(first_rows, samples, "right") - 1
        for job, positions in groupby(range(len(samples)), jobs.__getitem__):
            own = samples[list(positions)]
            with self.corpus.reopened(job) as contents, _NUMPY.lane() as ops:
                for some in cut_by_cost(len(own), self._elements[own], _NUMPY.budget.tile):
                    rows = _rows_of(own[some] - first_rows[job], self.frames)
                    for i, feature in enumerate(contents.features):
                        tokens = _finite_tokens(feature, rows, Loader(ops, self.dtype))
                        values[i][filled[i] : filled[i] + len(tokens)] = tokens
                        filled[i] += len(tokens)
        return Pool(samples, [Tokens(*pair) for pair in zip(values, counts, strict=True)], self.frames)


def _finite_tokens(feature: Feature, rows: np.ndarray, loader: Loader) -> np.ndarray:
    spanned = range(rows[0], rows[-1] + 1)
    steps = feature.real_steps(spanned if len(spanned) == len(rows) else rows)
    tokens = loader.rows(feature, steps).read(0, steps.longest).packed
    if not (is_finite := np.isfinite(tokens)).all():
        row = feature.row_label(int(rows[row_of_step(steps, int(is_finite.all(1).argmin()))]))
        raise InputError(f"{feature.name} holds NaN or infinity in row {row}", nonfinite_hint(feature))
    return tokens


def _joined(pools: Sequence[Pool]) -> Pool:
    if len(pools) == 1:
        return pools[0]
    by_feature = zip(*(pool.features for pool in pools), strict=True)
    features = [Tokens(*map(np.concatenate, zip(*parts, strict=True))) for parts in by_feature]
    return Pool(np.concatenate([pool.samples for pool in pools]), features, pools[0].frames)
