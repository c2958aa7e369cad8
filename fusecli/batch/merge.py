"""The second half of a merge: checking that the jobs' results belong together, and writing them as one file."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

import numpy as np

from fusecli.base import limits
from fusecli.base.dtypes import U8
from fusecli.base.errors import Choice, FusecliError, InputError, as_fusecli_error, os_errors_as
from fusecli.base.slicing import boxes, extent, starts_of
from fusecli.batch.chunks import Chunk, Result
from fusecli.batch.parts import Form, Part, Spooled
from fusecli.engine.job import Job, Outcome, Runner
from fusecli.engine.summary import output_lines
from fusecli.files.atomic import Destination
from fusecli.files.overwrite import FileId, check_replaceable
from fusecli.files.recipes import Recipe, first_conflict
from fusecli.files.results import ParquetResult, SafetensorsResult
from fusecli.files.scratch import ScratchFile
from fusecli.files.stores import OpenFile, Store
from fusecli.files.tensors import Tensor, row_major_strides, tensor_of
from fusecli.files.writer import Layout, TensorSpec, Writer
from fusecli.rows.row_counts import total_of

SOURCES = "fusecli_sources"  # a tensor of JSON text, for more of them than a header holds
_COPIED_ELEMENTS = 1 << 21


class SameRecipes:
    """Refuses inputs that fusecli made in different ways."""

    def __init__(self, allow_mixed: bool) -> None:
        self._allow_mixed = allow_mixed
        self._first: dict[int, tuple[Recipe, str]] = {}

    def add(self, made_from: Sequence[Recipe | None], label: str) -> None:
        for position, recipe in enumerate(made_from):
            if recipe:
                first, first_label = self._first.setdefault(position, (recipe, label))
                if not self._allow_mixed and (conflict := first_conflict([recipe], [first])):
                    raise InputError(
                        f"it was made with {conflict[0]}, but {first_label} with {conflict[1]}",
                        "Otherwise make the stale one again.",
                        label,
                        [Choice(("--allow-mixed",), "that is meant")],
                    )

    def recipes(self, features: int) -> list[Recipe | None] | None:
        return [self._first.get(i, (None,))[0] for i in range(features)] if self._first else None


class Merge:
    """No job counts as done until the file is in place."""

    def __init__(self, runner: Runner, jobs: Sequence[Job], protected: set[FileId]) -> None:
        self._runner, self._jobs, self._output, self._protected = runner, jobs, jobs[0].output, protected
        self._recipes = SameRecipes(runner.selection.allow_mixed)
        self._first: Form | None = None
        self._rows, self._uneven = 0, False
        self._row_counts: list[tuple[int, int]] = []  # of each job's input and result, where rows are numbered
        self._spools: dict[str, OpenFile] = {}
        self._parts: list[tuple[Store, Part]] = []
        self._sources: list[str] = []
        self._side_sources: dict[str, None] = {}
        self._outcomes: list[Outcome] = []

    def check(self, to: Destination) -> None:
        check_replaceable(to, None, self._runner.output.force, self._protected)

    def gather(self, results: Iterable[Result]) -> Iterator[Result]:
        """Passes on the chunks as they come, without outcomes; then either a failure or all outcomes."""
        arrived: dict[int, tuple[Chunk, Sequence[Outcome]]] = {}
        position = 0
        try:
            self.check(Destination(self._output))
            for result in results:
                if result:
                    arrived[result[0].first] = result
                while position in arrived:  # in order, so that a failure is the first whatever the timing
                    chunk, outcomes = arrived.pop(position)
                    if outcomes[-1].error:
                        yield Chunk(position + len(outcomes) - 1, [chunk.jobs[len(outcomes) - 1]]), outcomes[-1:]
                        return
                    self._add(chunk, outcomes)
                    position += len(chunk.jobs)
                yield result and (result[0], ())
            self._write()
        except BrokenPipeError:
            raise
        except (FusecliError, MemoryError) as error:
            failure = as_fusecli_error(error, self._output)
            job = next((job for job in self._jobs[position:] if job.label == failure.file), self._jobs[0])
            yield Chunk(0, [job]), [Outcome("failed", error=failure)]
        else:
            yield Chunk(0, self._jobs), self._outcomes
        finally:
            for spool in self._spools.values():
                os.close(spool.descriptor)

    def _add(self, chunk: Chunk, outcomes: Sequence[Outcome]) -> None:
        spooled: Spooled = outcomes[-1].extra
        texts, last_form = [], None
        for job, form, rows, sources in zip(chunk.jobs, spooled.forms, spooled.rows, spooled.sources, strict=True):
            if form is not last_form:
                first, last_form = self._check_form(job, form), form
                features = f',"features":{form.features}' if form.features != first.features else ""
            for source in sources:
                if source.endswith('"side":true}'):
                    self._side_sources[source] = None
                else:
                    texts.append(f'{source[:-1]},"rows":[{self._rows},{self._rows + rows}]{features}}}')
            self._rows += rows
        self._sources.append(",".join(texts))
        if first.row_numbers:
            self._row_counts += zip((outcome.rows.kept for outcome in outcomes), spooled.rows, strict=True)
        store = self._open(spooled.spool)
        self._parts += [(store, part) for part in spooled.parts]
        self._protected |= spooled.more_files
        if not self._runner.describes_every_job:  # a million outcomes would take much memory, so one has the totals
            nbytes = sum([outcome.input_bytes for outcome in outcomes])
            total = outcomes[0]._replace(rows=total_of(outcome.rows for outcome in outcomes), input_bytes=nbytes)
            outcomes = [total, *[Outcome(total.status)] * (len(outcomes) - 1)]
        self._outcomes += [*outcomes[:-1], outcomes[-1]._replace(extra=None)]

    def _check_form(self, job: Job, form: Form) -> Form:
        first = self._first = self._first or form
        self._recipes.add(form.made_from, job.label)
        if form.text != first.text:
            raise InputError(
                f"--merge needs results that agree beyond their rows, but this gives {form.text}, "
                f"and {self._jobs[0].label} gives {first.text}",
                "Choose the same --features and --dtype for all, and check --layout; or write a folder of results.",
                job.label,
            )
        self._uneven |= bool(form.record.get("uneven_steps"))
        return first

    def _open(self, spool: ScratchFile | str | None) -> Store:
        if not isinstance(spool, str):
            return spool or Store()
        if spool not in self._spools:
            with os_errors_as(self._output, "can't be written"):
                self._spools[spool] = OpenFile(self._output, os.open(spool, os.O_RDONLY))
            with suppress(OSError):
                os.unlink(spool)
        return self._spools[spool]

    def _write(self) -> None:
        summary = self._outcomes[0].summary
        assert self._first and summary
        options, specs = self._runner.output, _merged_specs([part.specs for _, part in self._parts])
        record = self._first.record | {"merged": True} | ({"uneven_steps": True} if self._uneven else {})
        if made_from := self._recipes.recipes(len(self._first.made_from)):
            record["made_from"] = made_from
        sources, listing, extra = f"[{','.join([*self._sources, *self._side_sources])}]", b"", []
        self._sources, notes = [], []
        if len(sources) + sources.count('"') > limits.HEADER_BYTES * 15 // 16:
            sources, listing = "[]", sources.encode()
            if options.format is SafetensorsResult:
                extra, record["sources_tensor"] = [TensorSpec(SOURCES, U8, (len(listing),))], SOURCES
            elif options.format is ParquetResult:
                notes = ["the record has no room for so many inputs' paths; a .safetensors result lists them all"]
        file = options.format([*specs, *extra], record)
        if not options.dry_run:
            with file.writing(self._output, sources, self.check) as writer:
                self._copy_parts([spec for spec in specs if spec.name in file.layout.addresses], writer)
                if extra:
                    writer.write(SOURCES, 0, np.frombuffer(listing, "u1"))
        computed = sum(spec.name in self._first.computed for spec in specs)
        merged = summary._replace(outputs=output_lines(specs, computed), notes=(*summary.notes, *notes, *file.notes))
        self._outcomes[0] = self._outcomes[0]._replace(extra=merged)

    def _copy_parts(self, specs: Sequence[TensorSpec], writer: Writer) -> None:
        assert self._first
        input_rows, result_rows = np.array(self._row_counts, "i8").reshape(-1, 2).T
        earlier_input_rows = np.repeat(starts_of(input_rows), result_rows)
        first_row = 0
        for store, (own_specs, address) in self._parts:
            addresses, by_name = Layout(own_specs).addresses, {spec.name: spec for spec in own_specs}
            rows = own_specs[0].shape[0]
            for target in specs:
                if own := by_name.get(target.name):
                    part = Tensor(own.dtype, own.shape, store, address + addresses[own.name])
                    if own.name == self._first.row_numbers:
                        part = tensor_of(part.values() + earlier_input_rows[first_row : first_row + rows])
                    _copy(part, own.sections, target, first_row, writer)
            first_row += rows


def _merged_specs(all_specs: Sequence[Sequence[TensorSpec]]) -> list[TensorSpec]:
    """A tensor that nobody asked for is left out if some files lack it, and a mask if no row needs it."""
    with_rows = [specs for specs in all_specs if specs[0].shape[0]] or all_specs[:1]
    merged = []
    for name in (spec.name for spec in with_rows[0]):
        each = [spec for specs in with_rows for spec in specs if spec.name == name]
        shapes, kinds = {spec.shape[1:] for spec in each}, {(spec.dtype, spec.is_text) for spec in each}
        is_optional = all(spec.is_optional for spec in each)
        is_mask = is_optional and not each[0].is_text and bool(each[0].padded_axes)
        if len(each) < len(with_rows) or len(kinds) > 1 or (is_mask and len(shapes) == 1):
            continue
        shape = [sum(spec.shape[0] for spec in each), *map(max, zip(*shapes, strict=True))]
        sections = tuple(map(max, zip(*{spec.sections for spec in each}, strict=True)))
        if sections:
            shape[-1] = sum(sections)
        merged.append(each[0]._replace(shape=tuple(shape), sections=sections, is_optional=is_optional and not is_mask))
    return merged


def _copy(part: Tensor, sections: Sequence[int], target: TensorSpec, first_row: int, writer: Writer) -> None:
    """Into a tensor whose axes may be longer, and whose last axis may have longer sections."""
    strides = row_major_strides(target.shape, 1)
    if len(sections) > 1 and tuple(sections) != target.sections:
        for i, length in enumerate(sections):
            section = part.view((*part.shape[:-1], length), part.strides, sum(sections[:i]) * part.dtype.itemsize)
            _copy_box(section, target, first_row * strides[0] + sum(target.sections[:i]), False, writer)
    else:
        _copy_box(part, target, first_row * strides[0], True, writer)


def _copy_box(part: Tensor, target: TensorSpec, first_element: int, fill_gaps: bool, writer: Writer) -> None:
    strides = row_major_strides(target.shape, 1)
    for box in boxes(part.shape, _COPIED_ELEMENTS):
        lengths, values = [extent(piece) for piece in box], part.read(box)
        last_short = max([0, *(axis for axis in range(1, len(box)) if lengths[axis] < target.shape[axis])])
        starts = np.array(
            [first_element + sum(piece.start * stride for piece, stride in zip(box, strides, strict=True))]
        )
        for axis in range(last_short):
            starts = np.add.outer(starts, np.arange(lengths[axis]) * strides[axis]).ravel()
        items = values.reshape(-1, math.prod(lengths[last_short + 1 :]))
        writer.write_runs(target.name, starts, np.full(len(starts), lengths[last_short]), items, fill_gaps)
