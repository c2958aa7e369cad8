"""What the fusion modules share: projections, masks, and their files."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from fusecli.backends.base import Tokens
from fusecli.backends.torch_ops import TorchOps, uncompiled
from fusecli.base.errors import InputError, UsageError
from fusecli.base.spelling import options_as_arguments
from fusecli.base.text import listed
from fusecli.fusion.model import Model, Training
from fusecli.fusion.shapes import check_shapes, check_widths
from fusecli.fusion.storage import check_weights_name, load_checkpoint, save_model
from fusecli.fusion.weights import HEAD_NAMES, Weights
from fusecli.rows.arrays import mask_of_array, padded, rows_of_array, zeroes_empty_rows
from fusecli.rows.feature import check_same_rows
from fusecli.rows.padding import real_steps
from fusecli.rows.steps import EvenSteps, Steps

OPS = TorchOps()
IN_PYTHON = options_as_arguments(
    {"heads": "number_of_heads", "query": "input_feature_query", "features": "the features", "empty-rows": "empty_rows"}
)


@dataclass(frozen=True)
class OutputSpecification:
    key: str
    feature_type: str | None  # "flat" or "sequential"; None until the first call has shown which
    dimension: tuple[int, ...]  # without the batch and time axes


class FusionModule(nn.Module):
    """The projections take their widths from the first call, or from `load_state_dict`."""

    fusion: ClassVar[str]
    projections: nn.ModuleList
    pools_first = False  # each feature's mean over its real tokens is fused, as `fit` trains concat and MLP fusion

    def __init__(self, input_features: Sequence[str], output_name: str, hidden_dimension: int, dropout: float) -> None:
        super().__init__()
        if isinstance(input_features, str) or not 0 < len(input_features) == len(set(input_features)):
            raise UsageError(f"input_features can't be {input_features!r}", "Give a list of different names.")
        if hidden_dimension < 1:
            raise UsageError(f"hidden_dimension can't be {hidden_dimension}", "Give a width from 1 on.")
        if not 0 <= dropout <= 1:
            raise UsageError(f"dropout can't be {dropout}", "Give a probability.")
        self.input_features, self.output_name = list(input_features), output_name
        self.hidden_dimension, self.output_dim, self._dropout = hidden_dimension, hidden_dimension, float(dropout)
        self._result_shape: tuple[int, ...] | None = None

    def _add_projections(self) -> None:
        """Layers are registered in VersatIL's order, so that an optimizer's saved state fits too."""
        self.projections = nn.ModuleList(nn.LazyLinear(self.hidden_dimension) for _ in self.input_features)

    def fuse_tokens(self, features: Sequence[Tokens]) -> Tokens:
        """The fusion of real tokens, without any checks."""
        raise NotImplementedError

    def _steps_to_read(self, each: list[Steps], frames: int, zero_empty_rows: bool) -> tuple[list[Steps], int]:
        """Of each feature, and the position of the feature whose tokens the result has."""
        raise NotImplementedError

    def _settings(self) -> dict[str, Any]:
        """As `Model` names them."""
        return {}

    @classmethod
    def _arguments(cls, model: Model) -> dict[str, Any]:
        """Those of the constructor, after the first three."""
        return {}

    def forward(
        self,
        features: Sequence[Tensor] | Mapping[str, Tensor],
        masks: Sequence[Tensor | None] | Mapping[str, Tensor | None] | None = None,
        *,
        empty_rows: str = "error",
    ) -> Tensor:
        """A mask has its feature's shape without the last axis, and is nonzero where tokens are real."""
        return (self._forward if masks is None else uncompiled(self._forward))(features, masks, empty_rows)

    def _forward(self, features: Any, masks: Any, empty_rows: str) -> Tensor:
        with IN_PYTHON:
            tensors = self._checked(self._in_order(features, "features"))
            flat = [tensor[:, None] if tensor.ndim == 2 else tensor.flatten(0, -3) for tensor in tensors]
            each = list(map(_real_steps, self.input_features, tensors, self._masks(masks)))
            each, leading = self._steps_to_read(each, math.prod(tensors[0].shape[1:-2]), zeroes_empty_rows(empty_rows))
        tokens = [
            rows_of_array(values, steps, None, OPS).read(0, steps.longest)
            for values, steps in zip(flat, each, strict=True)
        ]
        if self.pools_first:
            rows = tensors[0].shape[:2] if tensors[0].ndim == 4 else tensors[0].shape[:1]
            self._result_shape = (*rows, self.output_dim)
            return self.fuse_tokens(list(map(_mean_token, tokens))).values.reshape(self._result_shape)
        self._result_shape = (*tensors[leading].shape[:-1], self.output_dim)
        fused = self.fuse_tokens(tokens).packed
        return padded(fused, each[leading], flat[leading].shape[1], OPS).reshape(self._result_shape)

    def _checked(self, tensors: list[Any]) -> list[Tensor]:
        names = self.input_features
        if absent := [name for name, tensor in zip(names, tensors, strict=True) if tensor is None]:
            raise InputError(f"the features lack {listed(absent)}", f"Give all of {listed(names)}.")
        for name, tensor in zip(names, tensors, strict=True):
            if not isinstance(tensor, Tensor) or not tensor.is_floating_point():
                what = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
                raise InputError(f"{name} is {what}, which can't be a feature", "Give a floating-point torch tensor.")
        shapes = [tensor.shape for tensor in tensors]
        check_shapes(names, shapes, token_by_token=self.fusion != "attention" and not self.pools_first)
        check_same_rows(names, shapes)
        if widths := self._widths():
            check_widths(names, [shape[-1] for shape in shapes], widths)
        return tensors

    def _masks(self, masks: Sequence[Any] | Mapping[str, Any] | None) -> list[Any]:
        if isinstance(masks, Mapping) and (strangers := masks.keys() - set(self.input_features)):
            raise InputError(
                f"masks are given for {listed(strangers)}", f"The features are {listed(self.input_features)}."
            )
        return self._in_order({} if masks is None else masks, "masks")

    def _in_order(self, given: Sequence[Any] | Mapping[str, Any], what: str) -> list[Any]:
        if isinstance(given, Mapping):
            return [given.get(name) for name in self.input_features]
        if not isinstance(given, list | tuple) or len(given) != len(self.input_features):
            raise InputError(
                f"{what} must be a dict, or a list with an entry for each of {listed(self.input_features)}"
            )
        return list(given)

    def _widths(self) -> list[int] | None:
        weights: list[Any] = [projection.weight for projection in self.projections]
        return None if any(map(nn.parameter.is_lazy, weights)) else [weight.shape[1] for weight in weights]

    def get_output_specification(self) -> OutputSpecification:
        if self._result_shape and len(self._result_shape) > 2:
            return OutputSpecification(self.output_name, "sequential", self._result_shape[-2:])
        return OutputSpecification(self.output_name, "flat" if self._result_shape else None, (self.output_dim,))

    def as_model(self) -> Model:
        if self._widths() is None:
            raise InputError("the projections have no widths yet", "Call the module once, or load a state dict, first.")
        tensors = {
            name: tensor.to("cpu", torch.promote_types(tensor.dtype, torch.float32), copy=True).numpy()
            for name, tensor in self.state_dict().items()
        }
        training = Training(dropout=self._dropout, output_name=self.output_name, pools_first=self.pools_first)
        return Model(Weights(tensors), tuple(self.input_features), training=training, **self._settings())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file with the weights and the settings, which `fusecli fuse --weights` takes."""
        check_weights_name(os.fspath(path))
        save_model(self.as_model(), os.fspath(path))

    @classmethod
    def from_model(cls, model: Model) -> Self:
        module = cls(model.features, model.training.output_name, model.weights.hidden, **cls._arguments(model))
        state = {
            name: torch.from_numpy(values) for name, values in model.weights.tensors.items() if name not in HEAD_NAMES
        }
        module.to(state["projections.0.weight"].dtype).load_state_dict(state)
        module.pools_first = model.training.pools_first
        return module

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """The module in a file from `save`, `fusecli import-weights` or `fusecli fit`, in evaluation mode."""
        with IN_PYTHON:
            model = load_checkpoint(os.fspath(path))[0].saved
        if not model:
            hint = "Record them with `fusecli import-weights`, or build the module and call load_state_dict."
            raise InputError("the weights don't record their features and settings", hint, os.fspath(path))
        if model.weights.fusion != cls.fusion:
            hint = "Load it with the class of that fusion: AttentionFusion, ConcatFusion or MLPFusion."
            raise InputError(f"it holds {model.weights.fusion} fusion", hint, os.fspath(path))
        return cls.from_model(model).eval()


def _mean_token(tokens: Tokens) -> Tokens:
    sums = OPS.sum_steps(tokens)
    means = sums / OPS.from_host(tokens.each_count.clip(1)[:, None], sums)
    return Tokens(means.to(tokens.values.dtype)[:, None])


def _real_steps(name: str, feature: Tensor, mask: Any) -> Steps:
    rows = range(len(feature) if feature.ndim == 2 else math.prod(feature.shape[:-2]))
    stored = EvenSteps(rows, 0, 1 if feature.ndim == 2 else feature.shape[-2])
    if mask is None:
        return stored
    return real_steps(
        rows, stored, [mask_of_array(mask, "mask", f"the mask of {name}", tuple(feature.shape[:-1]), name)], name
    )
