"""Writing a whole batch as one file."""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from fusecli.backends.choice import Work
from fusecli.base.errors import FileError, InputError, as_fusecli_error
from fusecli.base.text import listed, shape_text
from fusecli.engine.job import Job, Outcome, Runner, describe_sources, plan_file
from fusecli.engine.plan import Plan
from fusecli.engine.summary import summarize
from fusecli.files.provenance import Record
from fusecli.files.writer import TensorSpec


def merge(runner: Runner, jobs: Sequence[Job], progress: Callable[[Job, float], None]) -> Iterator[tuple[Job, Outcome]]:
    """The first pass reads headers, to size the file. No job counts as done until the file is in place."""
    survey, outcomes, job = _Survey(runner), [], jobs[0]
    try:
        for job in jobs:
            with runner.planned(job) as plan:
                survey.add(job, plan)
        tensors = [spec._replace(shape=(survey.rows, *spec.shape[1:])) for spec in survey.tensors]
        record = survey.record | {"merged": True, "sources": [source for some in survey.sources for source in some]}
        file = plan_file(job.output, tensors, record)
        runner.place(Work(survey.flops, survey.nbytes + file.nbytes, len(jobs)))
        with runner.writing(job, file, record, survey.protected) as writer:
            for job, sources in zip(jobs, survey.sources, strict=True):
                start, backend = time.perf_counter(), runner.backend()
                with runner.planned(job) as plan:
                    if survey.describe(job, plan, sources[0]["rows"][0]) != sources:
                        raise FileError("changed while the batch was being merged", "Run it again.")
                    outcome = Outcome("planned", summary=summarize(plan))
                    if writer:
                        findings, backend = runner.compute(plan, writer, partial(progress, job))
                        outcome, writer = outcome._replace(status="ok", findings=findings), writer.after(plan.outputs)
                outcomes.append(
                    outcome._replace(seconds=time.perf_counter() - start, backend=backend.name, device=backend.device)
                )
    except BrokenPipeError:
        raise
    except Exception as error:
        yield job, Outcome("failed", error=as_fusecli_error(error, job.label))
    else:
        yield from zip(jobs, outcomes, strict=True)


class _Survey:
    def __init__(self, runner: Runner) -> None:
        self.rows, self.flops, self.nbytes = 0, 0.0, 0
        self.tensors: list[TensorSpec] = []
        self.record: Record = {}
        self.sources: list[list[Record]] = []
        self.protected = set(runner.protected)
        self._first, self._form = "", ""

    def describe(self, job: Job, plan: Plan, first_row: int) -> list[Record]:
        """A job's sources with their rows, and with their features if those are read otherwise than the first job's."""
        extra: Record = {"rows": [first_row, first_row + plan.result.shape[0]]}
        if (features := plan.record()["options"]["features"]) != self.record["options"]["features"]:
            extra["features"] = features
        return [source | extra for source in describe_sources(job, plan.catalog)]

    def add(self, job: Job, plan: Plan) -> None:
        if not self.tensors:
            self.tensors, self.record, self._first, self._form = plan.outputs, plan.record(), job.label, _form(plan)
        elif _form(plan) != self._form:
            raise InputError(
                f"--merge needs results that agree beyond their rows, but this gives {_form(plan)}, "
                f"and {self._first} gives {self._form}",
                "Choose the same --features and --dtype for all, or write a folder of results instead.",
            )
        if plan.details.get("uneven_steps"):
            self.record["uneven_steps"] = True
        self.sources.append(self.describe(job, plan, self.rows))
        self.protected |= plan.catalog.file_ids()
        self.rows += plan.result.shape[0]
        self.flops += plan.flops
        self.nbytes += plan.input_bytes


def _form(plan: Plan) -> str:
    """Equal shapes aren't enough: the columns must come from the same features. A lone one may have any name."""
    tensors = listed((f"{s.name} {s.dtype.name} {shape_text(['rows', *s.shape[1:]])}" for s in plan.outputs), 1000)
    named = len(plan.features) > 1
    return f"{tensors} from " + ", ".join(
        f"{f.name if named else 'one feature'} ({f.view.units})" for f in plan.features
    )
