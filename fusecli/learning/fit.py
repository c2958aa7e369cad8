"""`fit`: training each fusion asked for on one split, and saving the best."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from fusecli.backends.choice import Fallback, Placement, Work
from fusecli.batch.discovery import Found
from fusecli.fusion.model import Checkpoint, Model, Training
from fusecli.fusion.pairing import RANKS
from fusecli.fusion.run import new_weights
from fusecli.fusion.shapes import check_shapes
from fusecli.fusion.storage import check_weights_target, save_model
from fusecli.learning.corpus import Corpus, Labelling
from fusecli.learning.examples import Examples
from fusecli.learning.settings import Settings, Trained
from fusecli.learning.splits import TRAIN
from fusecli.rows.feature import Feature
from fusecli.rows.options import Selection
from fusecli.rows.selection import Needs

# A training step is three passes' worth of products, and torch runs small batches at half of BLAS's rate.
_TRAINING_COST = 6
_FLOPS_PER_THREAD = 2e8  # in a step; with less, a thread takes longer to wake than to work
Progress = Callable[[str, float, float | None], None]  # is given the fusion, its epochs done, and its best score so far


class Fitted(NamedTuple):
    best: Trained
    compared: Sequence[Trained]
    rows: int
    training_rows: int
    split: str
    features: Sequence[Feature]
    notes: Sequence[str]


class Fit:
    """Making one reads the labels and checks all that can be checked without torch."""

    def __init__(
        self, found: Found, selection: Selection, labelling: Labelling, settings: Settings, path: str, force: bool
    ) -> None:
        self._settings, self._path = settings, path
        self._new = [
            new_weights(settings.design._replace(fusion=kind), settings.hidden, settings.seed)
            for kind in settings.fusions
        ]
        self._corpus = Corpus(found, selection, labelling, Needs(RANKS, shared_time_axis=False), _checked)
        check_weights_target(path, None, force, self._corpus.files)
        self._examples = Examples(self._corpus, settings.design.query, settings.fusions)
        self._parts = self._corpus.splitter.for_training(settings.validation)
        check_weights_target(path, None, force, self._corpus.files)  # which now has the shards and the table

    def run(self, placement: Placement, threads: int, progress: Progress) -> Fitted:
        compared = [self._train(self._start(i), placement, threads, progress) for i in range(len(self._new))]
        best = max(compared, key=lambda trained: trained.validation.merit)
        save_model(best.model, self._path)
        corpus = self._corpus
        return Fitted(
            best,
            compared,
            len(self._parts),
            int((self._parts == TRAIN).sum()),
            corpus.splitter.description,
            corpus.features,
            [*corpus.notes, *self._one_key_notes()],
        )

    def _one_key_notes(self) -> list[str]:
        examples = self._examples
        has_one_key = len(examples.names) == 2 and examples.counts[1 - examples.query].max(initial=0) == 1
        if "attention" not in self._settings.fusions or not has_one_key:
            return []
        has_more_queries = examples.counts[examples.query].max() > 1
        other = f"--query {examples.names[1 - examples.query]}" if has_more_queries else "--fusion mlp"
        return [f"with one key token, attention is constant; {other} may do better"]

    def _start(self, number: int) -> Model:
        examples, targets, new = self._examples, self._corpus.targets, self._new[number]
        design = self._settings.design._replace(query=examples.names[examples.query])
        model = Checkpoint(new.make(examples.widths), is_new=True).resolve(design, examples.names)
        training = Training(
            dropout=self._settings.dropout,
            task=targets.task,
            scalar_head=targets.is_scalar,
            classes=targets.class_names,
            pools_first=new.fusion != "attention",
            reading=[feature.record() for feature in self._corpus.features],
            made_from=self._corpus.recipes.recipes(len(examples.names)),
        )
        return model._replace(training=training)

    def _train(self, start: Model, placement: Placement, threads: int, progress: Progress) -> Trained:
        import torch

        from fusecli.backends.torch_backend import device_errors, start_device
        from fusecli.learning.trainer import Trainer

        def train_on(_backend: str, name: str) -> Trained:
            with device_errors(device := start_device(name)):
                trainer = Trainer(self._examples, self._parts, start, self._settings, device)
                return trainer.fit(partial(progress, start.weights.fusion))

        settings, epoch_flops = self._settings, _TRAINING_COST * self._forward_flops(start)
        steps, epochs = -(-len(self._parts) // settings.batch_size), min(settings.epochs, settings.patience)
        torch.set_num_threads(min(threads, max(1, int(epoch_flops / steps / _FLOPS_PER_THREAD))))
        return Fallback(placement.candidates(Work(epochs * epoch_flops, 0, epochs * steps), threads)).attempt(train_on)

    def _forward_flops(self, model: Model) -> float:
        examples, hidden = self._examples, model.weights.hidden
        counts = np.ones(examples.counts.shape) if model.training.pools_first else examples.counts.astype("f8")
        projections = (np.array(examples.widths) + 2 * hidden) @ counts.sum(1) * hidden
        queries = counts[model.query]
        attention = 2 * hidden * np.dot(queries, counts.sum(0) - queries) if model.attends else 0
        return 2 * float(projections + attention)


def _checked(features: list[Feature]) -> list[Feature]:
    check_shapes([feature.name for feature in features], [feature.shape for feature in features])
    return features
