"""Concat and MLP fusion as torch modules."""

from collections.abc import Sequence
from typing import Any, Self

from torch import nn

from fusecli.backends.base import Tokens
from fusecli.base.errors import UsageError
from fusecli.base.text import listed
from fusecli.fusion.formula import Layer, TokenLayers, token_fusion, unchanged
from fusecli.fusion.model import Model
from fusecli.fusion.modules.base import OPS, FusionModule
from fusecli.fusion.weights import Weights, mlp_layers
from fusecli.rows.padding import empty_row_error
from fusecli.rows.steps import Steps, steps_in_all

_ACTIVATIONS = {"gelu": nn.GELU, "relu": nn.ReLU, "silu": nn.SiLU, "tanh": nn.Tanh}


class _TokenFusion(FusionModule):
    def _finish(self) -> Layer:
        return unchanged

    def _steps_to_read(self, each: list[Steps], frames: int, zero_empty_rows: bool) -> tuple[list[Steps], int]:
        if not self.pools_first:
            return [steps_in_all(each)] * len(each), 0
        for name, steps in zip(self.input_features, each, strict=True):
            if not zero_empty_rows and (row := steps.first_empty_row) is not None:
                raise empty_row_error(row // frames, f"token in {name}")
        return each, 0

    def fuse_tokens(self, features: Sequence[Tokens]) -> Tokens:
        layers = TokenLayers(list(self.projections), self._finish())
        return features[0].holding(token_fusion(layers, [tokens.values for tokens in features], OPS))


class ConcatFusion(_TokenFusion):
    """Each feature's projection, joined along the last axis."""

    fusion = "concat"

    def __init__(self, input_features: Sequence[str], output_name: str, hidden_dimension: int) -> None:
        super().__init__(input_features, output_name, hidden_dimension, dropout=0)
        self.output_dim = hidden_dimension * len(input_features)
        self._add_projections()


class MLPFusion(_TokenFusion):
    """The joined projections go through linear layers, each followed by the activation and by dropout."""

    fusion = "mlp"

    def __init__(
        self,
        input_features: Sequence[str],
        output_name: str,
        hidden_dimension: int,
        mlp_hidden_dims: Sequence[int],
        activation_name: str = "gelu",
        dropout: float = 0.1,
    ) -> None:
        super().__init__(input_features, output_name, hidden_dimension, dropout)
        if activation_name not in _ACTIVATIONS:
            raise UsageError(f"activation_name can't be {activation_name!r}", f"Give one of {listed(_ACTIVATIONS)}.")
        if min(mlp_hidden_dims, default=0) < 1:
            cause = f"mlp_hidden_dims can't be {mlp_hidden_dims}"
            raise UsageError(cause, "Give the width of each layer, or use ConcatFusion.")
        self.activation_name, self.output_dim = activation_name, hidden_dimension * len(input_features)
        layers = nn.Sequential()
        for width in mlp_hidden_dims:
            layers += nn.Sequential(nn.Linear(self.output_dim, width), _ACTIVATIONS[activation_name]())
            if dropout:  # without it, VersatIL's later layers have other numbers
                layers.append(nn.Dropout(dropout))
            self.output_dim = width
        self.mlp = nn.ModuleDict({"layers": layers})
        self._add_projections()

    def _finish(self) -> Layer:
        return self.mlp["layers"]

    def _settings(self) -> dict[str, Any]:
        return {"activation": self.activation_name}

    @classmethod
    def _arguments(cls, model: Model) -> dict[str, Any]:
        widths = [len(model.weights.affine(layer)[1]) for layer in mlp_layers(model.weights.tensors)]
        return {"mlp_hidden_dims": widths, "activation_name": model.activation, "dropout": model.training.dropout}

    @classmethod
    def from_model(cls, model: Model) -> Self:
        """An imported checkpoint doesn't record its dropout, but its layers' numbers show whether it had any."""
        layers = mlp_layers(model.weights.tensors)
        dropout = 0.0 if layers[1:2] == ["mlp.layers.2"] else model.training.dropout
        numbers = {layer: f"mlp.layers.{i * (3 if dropout else 2)}" for i, layer in enumerate(layers)}
        tensors = {}
        for name, values in model.weights.tensors.items():
            layer, _, part = name.rpartition(".")
            tensors[f"{numbers.get(layer, layer)}.{part}"] = values
        training = model.training._replace(dropout=dropout)
        return super().from_model(model._replace(weights=Weights(tensors), training=training))
