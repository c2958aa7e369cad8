"""Loading and saving weights, with the settings that their files record."""

from collections.abc import Collection
from contextlib import ExitStack
from typing import Any

from fusecli.base import dtypes
from fusecli.base.errors import FileError, InputError, UsageError, os_errors_as
from fusecli.files import provenance
from fusecli.files.atomic import folder_of, sweep, whole_file
from fusecli.files.formats import split_name
from fusecli.files.inputs import STANDARD_STREAM, find_input, open_input
from fusecli.files.overwrite import FORCE_HINT, FileId, file_id, holds_data
from fusecli.files.writer import TensorSpec, Writer, plan_safetensors
from fusecli.fusion.checkpoint import read_block
from fusecli.fusion.weights import HEAD_OUTPUTS, Weights

SIDECAR_NAME = "fusion.weights.safetensors"
_SETTINGS = {
    "heads": int,
    "residual": bool,
    "untrained": bool,
    "task": str,
    "scalar_head": bool,
    "reading": list,
    "dropout": float,
    "output_name": str,
}


def load_weights(path: str, prefix: str | None = None) -> tuple[Weights, set[FileId]]:
    """The weights, and the files that hold them."""
    with ExitStack() as spools, open_input(find_input(path, spools), checkpoint=True) as source, os_errors_as(path):
        settings = _settings(provenance.from_metadata(source.metadata))
        weights = Weights(read_block(source.tensors, prefix, has_head="task" in settings), **settings)
        if weights.features and len(weights.features) != len(weights.widths):
            raise FileError("its recorded features don't match its projections", "Import the checkpoint again.")
        source.check_unchanged()
        return weights, {file_id(file.status) for file in source.files}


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
    with os_errors_as(path, "can't be written"):
        if not holds_data(path, protected) or force:
            return
    try:
        earlier = load_weights(path)[0]
    except (FileError, InputError):
        earlier = None
    if not (weights and earlier and (earlier.digest, _record(earlier)) == (weights.digest, _record(weights))):
        raise FileError(
            f"this file exists{', and holds other weights' if weights and earlier else ''}", FORCE_HINT, path
        )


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
