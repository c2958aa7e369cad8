"""What a job will read and write, settled before any feature is read."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from fusecli import __version__
from fusecli.backends.base import Backend
from fusecli.base.dtypes import BF16, F16, F32, F64, U8, DType
from fusecli.base.errors import InputError
from fusecli.engine.footprint import Footprint
from fusecli.engine.worker import Worker
from fusecli.files.provenance import Record
from fusecli.files.recipes import Recipe, recipe_of
from fusecli.files.results import SafetensorsResult
from fusecli.files.writer import TensorSpec
from fusecli.rows.catalog import Catalog
from fusecli.rows.contents import Contents
from fusecli.rows.feature import Feature
from fusecli.rows.kept import Column
from fusecli.rows.options import Selection


class OutputOptions(NamedTuple):
    name: str | None = None
    dtype: DType | None = None
    format: type[SafetensorsResult] = SafetensorsResult
    allow_nonfinite: bool = False
    force: bool = False
    dry_run: bool = False
    resume: bool = False
    merging: bool = False


class Schedule(NamedTuple):
    """A plan cut into blocks, which may run in any order and at once. None of it depends on the number of threads."""

    chunks: Sequence[slice]  # of rows, whose masks are read together
    split: Callable[[slice], Sequence[Any]]  # a chunk into blocks, by its real steps
    run: Callable[[Any, Worker], None]
    footprint: Footprint
    findings: Callable[[], Any] | None = None  # what the finished job has to report beside its result


class Description(NamedTuple):
    """The operation's words for the report."""

    title: str
    roles: Sequence[str]  # of the features
    steps: str
    units: str
    notes: Sequence[str] = ()


class Plan:
    """An operation's subclass fills in the attributes that have no value here."""

    computed: list[TensorSpec]  # the result first
    description: Description
    details: Record  # the operation's part of the record
    flops: float = 0
    reads_all_steps = True
    known: Mapping[str, np.ndarray] = {}  # computed tensors whose values are settled already
    row_numbers: str | None = None  # a computed tensor that points at the input's rows, which a merge counts on

    def __init__(self, contents: Contents, output: OutputOptions) -> None:
        self.contents, self.features, self.output = contents, contents.features, output
        self.kept = contents.kept(output.merging)
        ids = contents.alignment.ids
        self.has_file_id = bool(ids and ids.of_file and self.kept and self.kept[0].tensor is ids.tensor)
        self.dtype = output.dtype or natural_dtype(self.features)
        self.arithmetic = F64 if self.dtype == F64 else natural_dtype(self.features)

    def schedule(self, backend: Backend) -> Schedule:
        raise NotImplementedError

    @cached_property
    def outputs(self) -> list[TensorSpec]:
        computed = {spec.name for spec in self.computed[1:]}
        if clashing := [column.name for column in self.kept if column.name in computed]:
            name = clashing[0]
            raise InputError(f"--keep names {name}, but this job writes its own {name}", "Leave it out of --keep.")
        return [*self.computed, *map(spec_of, self.kept)]

    @cached_property
    def input_bytes(self) -> int:
        return sum([feature.entry.tensor.nbytes for feature in self.features])

    @cached_property
    def elements(self) -> int:
        """About how many are read."""
        return self._elements_of(self.features)

    @cached_property
    def halves(self) -> int:
        """About how many 16-bit floats are read."""
        return self._elements_of([feature for feature in self.features if feature.reader.dtype in (F16, BF16)])

    def _elements_of(self, features: Sequence[Feature]) -> int:
        return sum([f.rows * (f.usual_steps if self.reads_all_steps else 1) * f.width for f in features])

    @cached_property
    def made_from(self) -> list[Recipe | None]:
        return recipes_of(self.contents)

    @cached_property
    def record(self) -> Record:
        """Everything that decides the result's values, apart from the sources."""
        selection = self.contents.selection
        rare = {"layers": selection.layers, "on": selection.on, "no_mask": selection.no_mask}
        rare |= {"row_per_tensor": selection.row_per_tensor, "missing": selection.missing.replace("error", "")}
        options = {
            **self.details["options"],
            **{name: value for name, value in rare.items() if value},
            "features": [feature.record() for feature in self.features],
            "keep": [column.name for column in self.kept if not column.is_optional],
            "dtype": self.dtype.common_name,
            "empty_rows": "zero" if selection.zero_empty_rows else "error",
            "allow_nonfinite": self.output.allow_nonfinite,
        }
        record = {**self.details, "version": __version__, "options": options, "result": self.computed[0].name}
        if any(self.made_from):
            record["made_from"] = self.made_from
        if self.has_file_id and not self.output.merging:
            record["id_of_file"] = True
        return record

    @cached_property
    def file(self) -> SafetensorsResult:
        return self.output.format(self.outputs, self.record)


def recipes_of(contents: Contents) -> list[Recipe | None]:
    """For each feature, how fusecli made it, if it did."""
    records = [contents.catalog.records[feature.entry.origin] for feature in contents.features]
    is_result = [
        record.get("result") == f.entry.whole.own_name for f, record in zip(contents.features, records, strict=True)
    ]
    return [recipe_of(record) if is_so else None for record, is_so in zip(records, is_result, strict=True)]


def text_spec(name: str, rows: int, longest: int, is_optional: bool = False) -> TensorSpec:
    return TensorSpec(name, U8, (rows, longest), ("batch",), is_text=True, is_optional=is_optional, padded_axes=(1,))


def spec_of(column: Column) -> TensorSpec:
    if column.dtype.kind == "text":
        return text_spec(column.name, column.rows, column.texts().itemsize, column.is_optional)
    return TensorSpec(column.name, column.dtype, column.shape, ("batch",), is_optional=column.is_optional)


def as_bytes(texts: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(texts).view("u1")


def natural_dtype(features: Sequence[Feature]) -> DType:
    return F64 if any(feature.reader.dtype == F64 for feature in features) else F32


class Operation(Protocol):
    @property
    def result_name(self) -> str: ...

    def plan(self, catalog: Catalog, selection: Selection, output: OutputOptions) -> Plan: ...
