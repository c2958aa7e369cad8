"""Finding a fusion block among a checkpoint's tensors, and checking it."""

import math
import re
from collections.abc import Collection, Mapping

import numpy as np

from fusecli.base import limits
from fusecli.base.errors import InputError
from fusecli.base.text import listed, natural_key, shape_text
from fusecli.files.tensors import Tensor
from fusecli.fusion.weights import HEAD_NAMES, block_shapes

_BLOCK_MARK = re.compile(r"(.*\.|)attention\.(?:in_proj_weight|in_proj_bias|out_proj\.weight|q_proj_weight)", re.DOTALL)


def read_block(tensors: Mapping[str, Tensor], prefix: str | None, has_head: bool) -> dict[str, np.ndarray]:
    found = _find_prefixes(tensors)
    prefix = _choose_prefix(found, prefix)
    inner = tuple(other for other in found if len(other) > len(prefix))  # such as an average kept beside it
    names = [name for name in tensors if name.startswith(prefix) and not name.startswith(inner)]
    block = {name.removeprefix(prefix): tensors[name] for name in names}
    _check_block(block, prefix, has_head)
    return {name: _finite_values(prefix + name, tensor) for name, tensor in block.items()}


def _find_prefixes(names: Collection[str]) -> list[str]:
    # Transformer layers also have an `attention`, but no projections beside it.
    attentions = {match[1] for name in names if (match := _BLOCK_MARK.fullmatch(name))}
    projections = {match[1] for name in names if (match := re.match(r"(.*\.|)projections\.\d+\.", name, re.DOTALL))}
    found = sorted(attentions & projections or attentions or projections, key=natural_key)
    if not found:
        raise InputError(
            f"no fusion weights are among its tensors ({listed(names, 6)})",
            "Save a state_dict() that holds projections.0.weight, attention.in_proj_weight and so on, "
            "under any prefix.",
        )
    return found


def _choose_prefix(found: list[str], wanted: str | None) -> str:
    fitting = found
    if wanted is not None:
        end = f".{wanted.strip('.')}."
        exact = [prefix for prefix in found if prefix.strip(".") == wanted.strip(".")]
        fitting = exact or [prefix for prefix in found if f".{prefix}".endswith(end)]
    if len(fitting) == 1:
        return fitting[0]
    choices = listed(prefix or "'' (no prefix)" for prefix in fitting or found)
    cause = f"it holds {len(fitting)} fusion blocks" if fitting else f"no block's prefix ends in {wanted}; it holds"
    raise InputError(f"{cause}: {choices}", "Choose one with --prefix; the end of its name is enough.")


def _check_block(block: Mapping[str, Tensor], prefix: str, has_head: bool) -> None:
    count = max(1, len({name.split(".")[1] for name in block if re.match(r"projections\.\d+\.", name)}))
    projections = [block.get(f"projections.{i}.weight") for i in range(count)]
    # A projection that is missing or isn't a matrix is reported below, like any other tensor.
    sizes = [tensor.shape if tensor and len(tensor.shape) == 2 and tensor.nbytes else (1, 1) for tensor in projections]
    hidden = sizes[0][0]
    expected = block_shapes([width for _, width in sizes], hidden, any(name.startswith("norms.") for name in block))
    if has_head:
        outputs = math.prod(block["head.bias"].shape) if "head.bias" in block else 1
        expected |= dict(zip(HEAD_NAMES, [(outputs, hidden), (outputs,)], strict=True))
    if unknown := [prefix + name for name in block if name not in expected]:
        raise InputError(
            f"the fusion block has tensors that AttentionFusion doesn't: {listed(unknown)}",
            "They belong to another architecture, whose results this one wouldn't give. "
            "Remove them if they are unrelated.",
        )
    if missing := [prefix + name for name in expected if name not in block]:
        raise InputError(f"the fusion block lacks {listed(missing)}", "Save the module's whole state_dict().")
    for name, shape in expected.items():
        if block[name].shape != shape or block[name].dtype.kind != "float":
            raise InputError(
                f"{prefix}{name} is {block[name].dtype.name} {shape_text(block[name].shape)}, "
                f"where floating-point {shape_text(shape)} would fit",
                "Check that all tensors come from one model.",
            )
    if hidden > limits.HIDDEN_WIDTH:
        raise InputError(
            f"the hidden width {hidden:,} is over the limit of {limits.HIDDEN_WIDTH:,}", "Use a smaller model."
        )


def _finite_values(name: str, tensor: Tensor) -> np.ndarray:
    values = tensor.values()
    if not np.isfinite(values).all():
        raise InputError(f"the weights {name} hold NaN or infinity", "Use a checkpoint from before training diverged.")
    return values
