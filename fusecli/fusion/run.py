"""A run of `fuse`: where its weights come from, and the files that it writes beside its results."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from fusecli.base.errors import InputError, UsageError, blame_file
from fusecli.batch.discovery import Found
from fusecli.batch.run import Run, RunOptions
from fusecli.engine.job import Outcome
from fusecli.files.overwrite import FileId
from fusecli.files.pictures import check_picture_name, check_picture_target
from fusecli.fusion import heat_map
from fusecli.fusion.checkpoint import Locator
from fusecli.fusion.model import Design
from fusecli.fusion.plan import Fusion, FusionPlan
from fusecli.fusion.shapes import check_heads
from fusecli.fusion.sidecar import find_sidecar
from fusecli.fusion.storage import check_weights_name, check_weights_target, load_checkpoint, save_model
from fusecli.fusion.weights import DEFAULT_HEADS, NewWeights


def new_weights(design: Design, hidden: int, seed: int | None) -> NewWeights:
    if design.fusion in (None, "attention"):
        check_heads(hidden, design.heads or DEFAULT_HEADS, UsageError)
    return NewWeights(hidden, design.fusion or "attention", design.norm is not False, seed or 0)


class FuseRequest(NamedTuple):
    design: Design
    weights: str | None
    locator: Locator
    new: NewWeights | None
    attention: bool
    plot: str | None
    save_to: str | None

    @property
    def side_files(self) -> list[str]:
        return [path for path in (self.save_to, self.plot) if path is not None]

    def check_names(self) -> None:
        if self.save_to is not None:
            check_weights_name(self.save_to)
        if self.plot is not None:
            check_picture_name(self.plot)


class FuseRun(Run):
    def __init__(self, request: FuseRequest, found: Found, options: RunOptions) -> None:
        if request.plot and (len(found.groups) > 1 or options.output.resume):
            raise UsageError("--plot draws one job as it runs", "Give it a single input, without --resume.")
        fusion, weight_files = _fusion(request, found)
        super().__init__(fusion, found, options, weight_files)
        self._request, self._plan, fusion.jobs = request, None, len(self.all_jobs)
        _check_apart(request.side_files, [job.output for job in self.all_jobs])
        # A batch's first file settles the widths of seeded weights, and whether a GPU would pay.
        plan = self.look_ahead() if request.side_files or len(self.all_jobs) > 1 else None
        if isinstance(plan, FusionPlan):
            self._plan, fusion.weights = plan, plan.checkpoint
            self._check_side_files(plan, options.output.force)

    def _check_side_files(self, plan: FusionPlan, force: bool) -> None:
        protected = self.input_files | plan.contents.catalog.file_ids()
        if self._request.save_to:
            check_weights_target(self._request.save_to, plan.model, force, protected)
        if self._request.plot:
            if not plan.model.attends:
                raise InputError("with one feature there is no attention to draw", "Drop --plot.")
            check_picture_target(self._request.plot, heat_map.TITLE, force, protected)

    def finish(self, example: Outcome) -> list[str]:
        request, plan = self._request, self._plan
        if not plan or self.runner.output.dry_run:
            return []
        if request.save_to:
            save_model(plan.model, request.save_to)
        if request.plot:
            heat_map.draw(request.plot, example.findings, plan.query.name, plan.model.training.untrained)
        return request.side_files


def _fusion(request: FuseRequest, found: Found) -> tuple[Fusion, set[FileId]]:
    draws = bool(request.plot)
    if request.new:
        return Fusion(request.new, request.design, f"seed {request.new.seed}", request.attention, draws), set()
    path = find_sidecar(found) if request.weights is None else request.weights
    checkpoint, files = load_checkpoint(path, request.locator)
    with blame_file(path):
        checkpoint.check(request.design)
    return Fusion(checkpoint, request.design, path, request.attention, draws), files


def _check_apart(side_files: Sequence[str], outputs: Sequence[str]) -> None:
    paths = {os.path.realpath(path) for path in side_files}
    if len(paths) < len(side_files) or (paths and any(os.path.realpath(output) in paths for output in outputs)):
        raise UsageError(
            "two of the result, --save-weights and --plot would be one file", "Give each a name of its own."
        )
