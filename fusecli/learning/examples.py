"""Training examples from files of any size: shuffled pieces are gathered into pools that fit in memory."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from fusecli.backends.base import Mask
from fusecli.base import limits
from fusecli.base.dtypes import F32, F64
from fusecli.base.errors import InputError
from fusecli.base.minifloats import decode
from fusecli.base.slicing import cut, extent
from fusecli.base.text import listed, shape_text
from fusecli.engine.job import Job, open_catalog
from fusecli.files.overwrite import FileId
from fusecli.fusion.formula import check_keys
from fusecli.fusion.pairing import features_for, query_among
from fusecli.fusion.shortcuts.strategy import Sizes
from fusecli.fusion.weights import NewWeights
from fusecli.rows.catalog import Catalog, Entry
from fusecli.rows.feature import Feature
from fusecli.rows.kept import check_copies_agree, check_kept, choose_kept
from fusecli.rows.masks import attach_masks
from fusecli.rows.options import Selection
from fusecli.rows.padding import empty_row_error
from fusecli.rows.reading import describe_reading
from fusecli.rows.view import by_rows

POOL_ELEMENTS = 1 << 26
_PIECES_PER_POOL = 256


class Pool(NamedTuple):
    rows: np.ndarray  # each example's position among all examples
    features: list[np.ndarray]  # zero-padded to the longest file's tokens
    masks: list[Mask | None]


class Examples:
    """Targets are held whole; features are read again for each pass, unless they fit in one pool."""

    def __init__(self, jobs: Sequence[Job], selection: Selection, target: str, query: str | None) -> None:
        self._selection, self._target = selection, target
        self.files: set[FileId] = set()
        self._spans: list[tuple[Job, slice]] = []
        targets, form, first_row = [], None, 0
        for job in jobs:
            with self._opened(job) as (catalog, features, labels):
                if form is None:
                    form, self.names = _form(features, labels), [feature.name for feature in features]
                    self.head_dtype = F64 if labels.tensor.dtype == F64 else F32
                    self.reading = [describe_reading(feature) for feature in features]
                    self.query = query_among(query, features, catalog, 0)
                    self._shapes = [feature.shape[1:] for feature in features]
                elif _form(features, labels) != form:
                    raise InputError(
                        f"it holds {_form(features, labels)}, but {jobs[0].label} holds {form}",
                        "Train on files with the same features; --features chooses them.",
                    )
                self._shapes = [
                    max(shape, feature.shape[1:]) for shape, feature in zip(self._shapes, features, strict=True)
                ]
                self.files |= catalog.file_ids()
                targets.append(_targets(labels))
                self._spans.append((job, slice(first_row, first_row := first_row + len(targets[-1]))))
        self.targets = np.concatenate(targets)
        self._pool_rows = max(1, POOL_ELEMENTS // sum(map(math.prod, self._shapes)))
        self._only_pool: Pool | None = None

    @property
    def widths(self) -> list[int]:
        return [shape[-1] for shape in self._shapes]

    def sizes(self, start: NewWeights) -> Sizes:
        shapes = [self._shapes[self.query], *self._shapes[: self.query], *self._shapes[self.query + 1 :]]
        tokens, widths = zip(*((1, *shape)[-2:] for shape in shapes), strict=True)
        return Sizes(len(self.targets) * math.prod(shapes[0][:-2]), tokens, widths, start.hidden, start.heads, True)

    @contextmanager
    def _opened(self, job: Job) -> Iterator[tuple[Catalog, list[Feature], Entry]]:
        with open_catalog(job) as catalog:
            kept = choose_kept(catalog, [self._target], "--target")
            if len(kept) != 1:
                raise InputError(f"--target matches {listed(name for name, _ in kept)}", "Name one tensor.")
            features = features_for(None, catalog, self._selection, kept)
            if any(feature.entry in kept[0].copies for feature in features):
                raise InputError(f"the target {kept[0].name} is also a feature", "Leave it out of --features.")
            check_kept(kept, features[0].shape[0], "--target")
            check_copies_agree(kept[0])
            yield catalog, attach_masks(features, catalog, self._selection, one_clock=False), kept[0].copies[0]
            catalog.check_unchanged()

    def pools(self, generator: np.random.Generator) -> Iterator[Pool]:
        if len(self.targets) <= self._pool_rows:
            self._only_pool = self._only_pool or self._read([(job, span, span) for job, span in self._spans])
            yield self._only_pool
            return
        piece_rows = max(1, self._pool_rows // _PIECES_PER_POOL)
        pieces = [(job, span, piece) for job, span in self._spans for piece in cut(span, piece_rows)]
        order = generator.permutation(len(pieces))
        for some in cut(len(pieces), self._pool_rows // max(extent(piece) for *_, piece in pieces)):
            yield self._read([pieces[i] for i in np.sort(order[some])])

    def _read(self, pieces: Sequence[tuple[Job, slice, slice]]) -> Pool:
        by_job = defaultdict(list)
        for job, span, piece in pieces:
            by_job[job].append(
                (slice(piece.start - span.start, piece.stop - span.start), np.arange(piece.start, piece.stop))
            )
        rows = np.concatenate([positions for some in by_job.values() for _, positions in some])
        values = [np.zeros((len(rows), *shape), np.float32) for shape in self._shapes]
        masks, start = [np.zeros(one.shape[:-1], bool) for one in values], 0
        for job, some in by_job.items():
            with self._opened(job) as (_, features, _):
                for samples in (samples for samples, _ in some if extent(samples)):
                    here = slice(start, start := start + extent(samples))
                    reals = [
                        _fill(f, samples, v[here], m[here]) for f, v, m in zip(features, values, masks, strict=True)
                    ]
                    self._check_rows(features, reals, samples)
        return Pool(rows, values, [None if mask.all() else mask for mask in masks])

    def _check_rows(self, features: Sequence[Feature], reals: Sequence[Mask], samples: slice) -> None:
        queried = reals[self.query].reshape(extent(samples), -1).any(1)
        if not queried.all() and not self._selection.zero_empty_rows:
            raise empty_row_error(samples.start + queried.argmin(), f"token in {features[self.query].name}")
        with_key = [real.any(1) for i, real in enumerate(reals) if i != self.query]
        if with_key:
            first_row = samples.start * (features[0].view.frames or 1)
            names, may_lack = self.names[: self.query] + self.names[self.query + 1 :], self._selection.zero_empty_rows
            check_keys(
                np.logical_or.reduce(with_key), names, may_lack, lambda row: features[0].row_label(first_row + row)
            )


def _form(features: Sequence[Feature], target: Entry) -> str:
    """What files must agree in. Their numbers of tokens may differ."""
    shapes = [
        [*feature.shape[1:-2], *["tokens"] * (len(feature.shape) > 2), feature.view.units] for feature in features
    ]
    described = ", ".join(
        f"{f.name} {shape_text(['batch', *shape])}" for f, shape in zip(features, shapes, strict=True)
    )
    return f"{described} and {target.tensor.dtype.kind} targets {shape_text(['batch', *target.tensor.shape[1:]])}"


def _fill(feature: Feature, samples: slice, values: np.ndarray, masks: Mask) -> Mask:
    frames, view = feature.view.frames or 1, feature.view
    rows, steps = slice(samples.start * frames, samples.stop * frames), slice(0, view.steps)
    real, tokens = feature.real(rows, steps), values.shape[-2] if values.ndim > 2 else 1
    into = values.reshape(extent(rows), tokens, view.units)[:, steps]
    with np.errstate(all="ignore"):
        into[:] = decode(view.read(rows, steps), view.tensor.dtype)
    into[~real] = 0
    if not (finite := np.isfinite(into).all((1, 2))).all():
        row = feature.row_label(rows.start + int(finite.argmin()))
        raise InputError(f"{feature.name} holds NaN or infinity in row {row}", "If that is padding, give its mask.")
    masks.reshape(extent(rows), tokens)[:, steps] = real
    return real


def _targets(entry: Entry) -> np.ndarray:
    tensor, classes = entry.tensor, entry.tensor.dtype.kind == "integer"
    if tensor.dtype.kind == "unsupported" or len(tensor.shape) > (1 if classes else 2) or not by_rows(tensor).steps:
        raise InputError(
            f"the target {entry.name} is {tensor.dtype.name} {shape_text(tensor.shape)}",
            "Give integer classes (batch,), or floating-point values (batch,) or (batch, outputs).",
        )
    values = tensor.values()
    wrong = (values < 0) | (values >= limits.CLASSES) if classes and values.dtype != bool else ~np.isfinite(values)
    if wrong.any():
        where = np.unravel_index(wrong.argmax(), wrong.shape)
        hint = f"Number the classes from 0, below the limit of {limits.CLASSES:,}; remove" if classes else "Remove"
        raise InputError(
            f"the target {entry.name} is {values[where]} in row {where[0]}", f"{hint} rows without a target."
        )
    return values.astype(np.int64 if classes else np.float64)
