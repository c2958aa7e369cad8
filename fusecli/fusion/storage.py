"""Loading and saving weights, with the settings that their files record."""

from collections.abc import Collection
from contextlib import ExitStack
from typing import Any

from fusecli.backends.base import ACTIVATIONS
from fusecli.base import dtypes
from fusecli.base.errors import FileError, InputError, UsageError, os_errors_as
from fusecli.files import provenance
from fusecli.files.atomic import Destination, check_writable, sweep, whole_file
from fusecli.files.inputs import STANDARD_STREAM, find_input, open_input
from fusecli.files.overwrite import FORCE_HINT, FileId, file_id, holds_data
from fusecli.files.results import has_data_suffix
from fusecli.files.scratch import write_exactly
from fusecli.files.writer import Layout, TensorSpec, Writer, file_sink
from fusecli.fusion.checkpoint import Locator, read_block
from fusecli.fusion.model import HEAD_OUTPUTS, Checkpoint, Model, Training
from fusecli.fusion.weights import Weights

SIDECAR_NAME = "fusion.weights.safetensors"
_SETTINGS = {"heads": int, "residual": bool, "activation": str}
_TRAINING = {"untrained": bool, "dropout": float, "output_name": str, "task": str, "scalar_head": bool}
_TRAINING |= {"classes": list, "pools_first": bool, "reading": list, "made_from": list}


def load_checkpoint(path: str, locator: Locator = Locator()) -> tuple[Checkpoint, set[FileId]]:  # noqa: B008
    """Also gives the files that hold it."""
    with ExitStack() as spools, open_input(find_input(path, spools), checkpoint=True) as source, os_errors_as(path):
        record = provenance.from_metadata(source.metadata)
        is_ours = record.get("operation") == "weights"
        weights = read_block(source.tensors, locator, has_head=is_ours and record.get("task") is not None)
        source.check_unchanged()
        files = {file_id(file.status) for file in source.files}
        return Checkpoint(weights, _saved_model(weights, record) if is_ours else None), files


def _saved_model(weights: Weights, record: provenance.Record) -> Model:
    settings = {name: record[name] for name in _SETTINGS if record.get(name) is not None}
    training = {name: record[name] for name in _TRAINING if record.get(name) is not None}
    types: dict[str, Any] = _SETTINGS | _TRAINING
    features = record.get("features")
    if not (
        all(isinstance(value, types[name]) for name, value in (settings | training).items())
        and training.get("task", "regression") in HEAD_OUTPUTS
        and settings.get("activation", "gelu") in ACTIVATIONS
        and isinstance(features, list)
        and all(isinstance(name, str) for name in features)
        and record.get("query") in features
    ):
        raise FileError("its fusecli metadata is damaged", "Import the checkpoint again.")
    if len(features) != len(weights.widths):
        raise FileError("its recorded features don't match its projections", "Import the checkpoint again.")
    return Model(weights, tuple(features), features.index(record["query"]), **settings, training=Training(**training))


def check_weights_name(path: str) -> None:
    if path in ("", STANDARD_STREAM) or (has_data_suffix(path) and not path.lower().endswith(".safetensors")):
        raise UsageError(f"weights can't be written to '{path}'", "Give a file name that ends in .safetensors.")


def check_weights_target(path: str, model: Model | None, force: bool, protected: Collection[FileId]) -> None:
    """Weights can't always be made again, so only the very same ones are replaced unasked."""
    if holds_data(to := Destination(path), protected) and not force:
        try:
            earlier = load_checkpoint(path)[0].saved
        except (FileError, InputError):
            earlier = None
        if not (model and earlier):
            raise FileError("this file exists", FORCE_HINT, path)
        if (earlier.weights.digest, _record(earlier)) != (model.weights.digest, _record(model)):
            raise FileError("this file exists, and holds other weights", FORCE_HINT, path)
    check_writable(to)


def _record(model: Model) -> provenance.Record:
    record: provenance.Record = {"operation": "weights", "fusion": model.weights.fusion, "features": model.features}
    record |= {"query": model.features[model.query], "heads": model.heads, "residual": model.residual}
    if model.weights.fusion == "mlp":
        record["activation"] = model.activation
    return record | model.training._asdict()


def save_model(model: Model, path: str) -> None:
    tensors, to = sorted(model.weights.tensors.items()), Destination(path)
    layout = Layout(
        [TensorSpec(name, dtypes.from_common_name(values.dtype.name), values.shape) for name, values in tensors]
    )
    header = layout.header(provenance.to_json(_record(model)))
    sweep(to.folder)
    with whole_file(to, sync=True) as descriptor:
        writer = Writer(file_sink(descriptor, len(header), layout.nbytes), layout.addresses, with_checksum=False)
        write_exactly(descriptor, header, 0)
        for name, values in tensors:
            writer.write(name, 0, values)
