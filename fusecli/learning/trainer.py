"""The training loop, for one fusion."""

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fusecli.backends.base import Tokens
from fusecli.base.dtypes import F64
from fusecli.base.errors import InputError
from fusecli.base.slicing import cut, cut_by_cost
from fusecli.fusion.model import Model
from fusecli.fusion.modules.attention import AttentionFusion
from fusecli.fusion.modules.base import OPS
from fusecli.fusion.modules.token_wise import ConcatFusion, MLPFusion
from fusecli.fusion.weights import Weights
from fusecli.learning.examples import Examples, Pool
from fusecli.learning.optimizer import AdamW
from fusecli.learning.scores import baseline_prediction, score
from fusecli.learning.settings import Evaluation, Settings, Trained
from fusecli.learning.splits import TEST, TRAIN, VALIDATION
from fusecli.learning.standardising import standardiser_of

_MODULES = {module.fusion: module for module in (AttentionFusion, ConcatFusion, MLPFusion)}
# A batch whose activations would take more is run in parts, and their gradients are added up.
_PART_ELEMENTS = 1 << 26
Progress = Callable[[float, float | None], None]  # is given the epochs done, and the best score so far


class Trainer:
    def __init__(
        self, examples: Examples, parts: np.ndarray, start: Model, settings: Settings, device: torch.device
    ) -> None:
        self._examples, self._parts, self._start = examples, parts, start
        self._settings, self._device = settings, device
        torch.manual_seed(settings.seed)
        self._generator, self._targets = np.random.default_rng(settings.seed), examples.corpus.targets
        self._inputs_standardisers = examples.prepare(parts == TRAIN, start.training.pools_first)
        values = self._targets.values
        self._standardiser, self._wanted = None, values
        if not self._targets.classes:
            self._standardiser = standardiser_of([values[parts == TRAIN]], values.shape[1])
            self._wanted = self._standardiser(values)
        self._fusion = _MODULES[start.weights.fusion].from_model(start)
        self._ignore_constant_columns()
        self._head = nn.Linear(start.weights.result_width, self._targets.classes or values.shape[1])
        self._model = nn.ModuleList([self._fusion, self._head]).to(device)
        self._costs = self._activations_per_sample()

    @torch.no_grad()
    def _ignore_constant_columns(self) -> None:
        """Their weights get no gradient, and in `fuse` a random one times a large constant would drown the rest."""
        for i, standardiser in enumerate(self._inputs_standardisers):
            self._fusion.get_parameter(f"projections.{i}.weight")[:, torch.from_numpy(standardiser.is_constant)] = 0

    def _activations_per_sample(self) -> np.ndarray:
        examples, model = self._examples, self._start
        counts = np.ones_like(examples.counts) if model.training.pools_first else examples.counts
        costs = (np.array(examples.widths) + 8 * model.weights.hidden) @ counts
        if model.attends:
            queries = counts[model.query]
            costs += 4 * model.heads * queries * (counts.sum(0) - queries)
        return costs.reshape(-1, examples.frames).sum(1)

    def fit(self, progress: Progress) -> Trained:
        settings, is_training = self._settings, self._parts == TRAIN
        optimizer = AdamW(self._model.parameters(), settings.learning_rate)
        best, best_epoch, best_state, rows = None, 0, {}, int(is_training.sum())
        for epoch in range(1, settings.epochs + 1):
            self._model.train()
            seen = 0
            for pool, batch in self._batches(is_training):
                for samples, outputs in self._outputs(pool, batch):
                    (self._loss(outputs, samples) * (len(samples) / len(batch))).backward()
                optimizer.step()
                seen += len(batch)
                progress(epoch - 1 + seen / rows, best and best.score.value)
            found = self._evaluate(VALIDATION)
            if math.isfinite(found.loss) and (best is None or found.merit > best.merit):
                best, best_epoch = found, epoch
                best_state = {name: values.clone() for name, values in self._model.state_dict().items()}
            if best is None:
                raise InputError("training diverged: the loss isn't finite", "Lower --learning-rate.")
            if epoch - best_epoch >= settings.patience:
                break
        assert best
        self._model.load_state_dict(best_state)
        test = self._evaluate(TEST) if TEST in self._parts else None
        return Trained(self._saved_model(), best, test, best_epoch, epoch, str(self._device))

    def _batches(self, wanted: np.ndarray) -> Iterator[tuple[Pool, np.ndarray]]:
        """The `wanted` samples in a random order, as positions in their pools."""
        for pool in self._examples.pools(wanted, self._generator):
            order = self._generator.permutation(np.flatnonzero(wanted[pool.samples]))
            for some in cut(len(order), self._settings.batch_size):
                yield pool, order[some]

    def _outputs(self, pool: Pool, batch: np.ndarray) -> Iterator[tuple[np.ndarray, Tensor]]:
        """The head's, which sees the mean of a sample's fused tokens."""
        for part in (batch[some] for some in cut_by_cost(len(batch), self._costs[pool.samples[batch]], _PART_ELEMENTS)):
            features = [tokens.holding(torch.from_numpy(tokens.values).to(self._device)) for tokens in pool.batch(part)]
            fused = self._fusion.fuse_tokens(features)
            counts = fused.each_count.reshape(len(part), pool.frames).sum(1)
            by_sample = Tokens(fused.values, counts)
            if fused.counts is None:
                by_sample = Tokens(fused.values.reshape(len(part), counts[0], -1))
            means = OPS.sum_steps(by_sample) / OPS.from_host(np.maximum(counts, 1)[:, None], fused.values)
            yield pool.samples[part], self._head(means)

    def _loss(self, outputs: Tensor, samples: np.ndarray) -> Tensor:
        wanted = torch.from_numpy(self._wanted[samples]).to(self._device)
        return (functional.cross_entropy if self._targets.classes else functional.mse_loss)(outputs, wanted)

    @torch.no_grad()
    def _evaluate(self, part: int) -> Evaluation:
        self._model.eval()
        order, predictions, loss = [], [], 0.0
        for pool, batch in self._batches(self._parts == part):
            for samples, outputs in self._outputs(pool, batch):
                order.append(samples)
                loss += float(self._loss(outputs, samples)) * len(samples)
                predictions.append((outputs.argmax(1) if self._targets.classes else outputs).cpu().numpy())
        rows, predicted, targets = np.concatenate(order), np.concatenate(predictions), self._targets
        loss /= len(rows)
        if self._standardiser:
            predicted = self._standardiser.undo(predicted)
            loss = float(np.mean((predicted - targets.values[rows]) ** 2))
        baseline = baseline_prediction(targets, np.flatnonzero(self._parts == TRAIN), len(rows))
        actual, groups = targets.values[rows], self._examples.corpus.splitter.groups[rows]
        found = score(predicted, actual, balanced=False, clusterings=[groups])
        return Evaluation(len(rows), loss, found, score(baseline, actual, balanced=False).value)

    def _saved_model(self) -> Model:
        """Standardising is folded into the projections and the head, so the weights take and give the files' units."""
        storage = self._examples.dtype.storage
        tensors = {name: values.astype(storage) for name, values in self._fusion.as_model().weights.tensors.items()}
        for i, (mean, scale, _) in enumerate(self._inputs_standardisers):
            weight = (tensors[f"projections.{i}.weight"] / scale).astype(storage)
            bias = (tensors[f"projections.{i}.bias"] - weight @ mean).astype(storage)
            tensors |= {f"projections.{i}.weight": weight, f"projections.{i}.bias": bias}
        weight, bias = (parameter.detach().cpu().double().numpy() for parameter in (self._head.weight, self._head.bias))
        if self._standardiser:
            weight, bias = weight * self._standardiser.deviation[:, None], self._standardiser.undo(bias)
        head_storage = F64.storage if self._targets.is_float64 else "f4"
        tensors |= {"head.weight": weight.astype(head_storage), "head.bias": bias.astype(head_storage)}
        return self._start._replace(weights=Weights(tensors))
