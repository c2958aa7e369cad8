"""The first half of a merge, which workers do: jobs' results go to a spool file, small ones stacked together."""

import os
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from fusecli.backends.base import Backend
from fusecli.backends.choice import Work
from fusecli.base.errors import os_errors_as
from fusecli.base.text import shape_text
from fusecli.engine.job import Job, Outcome, Runner, describe_sources, result_folder
from fusecli.engine.plan import Plan, as_bytes, text_spec
from fusecli.engine.stream import Progress
from fusecli.files.atomic import Destination, scrap_path
from fusecli.files.overwrite import FileId
from fusecli.files.provenance import Record, compact_json
from fusecli.files.recipes import Recipe
from fusecli.files.scratch import ScratchFile, write_exactly
from fusecli.files.writer import Layout, TensorSpec, Writer, file_sink, memory_sink
from fusecli.rows.ids import ID

_SMALL_BYTES, _STACKED_BYTES = 256 << 10, 8 << 20


class Part(NamedTuple):
    """The results of one or more jobs, laid out from `address` on."""

    specs: Sequence[TensorSpec]
    address: int


class Form(NamedTuple):
    """What a merge needs to know of a job's plan."""

    text: str  # must be the same for all jobs
    made_from: Sequence[Recipe | None]
    features: str  # how they were read, in JSON
    record: Record
    computed: Sequence[str]
    row_numbers: str | None


class Spooled(NamedTuple):
    """What a chunk of jobs left in a spool."""

    spool: ScratchFile | str | None  # a path if it is another process's
    parts: list[Part]
    forms: list[Form]  # for each job, like the next two
    rows: list[int]
    sources: list[list[str]]  # in JSON
    more_files: set[FileId]  # that were read, beyond those that the jobs name


class _Prepared(NamedTuple):
    form: Form
    layout: Layout  # without a file's id, which differs between the files that share a plan
    stackable: Any  # equal for results that can be stacked as they are


class SpoolEach:
    def __init__(self, runner: Runner, output: str, in_own_process: bool) -> None:
        self._runner, self._output, self._in_own_process = runner, output, in_own_process
        self._folder, self._source_folder = Destination(output).scratch_folder(), result_folder(output)
        self._spool: ScratchFile | str | None = None
        self._descriptor = self._end = 0
        self._has_described = False
        self._prepared: WeakKeyDictionary[Plan, _Prepared] | None = None
        self._stack: list[tuple[_Prepared, bytearray, str | None]] = []

    def __call__(self, jobs: Sequence[Job], progress: Progress | None = None) -> list[Outcome]:
        """It ends at the first failure. The last outcome's `extra` is what was spooled."""
        self._done, outcomes = Spooled(None, [], [], [], [], set()), []
        for job in jobs:
            describe = not self._has_described
            outcomes.append(self._runner.attempt(job, partial(self._add, job, progress, describe), describe))
            if outcomes[-1].error:
                self._stack = []
                return outcomes
            self._has_described = True
        self._flush()
        outcomes[-1] = outcomes[-1]._replace(extra=self._done._replace(spool=self._spool))
        return outcomes

    def _add(self, job: Job, progress: Progress | None, describe: bool, plan: Plan) -> Outcome:
        runner, catalog, prepared = self._runner, plan.contents.catalog, self._prepare(plan)
        layout, id = prepared.layout, catalog.sources[0].id if plan.has_file_id else None

        def compute(backend: Backend) -> Outcome:
            if runner.output.dry_run:
                self._done.parts.append(Part(plan.outputs, 0))
                return runner.outcome("planned", plan, backend, None, describe)
            if layout.nbytes <= _SMALL_BYTES:
                writer = Writer(memory_sink(data := bytearray(layout.nbytes)), layout.addresses, with_checksum=False)
                findings = runner.compute(plan, backend, writer, layout.addresses, progress)
                self._push(prepared, data, id)
            else:
                findings = self._spool_large(plan, prepared, id, backend, progress)
            return runner.outcome("ok", plan, backend, findings, describe)

        runner.place(Work(plan.flops, plan.input_bytes + layout.nbytes))
        outcome = runner.on_device(compute)
        self._done.forms.append(prepared.form)
        self._done.rows.append(layout.specs[0].shape[0])
        self._done.sources.append([compact_json(one) for one in describe_sources(job, catalog, self._source_folder)])
        if len(catalog.sources[0].files) > 1 or len(catalog.sources) > 1 or catalog.side_sources:
            self._done.more_files.update(catalog.file_ids())
        return outcome

    def _prepare(self, plan: Plan) -> _Prepared:
        self._prepared = WeakKeyDictionary() if self._prepared is None else self._prepared
        if (prepared := self._prepared.get(plan)) is None:
            specs = [spec for spec in plan.outputs if not (plan.has_file_id and spec.name == ID)]
            stackable = [
                plan.has_file_id,
                *((s.name, s.dtype, s.is_optional, s.sections, s.is_text or s.shape[1:]) for s in specs),
            ]
            prepared = self._prepared[plan] = _Prepared(_form(plan), Layout(specs), stackable)
        return prepared

    def _id_spec(self, rows: int, longest: int) -> TensorSpec:
        return text_spec(ID, rows, longest, is_optional=ID not in self._runner.selection.keep)

    def _spool_large(
        self, plan: Plan, prepared: _Prepared, id: str | None, backend: Backend, progress: Progress | None
    ) -> Any:
        self._flush()
        ids = None
        if id is not None:
            ids = np.array([id.encode(errors="surrogateescape")] * plan.contents.alignment.rows, "S")
        layout = Layout([*prepared.layout.specs, *([] if ids is None else [self._id_spec(len(ids), ids.itemsize)])])
        with os_errors_as(self._output, "can't be written"):
            address = self._reserve(layout.nbytes)
            writer = Writer(file_sink(self._descriptor, address, layout.nbytes), layout.addresses, with_checksum=False)
            findings = self._runner.compute(plan, backend, writer, prepared.layout.addresses, progress)
            if ids is not None:
                writer.write(ID, 0, as_bytes(ids))
        self._done.parts.append(Part(layout.specs, address))
        return findings

    def _push(self, prepared: _Prepared, data: bytearray, id: str | None) -> None:
        stack = self._stack
        if stack and (stack[0][0].stackable != prepared.stackable or len(stack) * len(data) > _STACKED_BYTES):
            self._flush()
        self._stack.append((prepared, data, id))

    def _flush(self) -> None:
        stack, self._stack = self._stack, []
        if not stack:
            return
        counts, columns, specs = [prepared.layout.specs[0].shape[0] for prepared, _, _ in stack], {}, []
        for i, spec in enumerate(stack[0][0].layout.specs):
            pieces = [(one.layout.specs[i], data, one.layout.addresses[spec.name]) for one, data, _ in stack]
            if spec.is_text:
                texts = np.concatenate(
                    [np.frombuffer(data, f"S{own.shape[1]}", own.shape[0], at) for own, data, at in pieces]
                )
                columns[spec.name], spec = texts.tobytes(), spec._replace(shape=(0, texts.itemsize))
            else:
                columns[spec.name] = b"".join([data[at : at + own.nbytes] for own, data, at in pieces])
            specs.append(spec._replace(shape=(sum(counts), *spec.shape[1:])))
        if stack[0][2] is not None:
            ids = np.repeat(np.array([str(id).encode(errors="surrogateescape") for _, _, id in stack]), counts)
            columns[ID] = ids.tobytes()
            specs.append(self._id_spec(len(ids), ids.itemsize))
        layout = Layout(specs)
        with os_errors_as(self._output, "can't be written"):
            address = self._reserve(layout.nbytes)
            for name, data in columns.items():
                write_exactly(self._descriptor, data, address + layout.addresses[name])
        self._done.parts.append(Part(specs, address))

    def _reserve(self, nbytes: int) -> int:
        if self._spool is None and self._in_own_process:
            self._spool = scrap_path(self._folder or temporary_folder())
            self._descriptor = os.open(self._spool, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        elif self._spool is None:
            self._spool = ScratchFile(self._folder)
            self._descriptor = self._spool.descriptor
        self._end += nbytes
        return self._end - nbytes


def temporary_folder() -> str:
    import tempfile

    return tempfile.gettempdir()


def _form(plan: Plan) -> Form:
    """Equal shapes aren't enough: the columns must come from the same features. A lone one may have any name."""

    def shape(spec: TensorSpec) -> str:
        return shape_text(
            ["rows" if i == 0 else "any" if i in spec.padded_axes else n for i, n in enumerate(spec.shape)]
        )

    is_alone = len({feature.entry.whole for feature in plan.features}) == 1
    # The mask of a result with steps is there if any job needs it.
    needed = [
        spec
        for spec in plan.outputs
        if not spec.is_optional and (spec.name != "attention_mask" or not spec.padded_axes)
    ]
    tensors = ", ".join(f"{spec.name} {'TEXT' if spec.is_text else spec.dtype.name} {shape(spec)}" for spec in needed)
    features = ", ".join(f"{'one tensor' if is_alone else f.name} ({f.width})" for f in plan.features)
    readings, stem = plan.record["options"]["features"], plan.contents.catalog.sources[0].stem
    if is_alone and plan.features[0].entry.whole.name == stem:
        readings = [reading | {"name": reading["name"].replace(stem, "", 1)} for reading in readings]
    return Form(
        f"{tensors} from {features}",
        plan.made_from,
        compact_json(readings),
        plan.record,
        [s.name for s in plan.computed],
        plan.row_numbers,
    )
