"""The names of a CSV result's columns. They follow from shapes, so they are checked early and without pyarrow."""

from collections.abc import Mapping

from fusecli.base.errors import InputError
from fusecli.base.text import shape_text
from fusecli.files.tensors import RAGGED

_REMEDY = "Write .parquet or .safetensors instead."


def csv_header(shapes: Mapping[str, tuple[int, ...]]) -> list[str]:
    owners: dict[str, str] = {}
    for name, shape in shapes.items():
        if len(shape) > 2 or RAGGED in shape or 0 in shape[1:]:
            raise InputError(f"{name} is {shape_text(shape)}, and CSV needs rows of one value or one vector", _REMEDY)
        for heading in [name] if len(shape) == 1 else [f"{name}_{unit}" for unit in range(shape[1])]:
            if owners.setdefault(heading, name) != name:
                raise InputError(f"{owners[heading]} and {name} would both make the CSV column {heading}", _REMEDY)
    return list(owners)


def check_csv_columns(shapes: Mapping[str, tuple[int, ...]]) -> None:
    csv_header(shapes)
