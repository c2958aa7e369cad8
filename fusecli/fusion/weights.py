"""Fusion weights under VersatIL's names: the tensors that each fusion has, and new ones."""

import json
import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

Shapes = dict[str, tuple[int, ...]]
HEAD_NAMES = ("head.weight", "head.bias")
DEFAULT_HEADS = 8


def projection_shapes(widths: Sequence[int], hidden: int, norm: bool = False) -> Shapes:
    shapes: Shapes = {}
    for i, width in enumerate(widths):
        shapes |= {f"projections.{i}.weight": (hidden, width), f"projections.{i}.bias": (hidden,)}
        if norm:
            shapes |= {f"norms.{i}.weight": (hidden,), f"norms.{i}.bias": (hidden,)}
    return shapes


def _attention_shapes(widths: Sequence[int], hidden: int, present: Shapes) -> Shapes:
    shapes = projection_shapes(widths, hidden, any(name.startswith("norms.") for name in present))
    shapes |= {"attention.in_proj_weight": (3 * hidden, hidden), "attention.in_proj_bias": (3 * hidden,)}
    shapes |= {"attention.out_proj.weight": (hidden, hidden), "attention.out_proj.bias": (hidden,)}
    if any(name.startswith("post_norm.") for name in present):
        shapes |= {"post_norm.weight": (hidden,), "post_norm.bias": (hidden,)}
    return shapes


def _concat_shapes(widths: Sequence[int], hidden: int, _present: Shapes) -> Shapes:
    return projection_shapes(widths, hidden)


def _mlp_shapes(widths: Sequence[int], hidden: int, present: Shapes) -> Shapes:
    shapes, inputs = projection_shapes(widths, hidden), hidden * len(widths)
    for layer in mlp_layers(present) or ["mlp.layers.0"]:
        stored = present.get(f"{layer}.weight")
        outputs = stored[0] if stored and stored[0] else hidden
        shapes |= {f"{layer}.weight": (outputs, inputs), f"{layer}.bias": (outputs,)}
        inputs = outputs
    return shapes


def mlp_layers(names: Collection[str]) -> list[str]:
    """Their numbers skip those of the activations and dropouts between them."""
    numbers = {int(match[1]) for name in names if (match := re.fullmatch(r"mlp\.layers\.(\d{1,9})\.\w+", name))}
    return [f"mlp.layers.{number}" for number in sorted(numbers)]


class Kind(NamedTuple):
    shapes: Callable[[Sequence[int], int, Shapes], Shapes]  # from the widths, and what a checkpoint holds
    marks: tuple[str, ...]  # how the names begin that show this kind


FUSIONS = {
    "attention": Kind(_attention_shapes, ("attention.", "norms.", "post_norm.")),
    "mlp": Kind(_mlp_shapes, ("mlp.layers.",)),
    "concat": Kind(_concat_shapes, ("projections.",)),
}


def fusion_shown_by(names: Collection[str]) -> str:
    return next((kind for kind, (_, marks) in FUSIONS.items() if any(n.startswith(marks) for n in names)), "attention")


class Weights:
    def __init__(self, tensors: Mapping[str, np.ndarray]) -> None:
        self.tensors, self.fusion = tensors, fusion_shown_by(tensors)
        count = sum(name.startswith("projections.") for name in tensors) // 2
        self.widths = tuple(tensors[f"projections.{i}.weight"].shape[1] for i in range(count))
        self.hidden, self.norm = len(tensors["projections.0.weight"]), "norms.0.weight" in tensors
        self.result_width = result_width({name: values.shape for name, values in tensors.items()})

    def affine(self, layer: str) -> tuple[np.ndarray, np.ndarray]:
        return self.tensors[f"{layer}.weight"], self.tensors[f"{layer}.bias"]

    @cached_property
    def digest(self) -> str:
        """Of the values alone, so the same weights have one digest in a checkpoint and once imported."""
        import hashlib

        digest = hashlib.sha256()
        for name, values in sorted(self.tensors.items()):
            digest.update(json.dumps([name, values.shape, values.dtype.str]).encode())
            digest.update(np.ascontiguousarray(values).data)
        return f"sha256:{digest.hexdigest()}"


def result_width(shapes: Shapes) -> int:
    if layers := mlp_layers(shapes):
        return shapes[f"{layers[-1]}.weight"][0]
    projections = [shape[0] for name, shape in shapes.items() if re.fullmatch(r"projections\.\d+\.weight", name)]
    return projections[0] if "attention.in_proj_weight" in shapes else sum(projections)


class NewWeights(NamedTuple):
    """How to make untrained weights, once the features' widths are known."""

    hidden: int
    fusion: str = "attention"
    norm: bool = True
    seed: int = 0

    def make(self, widths: Sequence[int]) -> Weights:
        """They follow the distributions that PyTorch's layers start from."""
        shapes = FUSIONS[self.fusion].shapes(widths, self.hidden, {"norms.": ()} if self.norm else {})
        generator, tensors = np.random.Generator(np.random.PCG64(self.seed)), {}
        for name, shape in shapes.items():
            if bound := _bound(name, shapes):
                tensors[name] = generator.random(shape, np.float32)
                tensors[name] -= 0.5
                tensors[name] *= 2 * bound
            else:
                tensors[name] = np.full(shape, name.endswith("weight"), np.float32)
        return Weights(tensors)


def _bound(name: str, shapes: Shapes) -> float:
    """Of a tensor's uniform distribution; 0 if it starts as zeros or ones."""
    if name == "attention.in_proj_weight":
        return math.sqrt(6 / sum(shapes[name]))
    if name.startswith(("projections.", "mlp.")) or name == "attention.out_proj.weight":
        return shapes[name.replace(".bias", ".weight")][1] ** -0.5
    return 0
