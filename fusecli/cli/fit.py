"""fusecli fit"""

import time
from contextlib import ExitStack
from functools import partial
from typing import Annotated

from fusecli.backends.choice import Placement
from fusecli.base import limits
from fusecli.base.errors import UsageError
from fusecli.base.signals import in_any_case
from fusecli.base.text import counted
from fusecli.batch.discovery import find_inputs
from fusecli.cli.command import Group
from fusecli.cli.console import Cell, Printer
from fusecli.cli.label_options import Labelled
from fusecli.cli.options import Device, Report, Threads, option
from fusecli.cli.progress import Bar
from fusecli.cli.reading_options import Read
from fusecli.cli.report import masks_text, seconds_text
from fusecli.cli.score_report import baseline_text, score_cell
from fusecli.cli.weight_options import AttentionDesign, parse_fusions
from fusecli.cli.weights_report import show_model
from fusecli.fusion.storage import check_weights_name
from fusecli.learning.fit import Fit, Fitted
from fusecli.learning.settings import Settings, Trained

EXAMPLE = "fusecli fit features.safetensors --target labels --hidden-dim 64 -o fusion.weights.safetensors"
_PANEL = "Training"


def _settings(
    *,
    hidden_dim: Annotated[
        int, option("Fusion", "--hidden-dim", min=1, max=limits.HIDDEN_WIDTH, metavar="H", help="The hidden width.")
    ],
    fusion: Annotated[
        str,
        option(
            "Fusion", "--fusion", metavar="KIND[,KIND]", help="attention, concat or mlp. Of several, the best is saved."
        ),
    ] = "attention",
    design: AttentionDesign,
    epochs: Annotated[int, option(_PANEL, "--epochs", min=1, metavar="N", help="The most passes over the data.")] = 200,
    patience: Annotated[
        int,
        option(_PANEL, "--patience", min=1, metavar="N", help="Stop after this many epochs without a better score."),
    ] = 25,
    batch_size: Annotated[int, option(_PANEL, "--batch-size", min=1, metavar="N", help="Rows in a step.")] = 64,
    learning_rate: Annotated[
        float, option(_PANEL, "--learning-rate", metavar="RATE", help="The step size of AdamW.")
    ] = 2e-3,
    dropout: Annotated[
        float, option(_PANEL, "--dropout", metavar="P", help="On the attention weights, or the MLP's layer.")
    ] = 0.1,
    validation: Annotated[
        float,
        option(_PANEL, "--validation", metavar="SHARE", help="The share of rows held out, unless --split names them."),
    ] = 0.15,
) -> Settings:
    for flag, value, fits in (
        ("--dropout", dropout, 0 <= dropout < 1),
        ("--learning-rate", learning_rate, 0 < learning_rate < 1),
        ("--validation", validation, 0 < validation < 1),
    ):
        if not fits:
            raise UsageError(f"{flag} can't be {value}", "Give a number between 0 and 1.")
    return Settings(
        design, parse_fusions(fusion), hidden_dim, dropout, epochs, patience, batch_size, learning_rate, validation
    )


def command(
    labelling: Labelled,
    settings: Annotated[Settings, Group(_settings)],
    path: Annotated[str, option("Output", "-o", "--output", metavar="FILE", help="The weights file to write.")],
    reading: Read,
    threads: Threads,
    reporting: Report,
    device: Device = "auto",
    force: Annotated[bool, option("Output", "--force", help="Replace earlier weights. Never an input.")] = False,
) -> None:
    """Train fusion weights and a linear head on cached features."""
    placement, start = Placement(device.lower(), "torch"), time.perf_counter()
    bar = Bar(settings.epochs, not reporting.quiet)
    check_weights_name(path)

    def progress(fusion: str, done: float, best: float | None) -> None:
        bar.update(done, f"{fusion}, epoch {int(done) + 1}" + ("" if best is None else f", best score {best:.3f}"))

    with ExitStack() as spools, in_any_case(bar.clear):
        found = find_inputs(reading.inputs, None, spools)
        fit = Fit(found, reading.selection, labelling, settings._replace(seed=labelling.seed), path, force)
        fitted = fit.run(placement, threads, progress)
    best, seconds = fitted.best, time.perf_counter() - start
    facts = {
        "task": best.model.training.task,
        "rows": fitted.rows,
        **_as_json(best),
        "device": best.device,
        "seconds": seconds,
    }
    if len(fitted.compared) > 1:
        facts["compared"] = [{"fusion": one.model.weights.fusion, **_as_json(one)} for one in fitted.compared]
    show_model(best.model, path, reporting, facts, partial(_show, fitted, seconds))


def _as_json(trained: Trained) -> dict[str, object]:
    fields: dict[str, object] = {"epochs": trained.epochs, "best_epoch": trained.best_epoch}
    name = "accuracy" if trained.model.training.task == "classification" else "r2"
    for part, found in trained.evaluations.items():
        scores = {"rows": found.rows, "loss": found.loss, name: found.score.value, "baseline": found.baseline}
        if found.score.worst_column is not None:
            scores["worst_r2"] = found.score.worst_column
        fields[part] = scores
    return fields


def _show(fitted: Fitted, seconds: float, to: Printer) -> None:
    to.table(_score_table(fitted, to))
    to.line()
    chosen = "the epoch and the fusion" if len(fitted.compared) > 1 else "the epoch"
    caveat = f"validation chose {chosen}, so its score is a little high"
    if not fitted.best.test:
        caveat += "; for a fair one, give --split with test rows"
    for note in (*masks_text(fitted.features), *fitted.notes, f"held out: {fitted.split}", caveat):
        to.line((f"  {note}", "dim"), wrap=True)
    to.line()
    rows = counted(fitted.training_rows, "row")
    to.line((f"trained on {rows} on {fitted.best.device}, in {seconds_text(seconds)}", ""))


def _score_table(fitted: Fitted, to: Printer) -> list[list[Cell]]:
    best, has_classes = fitted.best, fitted.best.model.training.task == "classification"
    measure, style = ("accuracy", ".1%") if has_classes else ("R squared", ".3f")
    titles = [f"{part} {measure} ({counted(found.rows, 'row')})" for part, found in best.evaluations.items()]
    rows: list[list[Cell]] = [[[(title, "dim")] for title in ("", *titles, "")]]
    for one in fitted.compared:
        emphasis = "bold green" if one is best else ""
        scores = [score_cell(to, found.score, style, emphasis) for found in one.evaluations.values()]
        remark = f"epoch {one.best_epoch} of {one.epochs}"
        if one is best and len(fitted.compared) > 1:
            remark += ", saved"
        rows.append([[(one.model.weights.fusion, emphasis)], *scores, [(remark, "dim")]])
    baselines = [[(f"{found.baseline:{style}}", "")] for found in best.evaluations.values()]
    return [*rows, [[("baseline", "")], *baselines, [(baseline_text(has_classes), "dim")]]]
