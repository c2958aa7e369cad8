"""What a job will read and write, settled from headers before any feature is read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from fusecli.backends.base import Backend
from fusecli.base.dtypes import F32, F64, DType
from fusecli.base.errors import InputError
from fusecli.engine.worker import Worker
from fusecli.files.provenance import Record
from fusecli.files.writer import TensorSpec
from fusecli.rows.catalog import Catalog
from fusecli.rows.feature import Feature
from fusecli.rows.kept import Kept
from fusecli.rows.options import OutputOptions, Selection
from fusecli.rows.reading import describe_reading

OUTPUT_MASK = "attention_mask"  # the automatic name, so that the next command uses it unasked


class Findings(NamedTuple):
    """What a finished job has to report beside its result."""

    shares: dict[str, float] | None = None  # of the attention, for each key feature
    heat_map: np.ndarray | None = None  # (queries, keys), binned


class Schedule(NamedTuple):
    """A plan cut into blocks, which may run in any order and at once."""

    blocks: Sequence[Any]
    run: Callable[[Any, Worker], None]
    held_elements: int  # by one worker
    read_elements: int  # by all blocks, for showing progress
    findings: Callable[[], Findings] = Findings


@dataclass(frozen=True, kw_only=True)
class Plan:
    catalog: Catalog
    features: list[Feature]
    kept: list[Kept]
    selection: Selection
    output: OutputOptions
    computed: list[TensorSpec]  # the result first
    title: str
    roles: list[str]
    axis_names: tuple[str, str]  # for a feature's steps and units
    notes: Sequence[str] = ()
    details: Record  # the operation's part of the record
    flops: float = 0

    def __post_init__(self) -> None:
        for name in {kept.name for kept in self.kept} & {spec.name for spec in self.computed[1:]}:
            raise InputError(f"--keep names {name}, but this job writes its own {name}", "Leave it out of --keep.")

    def schedule(self, backend: Backend) -> Schedule:
        raise NotImplementedError

    @property
    def result(self) -> TensorSpec:
        return self.computed[0]

    @property
    def outputs(self) -> list[TensorSpec]:
        tensors = ((name, copies[0].tensor) for name, copies in self.kept)
        return [*self.computed, *(TensorSpec(name, tensor.dtype, tensor.shape, ("batch",)) for name, tensor in tensors)]

    @property
    def arithmetic(self) -> DType:
        return F64 if self.result.dtype == F64 else natural_dtype(self.features)

    @property
    def input_bytes(self) -> int:
        return sum(feature.entry.tensor.nbytes for feature in self.features)

    def record(self) -> Record:
        """Everything that decides the result's values, apart from the sources."""
        options = {
            **self.details["options"],
            "features": [describe_reading(feature) for feature in self.features],
            "keep": [name for name, _ in self.kept],
            "dtype": self.result.dtype.common_name,
            "empty_rows": "zero" if self.selection.zero_empty_rows else "error",
            "allow_nonfinite": self.output.allow_nonfinite,
        }
        return {**self.details, "options": options, "result": self.result.name}


def natural_dtype(features: Sequence[Feature]) -> DType:
    return F64 if any(feature.entry.tensor.dtype == F64 for feature in features) else F32


class Operation(Protocol):
    @property
    def result_name(self) -> str: ...

    def plan(self, catalog: Catalog, selection: Selection, output: OutputOptions) -> Plan: ...
