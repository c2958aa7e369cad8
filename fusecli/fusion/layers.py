"""A backend's layers, made from weights as they are."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Literal

import numpy as np

from fusecli.backends.base import Array, Band, Lane
from fusecli.base.dtypes import DType
from fusecli.fusion.formula import NORM_EPSILON, Layer, TokenLayers, chain, unchanged
from fusecli.fusion.model import Model
from fusecli.fusion.weights import Weights, mlp_layers

MOST_COPIED = 1 << 21  # elements of a matrix that may be held a second time


class LayerMaker:
    """Those that work in place must follow a layer that makes a new array."""

    def __init__(self, ops: Lane, dtype: DType, compiled: bool = False) -> None:
        self.ops, self.dtype, self.compiled = ops, dtype, compiled

    def load(self, values: np.ndarray | None, order: Literal["C", "K"] = "C") -> Array:
        if values is None:
            return None
        return self.ops.load(values.astype(self.dtype.storage, order, copy=False), self.dtype, self.dtype)

    def linear(self, weight: np.ndarray, bias: np.ndarray | None = None) -> Layer:
        loaded = self._matrix(weight)
        return self._fastest([Band(loaded, 0)], bias, partial(self.ops.linear, weight=loaded, bias=self.load(bias)))

    def banded(self, bands: Iterable[Band], bias: np.ndarray | None) -> Layer:
        loaded = [Band(self._matrix(weight), first_input) for weight, first_input in bands]
        return self._fastest(loaded, bias, partial(self.ops.banded, bands=loaded, bias=self.load(bias)))

    def _fastest(self, bands: Sequence[Band], bias: np.ndarray | None, by_library: Layer) -> Layer:
        if not self.compiled or sum(band.weight.size for band in bands) > MOST_COPIED:
            return by_library
        from fusecli.backends.compiled.linear import CompiledLinear

        return CompiledLinear(bands, bias, by_library)

    def _matrix(self, weight: np.ndarray) -> Array:
        # BLAS is a little faster with the inputs' axis outermost.
        return self.load(weight.T, "C" if weight.size <= MOST_COPIED and not self.compiled else "K").T

    def centred_linear(self, weight: np.ndarray, bias: np.ndarray) -> Layer:
        """Its outputs have a mean of zero, so a LayerNorm after it has none to subtract."""
        return self.linear(*centred(weight, bias, self.dtype.storage))

    def unit_variance(self, hidden: int) -> Layer:
        """In place, for values whose mean is zero."""

        def rescale(values: Array) -> Array:
            variance = self.ops.squared_length(values) / hidden
            nan_if_infinite = variance * 0  # since a variance that overflowed would give plausible zeros
            values *= ((variance + NORM_EPSILON) ** -0.5 + nan_if_infinite)[..., None]
            return values

        return rescale

    def gain_and_shift(self, gain: np.ndarray, shift: np.ndarray) -> Layer:
        """In place."""
        loaded_gain, loaded_shift = self.load(gain), self.load(shift)

        def apply(values: Array) -> Array:
            values *= loaded_gain
            values += loaded_shift
            return values

        return apply

    def encoder(self, weights: Weights, feature: int) -> Layer:
        """A feature's projection, and its LayerNorm if it has one."""
        if not weights.norm:
            return self.linear(*weights.affine(f"projections.{feature}"))
        project = self.centred_linear(*weights.affine(f"projections.{feature}"))
        return chain(
            project, self.unit_variance(weights.hidden), self.gain_and_shift(*weights.affine(f"norms.{feature}"))
        )

    def post_norm(self, weights: Weights) -> Layer:
        if "post_norm.weight" not in weights.tensors:
            return unchanged

        def centre(values: Array) -> Array:
            return values - (values.sum(-1) / weights.hidden)[..., None]

        return chain(centre, self.unit_variance(weights.hidden), self.gain_and_shift(*weights.affine("post_norm")))


def centred(weight: np.ndarray, bias: np.ndarray, storage: str) -> tuple[np.ndarray, np.ndarray]:
    centred_weight = np.subtract(weight, weight.mean(0, dtype="f8"), out=np.empty(weight.shape, storage))
    return centred_weight, bias - bias.mean(dtype="f8")


def token_layers(model: Model, make: LayerMaker) -> TokenLayers:
    weights, activate = model.weights, partial(make.ops.activate, activation=model.activation)
    encoders = [make.encoder(weights, i) for i in range(len(weights.widths))]
    mlp = [chain(make.linear(*weights.affine(name)), activate) for name in mlp_layers(weights.tensors)]
    return TokenLayers(encoders, chain(*mlp, make.post_norm(weights)))
