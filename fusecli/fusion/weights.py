"""Fusion weights under VersatIL's names, with the settings that a state dict lacks."""

import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fusecli.base.text import counted

HEAD_NAMES = ("head.weight", "head.bias")
HEAD_OUTPUTS = {"classification": "logits", "regression": "prediction"}
DEFAULT_HEADS = 8


@dataclass(frozen=True, eq=False)
class Weights:
    tensors: Mapping[str, np.ndarray]
    heads: int | None = None
    features: tuple[str, ...] | None = None
    query: int | None = None  # a position, so that it holds when tensors are renamed
    residual: bool = True
    untrained: bool = False
    task: str | None = None  # of the head, if there is one
    scalar_head: bool = False  # it was trained on targets of shape (batch,), so its prediction is too
    reading: list[dict[str, Any]] | None = None  # each feature's layout and masks in `fit`
    dropout: float = 0.1
    output_name: str = "fused"

    @cached_property
    def widths(self) -> tuple[int, ...]:
        count = sum(name.startswith("projections.") for name in self.tensors) // 2
        return tuple(self.tensors[f"projections.{i}.weight"].shape[1] for i in range(count))

    @property
    def hidden(self) -> int:
        return len(self.tensors["projections.0.weight"])

    @property
    def norm(self) -> bool:
        return "norms.0.weight" in self.tensors

    @property
    def description(self) -> str:
        heads = [counted(self.heads, "head")] if self.heads else []
        steps = [step if on else f"no {step}" for step, on in (("norm", self.norm), ("residual", self.residual))]
        return ", ".join([f"hidden {self.hidden}", *heads, *steps])

    @cached_property
    def digest(self) -> str:
        """Of the values alone, so the same weights have one digest in a checkpoint and once imported."""
        digest = hashlib.sha256()
        for name, values in sorted(self.tensors.items()):
            digest.update(json.dumps([name, values.shape, values.dtype.str]).encode())
            digest.update(np.ascontiguousarray(values).data)
        return f"sha256:{digest.hexdigest()}"


def block_shapes(widths: Sequence[int], hidden: int, norm: bool) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {}
    for i, width in enumerate(widths):
        shapes |= {f"projections.{i}.weight": (hidden, width), f"projections.{i}.bias": (hidden,)}
        if norm:
            shapes |= {f"norms.{i}.weight": (hidden,), f"norms.{i}.bias": (hidden,)}
    return shapes | {
        "attention.in_proj_weight": (3 * hidden, hidden),
        "attention.in_proj_bias": (3 * hidden,),
        "attention.out_proj.weight": (hidden, hidden),
        "attention.out_proj.bias": (hidden,),
    }


class NewWeights(NamedTuple):
    """How to make untrained weights, once the features' widths are known."""

    hidden: int
    heads: int = DEFAULT_HEADS
    norm: bool = True
    seed: int = 0

    def make(self, widths: Sequence[int]) -> Weights:
        """They follow the distributions that PyTorch's layers start from."""
        hidden = self.hidden
        bounds = {"attention.in_proj_weight": math.sqrt(6 / (4 * hidden)), "attention.out_proj.weight": hidden**-0.5}
        for i, width in enumerate(widths):
            bounds[f"projections.{i}.weight"] = bounds[f"projections.{i}.bias"] = width**-0.5
        generator = np.random.Generator(np.random.PCG64(self.seed))
        tensors = {}
        for name, shape in block_shapes(widths, hidden, self.norm).items():
            if name in bounds:
                tensors[name] = generator.random(shape, np.float32)
                tensors[name] -= 0.5
                tensors[name] *= 2 * bounds[name]
            else:
                tensors[name] = np.full(shape, name.endswith("weight"), np.float32)
        return Weights(tensors, self.heads, query=0, untrained=True)
