"""Finding a fusion block in a checkpoint, and saving one with its settings."""

import math
import re
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np

from fusecli import dtypes, limits
from fusecli.errors import FileError, InputError, UsageError, concerning
from fusecli.files import provenance
from fusecli.files.atomic import folder_of, sweep, whole_file
from fusecli.files.formats import split_name
from fusecli.files.inputs import STANDARD_STREAM, find_input, open_input
from fusecli.files.overwrite import FORCE_HINT, FileId, file_id, holds_data
from fusecli.files.tensors import Tensor
from fusecli.files.writer import TensorSpec, Writer, plan_safetensors
from fusecli.names import listed, natural_key, shape_text
from fusecli.weights.model import HEAD_NAMES, HEAD_OUTPUTS, Weights, block_shapes

SIDECAR_NAME = "fusion.weights.safetensors"
_BLOCK_MARK = re.compile(r"(.*\.|)attention\.(?:in_proj_weight|in_proj_bias|out_proj\.weight|q_proj_weight)", re.DOTALL)
_SETTINGS = {
    "heads": int,
    "residual": bool,
    "untrained": bool,
    "task": str,
    "scalar_head": bool,
    "layout_flags": str,
    "mask_flags": dict,
    "dropout": float,
    "output_name": str,
}


def load_weights(path: str, prefix: str | None = None) -> tuple[Weights, set[FileId]]:
    """The weights, and the files that hold them."""
    with ExitStack() as spools, open_input(find_input(path, spools), checkpoint=True) as source, concerning(path):
        found = _find_prefixes(source.tensors)
        prefix = _choose_prefix(found, prefix)
        inner = tuple(other for other in found if len(other) > len(prefix))  # such as an average kept beside it
        names = [name for name in source.tensors if name.startswith(prefix) and not name.startswith(inner)]
        block = {name.removeprefix(prefix): source.tensors[name] for name in names}
        settings = _settings(provenance.from_metadata(source.metadata))
        _check_block(block, prefix, has_head="task" in settings)
        weights = Weights({name: _finite_values(prefix + name, tensor) for name, tensor in block.items()}, **settings)
        if weights.features and len(weights.features) != len(weights.widths):
            raise FileError("its recorded features don't match its projections", "Import the checkpoint again.")
        source.check_unchanged()
        return weights, {file_id(file.status) for file in source.files}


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


def _settings(record: provenance.Record) -> dict[str, Any]:
    if record.get("operation") != "weights":
        return {}
    settings = {name: record[name] for name in _SETTINGS if record.get(name) is not None}
    features = record.get("features")
    if not (
        all(isinstance(value, _SETTINGS[name]) for name, value in settings.items())
        and settings.get("task", "regression") in HEAD_OUTPUTS
        and isinstance(features, list)
        and all(isinstance(name, str) for name in features)
        and record.get("query") in features
    ):
        raise FileError("its fusecli metadata is damaged", "Import the checkpoint again.")
    return settings | {"features": tuple(features), "query": features.index(record["query"])}


def check_weights_name(path: str) -> None:
    if path in ("", STANDARD_STREAM) or split_name(path)[1] not in (None, "safetensors"):
        raise UsageError(f"weights can't be written to '{path}'", "Give a file name that ends in .safetensors.")


def check_weights_target(path: str, weights: Weights | None, force: bool, protected: Collection[FileId]) -> None:
    """Weights can't always be made again, so only the very same ones are replaced unasked."""
    with concerning(path, "can't be written"):
        if not holds_data(path, protected) or force:
            return
    try:
        earlier = load_weights(path)[0]
    except (FileError, InputError):
        earlier = None
    if not (weights and earlier and (earlier.digest, _record(earlier)) == (weights.digest, _record(weights))):
        raise FileError("this file exists, and doesn't hold these same weights", FORCE_HINT, path)


def _record(weights: Weights) -> provenance.Record:
    query = weights.features[weights.query or 0] if weights.features else None
    settings = {name: getattr(weights, name) for name in _SETTINGS}
    return {"operation": "weights", "features": weights.features, "query": query, **settings}


def save_weights(weights: Weights, path: str) -> None:
    tensors = sorted(weights.tensors.items())
    specs = [TensorSpec(name, dtypes.from_common_name(values.dtype.name), values.shape) for name, values in tensors]
    sweep(folder_of(path))
    with whole_file(path) as descriptor:
        writer = Writer.start(descriptor, plan_safetensors(specs, provenance.to_metadata(_record(weights))))
        for name, values in tensors:
            writer.write(name, (values.size,), (slice(0, values.size),), values)
