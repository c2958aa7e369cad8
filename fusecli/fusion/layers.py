"""A backend's layers, made from weights as they are."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Literal

import numpy as np

from fusecli.backends.base import NORM_EPSILON, Array, Band, Lane, Norm
from fusecli.base.dtypes import DType
from fusecli.fusion.formula import Layer, TokenLayers, chain, unchanged
from fusecli.fusion.model import Model
from fusecli.fusion.weights import Weights, mlp_layers

# Elements that may be held a second time, in a form that is faster to use: of one matrix, and of all.
MOST_COPIED, MOST_COPIED_IN_ALL = 1 << 22, 3 << 22
FEWEST_OUTPUTS_TRANSPOSED = 1536  # fewer don't repay laying out the tokens
_MOST_INPUTS_CENTRED = 2048  # beside a product of more, subtracting the outputs' mean costs little


class LayerMaker:
    def __init__(self, ops: Lane, dtype: DType, compiled: bool = False) -> None:
        self.ops, self.dtype, self.compiled = ops, dtype, compiled
        self.copied = 0  # elements

    def _may_copy(self, elements: int) -> bool:
        """If so, they are counted as copied."""
        fits = elements <= min(MOST_COPIED, MOST_COPIED_IN_ALL - self.copied)
        self.copied += elements if fits else 0
        return fits

    def load(self, values: np.ndarray | None, order: Literal["C", "K"] = "C") -> Array:
        if values is None:
            return None
        return self.ops.load(values.astype(self.dtype.storage, order, copy=False), self.dtype, self.dtype)

    def linear(self, weight: np.ndarray, bias: np.ndarray | None = None, norm: Norm | None = None) -> Layer:
        loaded = self._matrix(weight)
        return self._fastest(
            [Band(loaded, 0)], bias, norm, partial(self.ops.linear, weight=loaded, bias=self.load(bias))
        )

    def banded(self, bands: Iterable[Band], bias: np.ndarray | None, norm: Norm | None = None) -> Layer:
        loaded = [Band(self._matrix(weight), first_input) for weight, first_input in bands]
        return self._fastest(loaded, bias, norm, partial(self.ops.banded, bands=loaded, bias=self.load(bias)))

    def _fastest(self, bands: Sequence[Band], bias: np.ndarray | None, norm: Norm | None, by_library: Layer) -> Layer:
        normalise = self._normaliser(norm) if norm else unchanged
        if self.compiled:
            from fusecli.backends.compiled.linear import CompiledLinear, transposed_linear

            if self._may_copy(sum(band.weight.size for band in bands)):
                return CompiledLinear(bands, bias, norm, chain(by_library, normalise))
            if len(bands) == 1 and len(bands[0].weight) >= FEWEST_OUTPUTS_TRANSPOSED:
                by_library = partial(
                    transposed_linear, weight=bands[0].weight, bias=self.load(bias), by_blas=by_library
                )
        return chain(by_library, normalise)

    def _matrix(self, weight: np.ndarray) -> Array:
        if weight.itemsize > self.dtype.itemsize:  # a shortcut's product, which is held beside the weights in any case
            self.copied += weight.size
        # BLAS is a little faster with the inputs' axis outermost.
        return self.load(weight.T, "C" if not self.compiled and self._may_copy(weight.size) else "K").T

    def _normaliser(self, norm: Norm) -> Layer:
        """It works in place, so it must follow a layer that makes a new array."""
        gain, shift = map(self.load, norm.gain_and_shift or (None, None))

        def normalise(values: Array) -> Array:
            variance = self.ops.squared_length(values) / norm.hidden
            nan_if_infinite = variance * 0  # since a variance that overflowed would give plausible zeros
            values *= ((variance + NORM_EPSILON) ** -0.5 + nan_if_infinite)[..., None]
            if norm.gain_and_shift:
                values *= gain
                values += shift
            return values

        return normalise

    def encoder(self, weights: Weights, feature: int) -> Layer:
        """A feature's projection, and its LayerNorm if it has one."""
        weight, bias = weights.affine(f"projections.{feature}")
        if not weights.norm:
            return self.linear(weight, bias)
        norm = Norm(weights.hidden, weights.affine(f"norms.{feature}"))
        if weight.shape[1] <= _MOST_INPUTS_CENTRED and self._may_copy(weight.size):
            return self.linear(*centred(weight, bias, self.dtype.storage), norm)
        return chain(self.linear(weight, bias), _less_mean, self._normaliser(norm))

    def post_norm(self, weights: Weights) -> Layer:
        if "post_norm.weight" not in weights.tensors:
            return unchanged
        return chain(_less_mean, self._normaliser(Norm(weights.hidden, weights.affine("post_norm"))))


def _less_mean(values: Array) -> Array:
    return values - (values.sum(-1) / values.shape[-1])[..., None]


def centred(weight: np.ndarray, bias: np.ndarray, storage: str) -> tuple[np.ndarray, np.ndarray]:
    """A layer whose outputs have a mean of zero, so that a LayerNorm after it has none to subtract."""
    centred_weight = np.subtract(weight, weight.mean(0, dtype="f8"), out=np.empty(weight.shape, storage))
    return centred_weight, bias - bias.mean(dtype="f8")


def token_layers(model: Model, make: LayerMaker) -> TokenLayers:
    weights, activate = model.weights, partial(make.ops.activate, activation=model.activation)
    encoders = [make.encoder(weights, i) for i in range(len(weights.widths))]
    mlp = [chain(make.linear(*weights.affine(name)), activate) for name in mlp_layers(weights.tensors)]
    return TokenLayers(encoders, chain(*mlp, make.post_norm(weights)))
