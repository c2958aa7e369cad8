"""fusecli fit"""

import time
from contextlib import ExitStack
from typing import Annotated

from fusecli.backends.choice import Placement
from fusecli.base.errors import UsageError
from fusecli.base.signals import in_any_case
from fusecli.base.text import counted
from fusecli.batch.discovery import find_inputs
from fusecli.cli.command import Group
from fusecli.cli.options import Device, Force, Inputs, Report, Tensors, Threads, option
from fusecli.cli.progress import Bar
from fusecli.cli.report import seconds_text
from fusecli.cli.weight_options import HIDDEN_DIM, SEED, Architecture, Design
from fusecli.cli.weights_report import show_weights
from fusecli.engine.job import Job
from fusecli.fusion.storage import check_weights_name, check_weights_target, save_weights
from fusecli.learning.examples import Examples
from fusecli.learning.settings import Settings

EXAMPLE = "fusecli fit features.safetensors --target labels --hidden-dim 64 -o fusion.weights.safetensors"
_PANEL = "Training"


def _settings(
    design: Design,
    hidden_dim: Annotated[int, HIDDEN_DIM],
    seed: Annotated[int | None, SEED] = None,
    dropout: Annotated[float, option(_PANEL, "--dropout", metavar="P", help="On the attention weights.")] = 0.1,
    epochs: Annotated[int, option(_PANEL, "--epochs", min=1, metavar="N", help="The most passes over the data.")] = 200,
    patience: Annotated[
        int,
        option(_PANEL, "--patience", min=1, metavar="N", help="Stop after this many epochs without a better score."),
    ] = 25,
    batch_size: Annotated[int, option(_PANEL, "--batch-size", min=1, metavar="N", help="Rows in a step.")] = 64,
    learning_rate: Annotated[float, option(_PANEL, "--learning-rate", metavar="RATE", help="AdamW's.")] = 2e-3,
    validation: Annotated[
        float, option(_PANEL, "--validation", metavar="SHARE", help="The share of rows held out.")
    ] = 0.15,
) -> tuple[Settings, Architecture]:
    for flag, value, fits in (
        ("--dropout", dropout, 0 <= dropout < 1),
        ("--learning-rate", learning_rate, 0 < learning_rate < 1),
        ("--validation", validation, 0 < validation < 1),
    ):
        if not fits:
            raise UsageError(f"{flag} can't be {value}", "Give a number between 0 and 1.")
    start = design.seeded(hidden_dim, seed)
    return Settings(
        start, design.residual is not False, dropout, epochs, patience, batch_size, learning_rate, validation
    ), design


def command(
    inputs: Inputs,
    target: Annotated[
        str, option(_PANEL, "--target", metavar="NAME", help="Integer classes, or floating-point values to regress.")
    ],
    path: Annotated[str, option("Output", "-o", "--output", metavar="FILE", help="The weights file to write.")],
    training: Annotated[tuple[Settings, Architecture], Group(_settings)],
    selection: Tensors,
    threads: Threads,
    reporting: Report,
    device: Device = "auto",
    force: Force = False,
) -> None:
    """Train fusion weights and a linear head on cached features."""
    (settings, design), placement, start = training, Placement(device.lower(), "torch"), time.perf_counter()
    check_weights_name(path)
    with ExitStack() as spools:
        jobs = [Job(group, path) for group in find_inputs(inputs, None, spools).groups]
        examples = Examples(jobs, selection, target, design.query)
        settings.validation_rows(len(examples.targets))
        check_weights_target(path, None, force, examples.files)

        from fusecli.learning.loop import Score
        from fusecli.learning.placement import train

        bar = Bar(settings.epochs, not reporting.quiet, in_bytes=False)

        def progress(done: float, best: Score | None) -> None:
            bar.update(done, f"epoch {int(done) + 1}" + (f", best score {best.score:.3f}" if best else ""))

        with in_any_case(bar.clear):
            trained = train(examples, settings, placement, threads, progress)
    save_weights(trained.weights, path)

    best, seconds, classes = trained.best, time.perf_counter() - start, trained.weights.task == "classification"
    validation = {"rows": trained.validation_rows, "loss": best.loss, "accuracy" if classes else "r2": best.score}
    facts = {
        "task": trained.weights.task,
        "rows": len(examples.targets),
        "epochs": trained.epochs,
        "best_epoch": best.epoch,
    }
    score = f"accuracy {best.score:.1%}, cross-entropy" if classes else f"R squared {best.score:.3f}, squared error"
    lines = [
        f"trained on {counted(len(examples.targets) - trained.validation_rows, 'row')} for "
        f"{counted(trained.epochs, 'epoch')} "
        f"on {trained.device}, in {seconds_text(seconds)}",
        f"validation {score} {best.loss:.3g} (epoch {best.epoch}, {counted(trained.validation_rows, 'row')})",
    ]
    show_weights(
        trained.weights,
        path,
        reporting,
        facts | {"validation": validation, "device": trained.device, "seconds": seconds},
        lines,
    )
