"""What follows from the shapes, types and options of a call of `aggregate_multiscale`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from fusecli.aggregate.recipe import Recipe, parse_combination, parse_modes
from fusecli.backends.base import Ops
from fusecli.backends.numpy_backend import NumpyOps
from fusecli.base.dtypes import F16, F32, F64, DType, from_common_name
from fusecli.base.errors import InputError
from fusecli.base.text import listed, shape_text
from fusecli.files.tensors import RAGGED
from fusecli.rows.feature import check_same_rows


class ArrayPlan(NamedTuple):
    recipe: Recipe
    names: list[str]
    ops: Ops
    dtype: Any  # the result's
    arithmetic: DType
    widens: bool  # the steps, to `arithmetic`, as they are read
    copies_steps: bool  # in pooling them, even without padding
    sums_runs: bool  # pooling needs only `Ops.sum_runs` of the steps as they are stored
    for_padding: Callable[[Any], Any] = lambda function: function


@lru_cache(maxsize=256)
def plan_for(
    kinds: tuple[tuple[type, Any, Any], ...],
    mode: str,
    options: Any,
    combine: str,
    has_segments: bool,
    may_be_packed: bool,
) -> ArrayPlan:
    """It is cached, since on small tensors it takes longer than the work."""
    segments = "segments" if has_segments else None
    recipe = replace(Recipe(parse_modes(mode), *options), combine=parse_combination(combine), segments=segments)
    types, shapes, dtypes = zip(*kinds, strict=True) if kinds else ((), (), ())
    on_numpy = all(issubclass(kind, np.ndarray) for kind in types)
    if not kinds or not (on_numpy or all(hasattr(kind, "requires_grad") for kind in types)):
        given = ", ".join(kind.__name__ for kind in types) or "nothing"
        raise InputError(f"the scales are {given}", "Give a list of torch tensors, or of NumPy arrays.")
    if any(kind.__name__ == "MaskedArray" for kind in types):  # numpy.ma takes long to import
        raise InputError("a scale is a masked array", "Give its .data, and say which steps are real with --mask.")
    names = [f"scale {i}" for i in range(len(kinds))]
    known = [from_common_name(dtype.name if on_numpy else str(dtype).removeprefix("torch.")) for dtype in dtypes]
    for name, dtype, one in zip(names, dtypes, known, strict=True):
        if one.kind != "float":
            raise InputError(f"{name} is {dtype}, which can't be a feature", "Convert it to a floating-point type.")
    _check_shapes(names, shapes, recipe, may_be_packed)
    wide = F64 if F64 in known else F32
    result = known[0] if len(set(known)) == 1 and known[0].bits > 8 else wide
    widens = set(known) != {result} or _needs_room(result, recipe, on_numpy)
    reduces_in_place = recipe.totals <= ({"max"} if result == F16 else {"sum", "max"})
    copies_steps = widens or not reduces_in_place or recipe.mixes_steps or recipe.combine == "steps"
    sums_runs = recipe.only_sums and (not widens or (wide == F32 and not on_numpy))  # torch's widens as it adds
    handling = (wide, widens, copies_steps, sums_runs)
    if on_numpy:
        # NumPy knows bfloat16 by name once ml_dtypes is imported, as it must be for a scale to have it.
        return ArrayPlan(recipe, names, NumpyOps(), np.dtype(result.common_name), *handling)
    import torch

    from fusecli.backends.torch_ops import TorchOps, uncompiled

    return ArrayPlan(recipe, names, TorchOps(), getattr(torch, result.common_name), *handling, uncompiled)


def _needs_room(dtype: DType, recipe: Recipe, on_numpy: bool) -> bool:
    """Norms and mixtures of 16-bit values would overflow, or be rounded again and again. So would NumPy's sums."""
    if dtype.bits > 16:
        return False
    normalizes = recipe.normalize or recipe.normalize_each
    return recipe.mixes or (normalizes and (dtype == F16 or on_numpy)) or (on_numpy and bool(recipe.totals))


def _check_shapes(names: Sequence[str], shapes: Sequence[Sequence[int]], recipe: Recipe, may_be_packed: bool) -> None:
    packs = may_be_packed and recipe.rank == 3
    as_read = [(0, RAGGED, shape[1]) if packs and len(shape) == 2 else shape for shape in shapes]
    if {len(shape) for shape in as_read} not in ({2}, {3}):
        raise InputError(f"the scales are {listed(map(shape_text, shapes))}", "Give (batch, time, units) for each.")
    recipe.check_scales(names, as_read)
    if not any(RAGGED in shape for shape in as_read):
        check_same_rows(names, shapes)
