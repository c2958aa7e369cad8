"""Finding a fusion block among a checkpoint's tensors, and checking it."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fusecli.base import limits
from fusecli.base.errors import Choice, InputError
from fusecli.base.text import listed, natural_key, shape_text
from fusecli.files.tensors import Tensor
from fusecli.fusion.weights import FUSIONS, HEAD_NAMES, Weights, fusion_shown_by, result_width

_ATTENTION = re.compile(r"(.*\.|)attention\.(?:in_proj_weight|in_proj_bias|out_proj\.weight|q_proj_weight)", re.DOTALL)
_PROJECTIONS = re.compile(r"(.*\.|)projections\.\d+\.", re.DOTALL)
_DEPLOYED = "state_dict."  # of a Lightning checkpoint, which may keep other copies beside it
_RENAME_HINT = (
    "If they are the same layers under other names, map them with --rename OLD=NEW; "
    "a feature goes by its position, as in projections.0.weight."
)


class Locator(NamedTuple):
    """What flags say of where the block is, and what it is."""

    prefix: str | None = None
    renames: Sequence[tuple[str, str]] = ()
    fusion: str | None = None


def read_block(tensors: Mapping[str, Tensor], locator: Locator, has_head: bool) -> Weights:
    tensors = _renamed(tensors, locator.renames)
    found = block_prefixes(tensors, locator.fusion)
    if not found:
        raise InputError(
            f"no fusion weights are among its tensors ({listed(tensors, 6)})",
            "Save a state_dict() that holds projections.0.weight, attention.in_proj_weight and so on, "
            f"under any prefix. {_RENAME_HINT}",
        )
    prefix = _choose_prefix(found, locator.prefix)
    inner = tuple(other for other in found if len(other) > len(prefix))  # such as an average kept beside it
    names = [name for name in tensors if name.startswith(prefix) and not name.startswith(inner)]
    block = {name.removeprefix(prefix): tensors[name] for name in names}
    _check_block(block, prefix, locator.fusion or fusion_shown_by(block), has_head)
    return Weights({name: _finite_values(prefix + name, tensor) for name, tensor in block.items()})


def _renamed(tensors: Mapping[str, Tensor], renames: Sequence[tuple[str, str]]) -> Mapping[str, Tensor]:
    for old, new in renames:
        # A whole part of a name is meant if there is one, so that `norm.` leaves `post_norm.` alone.
        at_a_part = re.compile(rf"(?<![^.]){re.escape(old)}")
        pattern = at_a_part if any(map(at_a_part.search, tensors)) else re.compile(re.escape(old))
        if not any(map(pattern.search, tensors)):
            raise InputError(
                f"--rename finds no {old} in its tensors' names ({listed(tensors, 6)})", "Check the spelling."
            )
        renamed = {pattern.sub(new.replace("\\", r"\\"), name): tensor for name, tensor in tensors.items()}
        if len(renamed) < len(tensors):
            raise InputError(f"--rename {old}={new} gives two tensors one name", "Give more of the old name.")
        tensors = renamed
    return tensors


def block_prefixes(names: Collection[str], fusion: str | None = None) -> list[str]:
    """Transformer layers also have an `attention`, and decoders `projections`, so the fullest signs count first."""
    attentions = {match[1] for name in names if (match := _ATTENTION.fullmatch(name))}
    projections = {match[1] for name in names if (match := _PROJECTIONS.match(name))}
    mlps = {prefix for prefix in projections if f"{prefix}mlp.layers.0.weight" in names}
    by_kind = {"attention": attentions & projections, "mlp": mlps, "concat": projections - attentions - mlps}
    stages = {prefix for prefix in by_kind["concat"] if "fusion" in prefix}
    found = by_kind.get(fusion or "") or by_kind["attention"] | mlps | stages or projections or attentions
    return sorted(found, key=natural_key)


def _choose_prefix(found: list[str], wanted: str | None) -> str:
    fitting = found
    if wanted is not None:
        exact = [prefix for prefix in found if prefix.strip(".") == wanted.strip(".")]
        fitting = exact or [prefix for prefix in found if f".{prefix}".endswith(f".{wanted.strip('.')}.")]
    fitting = [prefix for prefix in fitting if prefix.startswith(_DEPLOYED)] or fitting
    if len(fitting) == 1:
        return fitting[0]
    shown = fitting or found
    cause = f"it holds {len(fitting)} fusion blocks" if fitting else f"no block's prefix ends in {wanted}; it holds"
    raise InputError(
        f"{cause}: {listed(prefix or 'one without a prefix' for prefix in shown)}",
        choices=[Choice(("--prefix", _shortest_end(prefix, shown)), "you want that one") for prefix in shown[:8]],
    )


def _shortest_end(prefix: str, among: Sequence[str]) -> str:
    """That tells it from the others, and has a word in it."""
    parts = prefix.strip(".").split(".")
    ends = (".".join(parts[first:]) for first in reversed(range(len(parts))) if not parts[first].isdigit())
    return next((end for end in ends if sum(f".{other}".endswith(f".{end}.") for other in among) == 1), prefix)


def _check_block(block: Mapping[str, Tensor], prefix: str, fusion: str, has_head: bool) -> None:
    count = max(1, len({name.split(".")[1] for name in block if re.match(r"projections\.\d+\.", name)}))
    projections = [block.get(f"projections.{i}.weight") for i in range(count)]
    # A projection that is missing or isn't a matrix is reported below, like any other tensor.
    sizes = [tensor.shape if tensor and len(tensor.shape) == 2 and tensor.nbytes else (1, 1) for tensor in projections]
    hidden, present = sizes[0][0], {name: tensor.shape for name, tensor in block.items()}
    expected = FUSIONS[fusion].shapes([width for _, width in sizes], hidden, present)
    if has_head:
        outputs = math.prod(present.get("head.bias", ()))
        expected |= dict(zip(HEAD_NAMES, [(outputs, result_width(expected)), (outputs,)], strict=True))
    if unknown := [prefix + name for name in block if name not in expected]:
        raise InputError(
            f"the block has tensors that {fusion} fusion doesn't: {listed(unknown)}",
            f"{_RENAME_HINT} Otherwise they belong to another architecture, whose results this one wouldn't give; "
            "check --fusion, or remove them if they are unrelated.",
        )
    if missing := [prefix + name for name in expected if name not in block]:
        raise InputError(f"the {fusion} fusion block lacks {listed(missing)}", "Save the module's whole state_dict().")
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
