"""The training loop."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fusecli.aggregate.api import aggregate_multiscale
from fusecli.base.errors import InputError
from fusecli.base.slicing import cut
from fusecli.fusion.modules import AttentionFusion
from fusecli.fusion.weights import Weights
from fusecli.learning.examples import Examples
from fusecli.learning.settings import Settings


class Score(NamedTuple):
    """On the validation rows. For regression the loss is the squared error, and the score R squared."""

    epoch: int
    loss: float
    score: float


class Trained(NamedTuple):
    weights: Weights
    best: Score
    epochs: int
    validation_rows: int
    device: str


class Trainer:
    def __init__(self, examples: Examples, settings: Settings, device: torch.device) -> None:
        self._examples, self._settings, self._device = examples, settings, device
        start, targets = settings.start, examples.targets
        torch.manual_seed(start.seed)
        self._generator = np.random.default_rng(start.seed)
        self._held_out = self._generator.permutation(len(targets)) < settings.validation_rows(len(targets))
        self._classes = targets.dtype.kind == "i"
        # Regression trains on standardised targets, so one learning rate suits any unit. The saved head undoes this.
        self._mean = 0 if self._classes else targets[~self._held_out].mean(0)
        self._scale = 1 if self._classes else float(np.sqrt(np.mean((targets[~self._held_out] - self._mean) ** 2))) or 1
        self._targets = (
            targets if self._classes else ((targets - self._mean) / self._scale).astype("f4").reshape(len(targets), -1)
        )

        query = examples.names[examples.query]
        self._fusion = AttentionFusion(
            examples.names, "fused", start.hidden, query, start.heads, settings.dropout, settings.residual, start.norm
        )
        self._fusion.load_state_dict(
            {name: torch.from_numpy(values) for name, values in start.make(examples.widths).tensors.items()}
        )
        self._head = nn.Linear(start.hidden, int(targets.max()) + 1 if self._classes else self._targets.shape[1])
        self._model = nn.ModuleList([self._fusion, self._head]).to(device)

    def fit(self, progress: Callable[[float, Score | None], None]) -> Trained:
        """`progress` is given the epochs done, and the best score so far."""
        settings = self._settings
        optimizer = torch.optim.AdamW(self._model.parameters(), settings.learning_rate, fused=True)
        best, weights, training_rows = None, None, int((~self._held_out).sum())
        for epoch in range(1, settings.epochs + 1):
            self._model.train()
            seen = 0
            for outputs, targets in self._outputs(~self._held_out):
                optimizer.zero_grad()
                self._loss(outputs, targets).backward()
                optimizer.step()
                seen += len(targets)
                progress(epoch - 1 + seen / training_rows, best)
            score = self._validate(epoch)
            if math.isfinite(score.loss) and (best is None or (score.score, -score.loss) > (best.score, -best.loss)):
                best, weights = score, self._weights()
            if best is None or weights is None:
                raise InputError(
                    "training diverged: the loss isn't finite", "Lower --learning-rate, or scale the features down."
                )
            if epoch - best.epoch >= settings.patience:
                break
        assert best and weights
        return Trained(weights, best, epoch, int(self._held_out.sum()), str(self._device))

    def _outputs(self, wanted: np.ndarray) -> Iterator[tuple[Tensor, Tensor]]:
        """The head's outputs and the targets, batch by batch, for the `wanted` rows in a random order."""
        for pool in self._examples.pools(self._generator):
            order = self._generator.permutation(np.flatnonzero(wanted[pool.rows]))
            for batch in (order[some] for some in cut(len(order), self._settings.batch_size)):
                features = [torch.from_numpy(values[batch]).to(self._device) for values in pool.features]
                masks = [None if mask is None else mask[batch] for mask in pool.masks]
                fused = self._fusion(features, masks, empty_rows="zero").reshape(len(batch), -1, self._head.in_features)
                real = masks[self._examples.query]
                real = None if real is None else real.reshape(len(batch), -1)
                outputs = self._head(aggregate_multiscale([fused], "average", mask=real, empty_rows="zero"))
                yield outputs, torch.from_numpy(self._targets[pool.rows[batch]]).to(self._device)
            del pool  # before the next is read

    def _loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (functional.cross_entropy if self._classes else functional.mse_loss)(outputs, targets)

    @torch.no_grad()
    def _validate(self, epoch: int) -> Score:
        self._model.eval()
        loss, right, rows = 0.0, 0, int(self._held_out.sum())
        for outputs, targets in self._outputs(self._held_out):
            loss += float(self._loss(outputs, targets)) * len(targets) / rows
            right += int((outputs.argmax(1) == targets).sum()) if self._classes else 0
        if self._classes:
            return Score(epoch, loss, right / rows)
        variance = float(self._targets[self._held_out].var(0).mean())
        return Score(epoch, loss * self._scale**2, 1 - loss / variance if variance else 0.0)

    def _weights(self) -> Weights:
        block = self._fusion.as_weights()
        weight, bias = (
            parameter.detach().cpu().double().numpy() * self._scale
            for parameter in (self._head.weight, self._head.bias)
        )
        storage = self._examples.head_dtype.storage
        head = {"head.weight": weight.astype(storage), "head.bias": (bias + self._mean).astype(storage)}
        task = "classification" if self._classes else "regression"
        flat = not self._classes and self._examples.targets.ndim == 1
        return replace(
            block, tensors={**block.tensors, **head}, task=task, scalar_head=flat, reading=self._examples.reading
        )
