"""Attention fusion, as a formula over layers.

The layers are either a torch module's own, or rearranged from its weights by fusecli.fusion.shortcuts.prepare.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from fusecli.backends.attention import Memory
from fusecli.backends.base import Array, Mask, Ops
from fusecli.base.errors import FusecliError, InputError
from fusecli.base.text import listed, shape_text
from fusecli.rows.padding import empty_row_error
from fusecli.rows.shapes import check_not_hollow, check_same_rows

Layer = Callable[[Array], Array]
NORM_EPSILON = 1e-5
ORDER_HINT = "Give --features in the order that the model was trained with; check --layout if a width is another axis."


class Tokens(NamedTuple):
    values: Array  # (rows, tokens, width)
    real: Mask | None


class Layers(NamedTuple):
    encode_query: Layer  # projection and norm
    to_queries: Layer | None  # None where there is one key token, which every query weighs by 1
    to_memory: Sequence[Layer]  # for each key feature: projection and norm, then keys and values
    to_output: Layer
    to_residual: Layer | None
    shared_memory: bool = False  # all heads use the same keys, which are also the values


def remember(layers: Layers, pieces: Sequence[tuple[int, Tokens]], ops: Ops) -> Memory:
    """Join pieces of the key features, each given with its position among them."""
    encoded = [_zero_padding(layers.to_memory[i](_zero_padding(*piece, ops)), piece.real, ops) for i, piece in pieces]
    return Memory(ops.concat(encoded, 1), join_masks([(piece.real, piece.values.shape[:2]) for _, piece in pieces]))


def fuse(layers: Layers, query: Tokens, attend: Callable[[Array], Array], has_key: Mask | None, ops: Ops) -> Array:
    """(rows, tokens, width) -> (rows, tokens, hidden). `attend` takes the queries over the key features' memory."""
    needed = layers.to_queries or layers.to_residual
    encoded = layers.encode_query(_zero_padding(*query, ops)) if needed else None
    fused = layers.to_residual(encoded) if layers.to_residual else None
    if layers.to_memory:
        attended = layers.to_output(attend(layers.to_queries(encoded) if layers.to_queries else None))
        attended = _zero_padding(attended, has_key, ops)
        if not needed:  # one key's value is then the whole result, for every query
            fused = ops.zeros((*query.values.shape[:2], 1), attended)
        fused = attended if fused is None else fused + attended
    return _zero_padding(fused, query.real, ops)


def _zero_padding(values: Array, real: Mask | None, ops: Ops) -> Array:
    return values if real is None else ops.fill(values, real, 0)


def join_masks(masks: Sequence[tuple[Mask | None, Sequence[int]]]) -> Mask | None:
    """Masks, each with the shape it would have, side by side."""
    if all(real is None for real, _ in masks):
        return None
    return np.concatenate([np.ones(shape, bool) if real is None else real for real, shape in masks], 1)


def check_keys(has_key: Mask, names: Sequence[str], may_lack: bool, label: Callable[[int], object]) -> Mask | None:
    """`has_key`, or None if every row has a real key. `label` words a row for the error."""
    if has_key.all():
        return None
    if not may_lack:
        raise empty_row_error(label(int(has_key.argmin())), f"key in {listed(names)}")
    return has_key


def check_shapes(names: Sequence[str], shapes: Sequence[Sequence[int]]) -> None:
    def described() -> str:
        return listed(f"{name} is {shape_text(shape)}" for name, shape in zip(names, shapes, strict=True))

    ranks = {len(shape) for shape in shapes}
    if not (ranks <= {2, 3} or ranks == {4}):
        raise InputError(
            f"features must be all 4-D, or 2-D and 3-D, but {described()}",
            "Choose others with --features; for CNN maps, give --layout FEATURE=channels-first.",
        )
    for name, shape in zip(names, shapes, strict=True):
        check_not_hollow(name, shape)
    check_same_rows(names, shapes)
    if ranks == {4} and len({shape[1] for shape in shapes}) > 1:
        raise InputError(
            f"4-D features (batch, time, tokens, width) must agree in time, but {described()}",
            "If they are CNN maps, give --layout channels-first or channels-last.",
        )


def check_heads(hidden: int, heads: int, error: type[FusecliError] = InputError) -> None:
    if heads < 1 or hidden % heads:
        fitting = listed(count for count in range(1, min(hidden, 64) + 1) if hidden % count == 0)
        raise error(f"the hidden width {hidden} isn't divisible by {heads} heads", f"--heads can be {fitting}.")


def check_widths(names: Sequence[str], widths: Sequence[int], expected: Sequence[int]) -> None:
    if tuple(widths) != tuple(expected):
        given = listed(f"{name} ({width})" for name, width in zip(names, widths, strict=True))
        raise InputError(
            f"the weights take features of widths {listed(expected)}, in that order, but these are {given}",
            ORDER_HINT,
        )
