"""fusecli fuse"""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Annotated

from fusecli.backends.choice import has_gpu_driver
from fusecli.base.errors import UsageError
from fusecli.batch.discovery import Found, find_inputs
from fusecli.cli.console import Printer
from fusecli.cli.options import Running, option
from fusecli.cli.running import Narrator, prepare_run
from fusecli.cli.sidecar import find_sidecar
from fusecli.cli.weight_options import HIDDEN_DIM, SEED, Architecture, Design, Prefix
from fusecli.engine.job import Job
from fusecli.files.overwrite import FileId
from fusecli.fusion.plan import Fusion, FusionPlan
from fusecli.fusion.storage import check_weights_name, check_weights_target, save_weights

EXAMPLE = "fusecli fuse features.safetensors --weights last.ckpt --features rgb,depth --query rgb --heads 4"


def command(
    design: Design,
    options: Running,
    attention: Annotated[
        bool, option("Fusion", "--attention", help="Also write the attention weights, averaged over heads.")
    ] = False,
    plot: Annotated[
        str | None, option("Fusion", "--plot", metavar="FILE", help="Draw the attention as a heat map (.png or .svg).")
    ] = None,
    weights: Annotated[
        str | None, option("Weights", "--weights", metavar="FILE", help="Trained weights: safetensors, .pt or .ckpt.")
    ] = None,
    prefix: Prefix = None,
    hidden_dim: Annotated[int | None, HIDDEN_DIM] = None,
    seed: Annotated[int | None, SEED] = None,
    save_to: Annotated[
        str | None, option("Weights", "--save-weights", metavar="FILE", help="Keep the weights, with their settings.")
    ] = None,
) -> int:
    """Fuse features of different widths: the query feature attends over the others.

    Without --weights or --hidden-dim, the file fusion.weights.safetensors beside the input is used.
    """
    _check_flags(weights, prefix, hidden_dim, seed)
    if save_to is not None:
        check_weights_name(save_to)
    if plot is not None:
        from fusecli.cli import heat_map

        heat_map.check_name(plot)
    with ExitStack() as spools:
        found = find_inputs(options.inputs, options.path, spools)
        if plot and (len(found.groups) > 1 or options.output.resume):
            raise UsageError("--plot draws one job as it runs", "Give it a single input, without --resume.")
        fusion, weight_files = _fusion(found, design, weights, prefix, hidden_dim, seed)
        fusion = replace(fusion, query=design.query, residual=design.residual, attention=attention, heat_map=bool(plot))
        run = prepare_run(fusion, found, options, weight_files)
        _check_apart(side_files := [path for path in (save_to, plot) if path], run.all_jobs)
        # A batch's first file settles the widths of seeded weights, and whether a GPU would pay.
        unsettled = len(run.all_jobs) > 1 and (fusion.new or has_gpu_driver())
        plan = run.look_ahead() if side_files or unsettled else None
        if isinstance(plan, FusionPlan):
            run.runner.operation = replace(fusion, weights=plan.base_weights)
            protected = run.input_files | plan.catalog.file_ids()
            if save_to:
                check_weights_target(save_to, plan.weights, options.output.force, protected)
            if plot:
                heat_map.check_target(plot, plan, options.output.force, protected)

        narrator = Narrator(run, options, found.batch)
        status = narrator.execute()
        if isinstance(plan, FusionPlan) and narrator.example and not options.output.dry_run:
            if save_to:
                save_weights(plan.weights, save_to)
            if plot:
                heat_map.draw(plot, plan, narrator.example[1].findings)
            for path in side_files if options.reporting.for_people else ():
                Printer(options.path == "-").line(("wrote ", "green"), (path, "bold"))
        return status


def _check_flags(weights: str | None, prefix: str | None, hidden_dim: int | None, seed: int | None) -> None:
    if hidden_dim and (weights is not None or prefix is not None):
        raise UsageError(
            f"--hidden-dim {hidden_dim} makes new weights, "
            f"and {'--prefix' if weights is None else '--weights'} reads trained ones",
            "Drop one: trained weights carry their own hidden width.",
        )
    if seed is not None and not hidden_dim:
        raise UsageError("--seed is for new weights", "Add --hidden-dim H, or drop --seed.")


def _check_apart(side_files: list[str], jobs: Sequence[Job]) -> None:
    paths = {os.path.realpath(path) for path in side_files}
    if len(paths) < len(side_files) or (paths and any(os.path.realpath(job.output) in paths for job in jobs)):
        raise UsageError(
            "two of the result, --save-weights and --plot would be one file", "Give each a name of its own."
        )


def _fusion(
    found: Found,
    design: Architecture,
    weights: str | None,
    prefix: str | None,
    hidden_dim: int | None,
    seed: int | None,
) -> tuple[Fusion, set[FileId]]:
    if hidden_dim:
        return Fusion(None, design.seeded(hidden_dim, seed), f"seed {seed or 0}"), set()
    path = find_sidecar(found) if weights is None else weights
    loaded, files = design.load(path, prefix)
    return Fusion(loaded, source=path), files
