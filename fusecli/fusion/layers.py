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

MOST_COPIED = 1 << 21  # elements of a matrix that may be held a second time
MOST_PACKED = 1 << 22  # the same for the compiled kernel, which gains more by it
FEWEST_OUTPUTS_TRANSPOSED = 1536  # fewer don't repay laying out the tokens


class LayerMaker:
    def __init__(self, ops: Lane, dtype: DType, compiled: bool = False) -> None:
        self.ops, self.dtype, self.compiled = ops, dtype, compiled

    def load(self, values: np.ndarray | None, order: Literal["C", "K"] = "C") -> Array:
        if values is None:
            return None
        return self.ops.load(values.astype(self.dtype.storage, order, copy=False), self.dtype, self.dtype)

    def linear(self, weight: np.ndarray, bias: np.ndarray | None = None, norm: Norm | None = None) -> Layer:
        operands = {"weight": self._matrix(weight), "bias": self.load(bias)}
        layer = partial(self.ops.linear, **operands)
        if self.compiled and weight.size > MOST_PACKED and len(weight) >= FEWEST_OUTPUTS_TRANSPOSED:
            from fusecli.backends.compiled.linear import transposed_linear

            layer = partial(transposed_linear, **operands, by_blas=layer)
        return self._fastest([Band(operands["weight"], 0)], bias, norm, layer)

    def banded(self, bands: Iterable[Band], bias: np.ndarray | None, norm: Norm | None = None) -> Layer:
        loaded = [Band(self._matrix(weight), first_input) for weight, first_input in bands]
        return self._fastest(loaded, bias, norm, partial(self.ops.banded, bands=loaded, bias=self.load(bias)))

    def _fastest(self, bands: Sequence[Band], bias: np.ndarray | None, norm: Norm | None, by_library: Layer) -> Layer:
        if norm:
            by_library = chain(by_library, self._normaliser(norm))
        if not self.compiled or sum(band.weight.size for band in bands) > MOST_PACKED:
            return by_library
        from fusecli.backends.compiled.linear import CompiledLinear

        return CompiledLinear(bands, bias, norm, by_library)

    def _matrix(self, weight: np.ndarray) -> Array:
        # BLAS is a little faster with the inputs' axis outermost.
        return self.load(weight.T, "C" if weight.size <= MOST_COPIED and not self.compiled else "K").T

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
        projection = weights.affine(f"projections.{feature}")
        if not weights.norm:
            return self.linear(*projection)
        norm = Norm(weights.hidden, weights.affine(f"norms.{feature}"))
        return self.linear(*centred(*projection, self.dtype.storage), norm)

    def post_norm(self, weights: Weights) -> Layer:
        if "post_norm.weight" not in weights.tensors:
            return unchanged

        def centre(values: Array) -> Array:
            return values - (values.sum(-1) / weights.hidden)[..., None]

        return chain(centre, self._normaliser(Norm(weights.hidden, weights.affine("post_norm"))))


def centred(weight: np.ndarray, bias: np.ndarray, storage: str) -> tuple[np.ndarray, np.ndarray]:
    """A layer whose outputs have a mean of zero, so that a LayerNorm after it has none to subtract."""
    centred_weight = np.subtract(weight, weight.mean(0, dtype="f8"), out=np.empty(weight.shape, storage))
    return centred_weight, bias - bias.mean(dtype="f8")


def token_layers(model: Model, make: LayerMaker) -> TokenLayers:
    weights, activate = model.weights, partial(make.ops.activate, activation=model.activation)
    encoders = [make.encoder(weights, i) for i in range(len(weights.widths))]
    mlp = [chain(make.linear(*weights.affine(name)), activate) for name in mlp_layers(weights.tensors)]
    return TokenLayers(encoders, chain(*mlp, make.post_norm(weights)))
